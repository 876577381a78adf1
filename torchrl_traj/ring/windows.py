"""What a window is made of, and where it goes."""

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


class Span(NamedTuple):
    """A window over an entry at some offsets from a step, held to that step's segment."""

    source: Path
    out: Path
    mask: Path
    offsets: Sequence[int]


def spans_per_tensor(spans: Sequence[Span], paths: Collection[Path]) -> list[Span]:
    """As ``per_tensor``. The tensors of a group share one mask."""
    result = []
    for span in spans:
        if not (found := under(paths, [span.source])):
            raise KeyError(
                f"The window {show(span.out)} needs {show(span.source)}, which is not in the data. "
                f"That has {', '.join(sorted(map(show, paths)))}."
            )
        depth = len(span.source)
        result += [span._replace(source=path, out=span.out + path[depth:]) for path in found]
    return result
