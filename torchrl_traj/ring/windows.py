"""Describes windows for the read plan: which entry each one reads, and where its result goes.

A ``Stream`` is a history window. An ``OffsetWindow`` is a window over future steps, or at given
offsets.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from torchrl_traj.keys import (
    Path,
    show,
)
from torchrl_traj.tensors import under


class Stream(NamedTuple):
    """A history ``Window`` over one entry, with its keys converted to paths."""

    source: Path  # the entry that it reads
    out: Path  # where a batch has the window
    length: int  # the number of steps in the window
    offset: int  # how many steps before the current one the window ends
    squeeze: bool  # whether a window of length 1 has no time axis
    repeat: bool  # whether it is padded with the episode's first entry, instead of zeros
    late: bool  # whether the source is known only after the policy has acted, like an action

    @property
    def reach(self) -> int:
        """How many steps before the current one the window begins."""
        return self.offset + self.length - 1

    @property
    def next_out(self) -> Path:
        return ("next", *self.out)

    @property
    def next_source(self) -> Path:
        return ("next", *self.source)

    def shaped(self, window: Tensor, batch_dims: int, group_dims: int) -> Tensor:
        """Converts ``[*batch, length, *group, *entry]`` to the layout that users see.

        That is ``[*batch, *group, length, *entry]``, without ``length`` if it is squeezed.
        ``group`` is the shape of the group of agents that the entry is in, if any.
        """
        if self.squeeze and self.length == 1:
            return window.squeeze(batch_dims)
        return window.movedim(batch_dims, batch_dims + group_dims).contiguous()


def per_tensor(streams: Sequence[Stream], paths: Collection[Path], where: str) -> list[Stream]:
    """Returns one stream per tensor, since a stream's source may be a group of tensors.

    It raises if a source is not among ``paths``. ``where`` names the data in that error.
    """
    result = []
    for stream in streams:
        found = [stream.source] if stream.source in paths else under(paths, [stream.source])
        if not found:
            raise KeyError(
                f"A history window needs {show(stream.source)}, but that is not in {where}, which "
                f"has {', '.join(sorted(map(show, paths)))}. Use one of those keys."
            )
        for path in found:
            result.append(stream._replace(source=path, out=stream.out + path[len(stream.source) :]))
    return result


class OffsetWindow(NamedTuple):
    """A window over an entry at given offsets from a step, limited to that step's segment."""

    source: Path  # the entry that it reads
    out: Path  # where a batch has the window
    mask: Path  # where a batch has the flags that say which offsets are inside the segment
    offsets: Sequence[int]  # in steps; negative ones look back


def offset_windows_per_tensor(
    offset_windows: Sequence[OffsetWindow], paths: Collection[Path]
) -> list[OffsetWindow]:
    """Returns one window per tensor, like ``per_tensor``. A group's tensors share one mask."""
    result = []
    for window in offset_windows:
        if not (found := under(paths, [window.source])):
            raise KeyError(
                f"The window {show(window.out)} needs {show(window.source)}, which is not in the "
                f"data. The data has {', '.join(sorted(map(show, paths)))}. Use one of those keys."
            )
        depth = len(window.source)
        result += [window._replace(source=path, out=window.out + path[depth:]) for path in found]
    return result
