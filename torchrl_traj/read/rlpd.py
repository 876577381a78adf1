"""Reads RLPD's and IQL's data, where "dones" marks every end and "masks" is 0 at terminations."""

from __future__ import annotations

from functools import partial

import numpy as np

from torchrl_traj.datasets.reader import Reader
from torchrl_traj.read import arrays


def rlpd(columns: arrays.Columns) -> Reader:
    """Reads the episodes in the ``dataset_dict`` of RLPD, or of a project that shares its format.

    An episode ends where "dones" or "dones_float" is set, where "masks" is 0, and where a next
    observation differs from the following step's observation. It is terminated if "masks" is 0 at
    its last step, and is truncated otherwise.

    Args:
        columns: a dict of arrays, possibly nested, with one row for each step. It must have
            "masks", and either "dones" or "dones_float".

    Example:
        >>> columns = {"actions": [1, 2, 3], "dones": [0, 1, 1], "masks": [1, 1, 0]}
        >>> [episode["terminated"].tolist() for episode in rlpd(columns)]
        [[False, False], [True]]
    """
    steps = arrays.each_array(arrays.as_numpy, columns)
    arrays.count_rows(steps)
    names = [name for name in ("dones", "dones_float") if name in steps]
    if not names or "masks" not in steps:
        raise KeyError(
            "read.rlpd needs 'dones' (or 'dones_float') and 'masks', but the data has "
            f"{list(steps)}."
        )
    terminated = ~arrays.flags("masks", steps.pop("masks"))
    done = terminated | np.any([arrays.flags(name, steps.pop(name)) for name in names], axis=0)
    if "next_observations" in steps:
        done |= arrays.jumps(steps["observations"], steps["next_observations"])
    steps |= {"terminated": terminated, "truncated": done & ~terminated}
    stops = arrays.stops_after(done)
    return Reader(partial(arrays.split, steps, stops), partial(arrays.lengths_of, stops))
