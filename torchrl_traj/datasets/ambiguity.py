"""Refusing episodes whose layout could be that of several projects, and naming their readers."""

from __future__ import annotations

from collections.abc import Collection

from torchrl_traj.datasets.names import EPISODE_INDEX, EPISODE_STARTS, TORCHRL_NAMES
from torchrl_traj.keys import END_FLAGS, Keys, Path, flag_paths, path_of
from torchrl_traj.store.checks import Write
from torchrl_traj.tensors import under

_END_FLAG_NAMES = {*END_FLAGS, *[name for name, x in TORCHRL_NAMES.items() if x in END_FLAGS]}
_RENAME = "If it is an entry of your own, rename it."


def has_reward(paths: Collection[Path], keys: Keys) -> bool:
    own = path_of(keys, "reward")
    return bool(under(paths, [own, own[1:] or own, ("rewards",), ("next.reward",)]))


def refuse_ambiguous_names(paths: Collection[Path], keys: Keys, kept: Collection[str]) -> None:
    """For data that has its own names still, and is not in TorchRL's layout.

    Args:
        kept: names that ``keys`` or the buffer's columns explain already.
    """
    roots = {path[0] for path in paths}
    unexplained = roots - set(kept)
    has_end_flag = bool(roots & _END_FLAG_NAMES) or _has_named_end_flag(paths, keys)
    if found := unexplained & {"is_first", "is_last", "is_terminal"}:
        raise ValueError(
            f"It has {min(found)!r}, as RLDS and Dreamer both do, but their actions and rewards "
            f"lie a row apart. Load it with read.rlds or read.dreamer. {_RENAME}"
        )
    if (found := unexplained & {"masks", "valids"}) and has_end_flag:
        raise ValueError(
            f"It has {min(found)!r} beside an end flag. In RLPD that tells terminations from time "
            "limits, and in OGBench it marks the rows that are steps. Load it with read.rlpd or "
            f"read.ogbench. {_RENAME}"
        )
    if "terminals" in unexplained and not has_reward(paths, keys):
        raise ValueError(
            "It has 'terminals' and no reward. In OGBench that marks the row of a final "
            "observation, and in D4RL a termination. Load it with read.ogbench. If it does mark "
            "terminations, rename it to 'terminated'."
        )
    if "discount" in unexplained and not has_end_flag:
        raise ValueError(
            "It has 'discount' and no end flag, as ExORL's episodes do, whose actions and rewards "
            f"lie a row late. Load it with read.dreamer. {_RENAME}"
        )


def _has_named_end_flag(paths: Collection[Path], keys: Keys) -> bool:
    named = [path_of(keys, field) for field in END_FLAGS]
    return bool(under(paths, [*named, *[path[1:] or path for path in named]]))


def refuse_first_row_of_nan(write: Write, keys: Keys) -> None:
    """For steps without next observations. TD-MPC2's first row has NaN, and is no step."""
    reward = path_of(keys, "reward")
    for path in under(write.leaves, [reward[1:] or reward, path_of(keys, "action")]):
        if write.steps > 1 and write.leaves[path].is_floating_point():
            first, second = write.grid(path)[:2].isnan().flatten(1).all(1).tolist()
            if first and not second:
                raise ValueError(
                    f"Its {path[-1]!r} is NaN in the first row, as in TD-MPC2's episodes, whose "
                    "actions and rewards lie a row late. Load it with read.td_mpc2. If that row is "
                    "a step, give next observations, or a number in place of the NaN."
                )


def refuse_flat_data_without_ends(write: Write, keys: Keys, has_next: bool) -> None:
    """Raises if nothing shows where the episodes end, or if a whole dataset lies in one row."""
    arrays = list(write.leaves.values())
    if write.batch == (1,) and all(x.ndim > 1 and x.shape[1] > 1 for x in arrays):
        raise ValueError(
            "Each entry has one row, and so this would be a single step. If the entries are shaped "
            "[1, T, ...], as in a flashbax vault, take row 0 of each."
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
