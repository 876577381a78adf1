"""Which entries of the data the boundary rule reads."""

from __future__ import annotations

from torchrl_traj.schema._keys import Has, Keys, Path, locate, path_of, show

# True on a step whose link to the next was cut by ``extend(..., continues=False)`` or ``+``.
CUT_KEY: Path = ("collector", "cut")

# TorchRL's AsyncBatchedCollector interleaves its environments, and tells them apart by this alone.
_ENV_INDEX: Path = ("env_index",)

END_FLAGS = ("done", "terminated", "truncated")
FLAG_FIELDS = (*END_FLAGS, "mask", "is_init", "traj_ids")


def flag_paths(keys: Keys, has: Has) -> dict[str, Path]:
    """The entries that the rule reads, among those that the data has."""
    found = {field: locate(keys, field, has) for field in FLAG_FIELDS}
    if found["done"] and found["terminated"]:
        found["truncated"] = None
    if found["traj_ids"] is None and has(_ENV_INDEX):
        found["traj_ids"] = _ENV_INDEX
    found["cut"] = CUT_KEY if has(CUT_KEY) else None
    return {field: path for field, path in found.items() if path is not None}


def require_end_flags(fields: dict[str, Path], keys: Keys, who: str) -> None:
    if not [field for field in END_FLAGS if field in fields]:
        done, terminated, truncated = [show(path_of(keys, field)) for field in END_FLAGS]
        raise KeyError(
            f"{who} must know where episodes end, but the data has none of {done}, {terminated} "
            f"and {truncated}. Add one, or name it with Keys(done=...)."
        )
