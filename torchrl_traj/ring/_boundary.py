"""The boundary rule. No other file decides whether one step leads to the next."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_traj.ring._columns import spread
from torchrl_traj.ring._keys import Has, Keys, Path, locate, path_of, show

# True on a step whose link to the next was cut by ``extend(..., continues=False)`` or ``+``.
CUT: Path = ("collector", "cut")

END_FLAGS = ("done", "terminated", "truncated")
FLAG_FIELDS = (*END_FLAGS, "mask", "is_init", "traj_ids")


def flag_paths(keys: Keys, has: Has) -> dict[str, Path]:
    """The entries that the rule reads, among those that the data has."""
    found = {field: locate(keys, field, has) for field in FLAG_FIELDS}
    if found["done"] and found["terminated"]:
        found["truncated"] = None
    found["cut"] = CUT if has(CUT) else None
    return {field: path for field, path in found.items() if path is not None}


def require_end_flags(fields: dict[str, Path], keys: Keys, who: str) -> None:
    if not [field for field in END_FLAGS if field in fields]:
        done, terminated, truncated = [show(path_of(keys, field)) for field in END_FLAGS]
        raise KeyError(
            f"{who} must know where episodes end, but the data has none of {done}, {terminated} "
            f"and {truncated}. Add one, or name it with Keys(done=...)."
        )


def endings(flags: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """``(done, terminated)`` from whichever end flags there are; they are bool."""
    done, terminated, truncated = [flags.get(field) for field in END_FLAGS]
    if done is None:
        if terminated is None:
            return flags["truncated"], torch.zeros_like(flags["truncated"])
        return terminated if truncated is None else terminated | truncated, terminated
    if terminated is None:
        return done, done if truncated is None else done & ~truncated
    return done | terminated, terminated


def stops(done: Tensor, flags: dict[str, Tensor], dim: int) -> Tensor:
    """Whether flags other than the mask part each step from the next along ``dim``.

    The answer for the last step means nothing. Flags of lower rank gain trailing axes.
    """
    causes = [flags["cut"].bool()] if "cut" in flags else []
    if "is_init" in flags:
        causes.append(flags["is_init"].bool().roll(-1, dim))
    if "traj_ids" in flags:
        causes.append(flags["traj_ids"] != flags["traj_ids"].roll(-1, dim))
    for cause in causes:
        done = spread(done, cause).logical_or(spread(cause, done))
    return done


def links(done: Tensor, flags: dict[str, Tensor]) -> Tensor:
    """Whether each of ``[T, B]`` steps is linked to the next. The last one never is."""
    link = ~stops(done, flags, 0)
    if "mask" in flags:
        link &= flags["mask"] & flags["mask"].roll(-1, 0)
    link[-1:] = False
    return link


def positions(like: Tensor) -> Tensor:
    """0, 1, ... down the rows of a ``[T, B]`` tensor, as ``[T, 1]``."""
    return torch.arange(like.shape[0], device=like.device).unsqueeze(1)


def shifted(x: Tensor, first: Tensor | bool | int) -> Tensor:
    """``x`` at t-1, with ``first`` at t=0."""
    result = x.roll(1, 0)
    result[:1] = first
    return result


def latest(flag: Tensor) -> Tensor:
    """The last row up to t at which ``flag`` holds, or -1."""
    return positions(flag).where(flag, -1).cummax(0).values


def behind(link: Tensor) -> Tensor:
    """How many steps of its segment precede each step."""
    return positions(link) - latest(~shifted(link, False))


def ahead(link: Tensor) -> Tensor:
    """How many steps of its segment follow each step."""
    return (positions(link) - latest(~link.flip(0))).flip(0)


def episode_starts(done: Tensor, mask: Tensor | None, waiting: Tensor) -> tuple[Tensor, Tensor]:
    """Episode starts for data without ``is_init``: the unmasked steps that follow a done one.

    Args:
        done, mask: ``[T, B]`` with T >= 1.
        waiting: ``[B]``, whether a lane's next unmasked step starts an episode.

    Returns:
        The starts, and ``waiting`` after these steps.
    """
    if mask is None:
        return shifted(done, waiting), done[-1]
    last = latest(mask)
    ended = done.gather(0, last.clamp(min=0)).where(last >= 0, waiting)
    return shifted(ended, waiting) & mask, ended[-1]


class Span(NamedTuple):
    """The rule, applied to ``[T, B]`` consecutive steps."""

    mask: Tensor
    done: Tensor
    terminated: Tensor
    link: Tensor
    start: Tensor | None  # the first step of an episode, where that is known
    cut: Tensor | None

    @classmethod
    def of(cls, flags: dict[str, Tensor]) -> Span:
        """``flags`` holds a mask, and any others."""
        mask = flags["mask"]
        if any(field in flags for field in END_FLAGS):
            done, terminated = endings(flags)
        else:
            done = terminated = torch.zeros_like(mask)
        start = flags.get("is_init", flags.get("start"))
        return cls(mask, done, terminated, links(done, flags), start, flags.get("cut"))

    def rows(self, start: int, stop: int) -> Span:
        return Span(*[None if x is None else x[start:stop] for x in self])  # type: ignore[arg-type]

    def valid(self, reach: int, horizon: int) -> Tensor:
        """Unmasked steps that have their past and future.

        A step needs ``reach`` steps behind it or an episode's start, and ``horizon`` steps from
        it on or a termination.
        """
        valid, now = self.mask, positions(self.mask)
        if reach:
            assert self.start is not None
            depth = behind(self.link)
            valid = valid & ((depth >= reach) | self.start.gather(0, now - depth))
        if horizon > 1:
            rest = ahead(self.link)
            valid = valid & ((rest >= horizon - 1) | self.terminated.gather(0, now + rest))
        return valid

    def joins(self, usable: Tensor, cross_episodes: bool) -> Tensor:
        """Whether a slice may arrive at each step from the unmasked step before it."""
        joined = shifted(self.link & usable, False)
        if cross_episodes:
            before = shifted(latest(self.mask), -1)
            source = before.clamp(min=0)
            crossing = (before >= 0) & (self.done & usable).gather(0, source)
            if self.start is not None:
                crossing &= self.start
            if self.cut is not None:
                crossing &= shifted(latest(self.cut), -1) < before
            joined |= crossing
        return joined & usable
