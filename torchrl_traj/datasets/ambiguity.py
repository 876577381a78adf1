"""Refuses datasets whose layout is ambiguous, with an error that names the reader to use.

Different projects give the same key different meanings, and a wrong guess would silently misalign
actions, rewards or episode ends.
"""

from __future__ import annotations

from collections.abc import Collection

from torchrl_traj.datasets.names import EPISODE_INDEX, EPISODE_STARTS, TORCHRL_NAMES
from torchrl_traj.keys import END_FLAGS, Keys, Path, flag_paths, path_of
from torchrl_traj.store.checks import Write
from torchrl_traj.tensors import under

_END_FLAG_NAMES = {*END_FLAGS, *[name for name, x in TORCHRL_NAMES.items() if x in END_FLAGS]}
_TIME_LIMIT_NAMES = {"timeout", "time_out", "time_outs", "TimeLimit.truncated"}
_RENAME = "If that entry is your own and means something else, rename it."


def has_reward(paths: Collection[Path], keys: Keys) -> bool:
    """Returns whether ``paths`` has a reward, under its name in ``keys`` or another project's."""
    own = path_of(keys, "reward")
    return bool(under(paths, [own, own[1:] or own, ("rewards",), ("next.reward",)]))


def refuse_ambiguous_names(paths: Collection[Path], keys: Keys, kept: Collection[str]) -> None:
    """Raises if the data has a key that means different things in different projects.

    Call it before the keys are renamed, and only for data that is not in TorchRL's layout.

    Args:
        paths: the keys of the data.
        keys: the buffer's key names.
        kept: top-level names whose meaning is known, because ``keys`` names them or the buffer has
            such a column. They are never refused.
    """
    roots = {path[0] for path in paths}
    unexplained = roots - set(kept)
    has_end_flag = bool(roots & _END_FLAG_NAMES) or _has_named_end_flag(paths, keys)
    if found := unexplained & {"is_first", "is_last", "is_terminal"}:
        raise ValueError(
            f"The data has {min(found)!r}. RLDS and Dreamer both use that key, but Dreamer stores "
            "each action and reward one row later than RLDS does. Load the data with read.rlds or "
            f"read.dreamer. {_RENAME}"
        )
    if (found := unexplained & {"masks", "valids"}) and has_end_flag:
        raise ValueError(
            f"The data has {min(found)!r} as well as an end flag. In RLPD such an entry "
            "distinguishes terminations from time limits, but in OGBench it marks the rows that "
            f"are steps. Load the data with read.rlpd or read.ogbench. {_RENAME}"
        )
    if "terminals" in unexplained and not has_reward(paths, keys):
        raise ValueError(
            "The data has 'terminals' and no reward. In OGBench that key marks the row of a final "
            "observation, but in D4RL it marks a termination. For OGBench's data, use "
            "read.ogbench. If the key does mark terminations, rename it to 'terminated'."
        )
    says_which = any(TORCHRL_NAMES.get(name, name) in ("terminated", "truncated") for name in roots)
    if (found := unexplained & _TIME_LIMIT_NAMES) and has_end_flag and not says_which:
        raise ValueError(
            f"The data has {min(found)!r} beside a done flag, which alone would make every end a "
            f"termination. If {min(found)!r} marks time limits, rename it to 'truncated'. "
            "Otherwise add an entry 'terminated'."
        )
    if "discount" in unexplained and not has_end_flag:
        raise ValueError(
            "The data has 'discount' and no end flag, like ExORL's episodes, which store each "
            "action and reward one row after the observation that the action was taken in. Load "
            f"the data with read.dreamer. {_RENAME}"
        )


def _has_named_end_flag(paths: Collection[Path], keys: Keys) -> bool:
    """Returns whether ``paths`` has an end flag of ``keys``, with or without its "next" prefix."""
    named = [path_of(keys, field) for field in END_FLAGS]
    return bool(under(paths, [*named, *[path[1:] or path for path in named]]))


def refuse_first_row_of_nan(write: Write, keys: Keys) -> None:
    """Raises if the reward or the action is NaN in the first row but not in the second.

    That is TD-MPC2's layout, whose first row holds only an observation and is not a step. Call it
    only for data without next observations.
    """
    reward = path_of(keys, "reward")
    for path in under(write.leaves, [reward[1:] or reward, path_of(keys, "action")]):
        if write.steps > 1 and write.leaves[path].is_floating_point():
            first, second = write.grid(path)[:2].isnan().flatten(1).all(1).tolist()
            if first and not second:
                raise ValueError(
                    f"The data's {path[-1]!r} is NaN in the first row, as in TD-MPC2's episodes, "
                    "which store each action and reward one row after the observation that the "
                    "action was taken in. Load the data with read.td_mpc2. If the first row is a "
                    "real step, give next observations, or replace the NaN with a number."
                )


def refuse_flat_data_without_ends(write: Write, keys: Keys, has_next: bool) -> None:
    """Raises if nothing shows where the episodes end, or if a whole dataset lies in one row."""
    arrays = list(write.leaves.values())
    if write.batch == (1,) and all(x.ndim > 1 and x.shape[1] > 1 for x in arrays):
        raise ValueError(
            "Every entry has only one row, so the whole dataset would be loaded as a single step. "
            "If the entries are shaped [1, T, ...], as in a flashbax vault, take row 0 of each."
        )
    marks = [EPISODE_INDEX, EPISODE_STARTS, ("next.terminated",), ("next.truncated",)]
    marks += [(name,) for name in END_FLAGS]
    has_flags = under(write.leaves, marks) or _has_named_end_flag(write.leaves, keys)
    if not (has_next or has_flags or flag_paths(keys, write.leaves.__contains__)):
        raise ValueError(
            "Nothing in this data shows where its episodes end: it has no end flags, no "
            "'episode_index' and no next observations. If it is one episode, pass [episode]. "
            "Otherwise add an 'episode_index', or use a reader such as read.diffusion_policy."
        )
