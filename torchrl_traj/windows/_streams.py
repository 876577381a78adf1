"""What a history window is made of, and where it goes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from torchrl_traj._checks import whole
from torchrl_traj.ring._columns import under
from torchrl_traj.ring._keys import Key, Path, as_path, show


@dataclasses.dataclass(frozen=True)
class Window:
    """The entries of a stream at t-offset-length+1 ... t-offset, oldest first.

    Args:
        length: how many entries. The window is shaped ``[*batch, length, *entry]``.
        offset: how many steps before the present the window ends.
        out_key: by default ``<last part of the key>_history``, in the stream's group.
        squeeze: leave out the length axis when it is 1.

    Example:
        >>> HistoryWindows({"action": Window(2, offset=1)}).max_reach
        2
    """

    length: int
    offset: int = 0
    _: dataclasses.KW_ONLY
    out_key: Key | None = None
    squeeze: bool = True

    def __post_init__(self) -> None:
        self.__dict__["length"] = whole("length", self.length)
        self.__dict__["offset"] = whole("offset", self.offset, 0)
        if self.out_key is not None and as_path(self.out_key)[0] == "next":
            raise ValueError(f"out_key={self.out_key!r} must not lie under 'next'.")


class Stream(NamedTuple):
    """A ``Window`` over one entry, with its names settled."""

    source: Path
    out: Path
    length: int
    offset: int
    squeeze: bool
    repeat: bool  # Pads with the episode's first entry.
    late: bool  # Known only after the policy has acted.

    @property
    def reach(self) -> int:
        return self.offset + self.length - 1

    @property
    def next_out(self) -> Path:
        return ("next", *self.out)

    @property
    def next_source(self) -> Path:
        return ("next", *self.source)

    def shaped(self, window: Tensor, batch_dims: int, group_dims: int) -> Tensor:
        """From ``[*batch, length, *group, *entry]`` to the public layout."""
        if self.squeeze and self.length == 1:
            return window.squeeze(batch_dims)
        return window.movedim(batch_dims, batch_dims + group_dims).contiguous()


def per_tensor(streams: Sequence[Stream], paths: Collection[Path], where: str) -> list[Stream]:
    """One stream for each tensor, since a stream may name a group. Raises if one names nothing."""
    result = []
    for stream in streams:
        found = [stream.source] if stream.source in paths else under(paths, [stream.source])
        if not found:
            raise KeyError(
                f"The history stream {show(stream.source)} is not in {where}, which has "
                f"{', '.join(sorted(map(show, paths)))}."
            )
        for path in found:
            result.append(stream._replace(source=path, out=stream.out + path[len(stream.source) :]))
    return result
