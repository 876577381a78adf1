"""Reading steps from a ring, with their history windows and n-step results."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_traj.ring._boundary import END_FLAGS, require_end_flags
from torchrl_traj.ring._columns import Columns, Groups, Leaves, group_shape, index_on, spread
from torchrl_traj.ring._keys import STEPS_TO_NEXT, Keys, Path, require
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._sources import require_time_dim, rollout_ring
from torchrl_traj.ring._torchrl import unlocked
from torchrl_traj.windows._streams import Stream, per_tensor

ENDPOINT: Path = ("endpoint_index",)


class Lookahead(NamedTuple):
    """An ``NStep`` at one moment."""

    n: int
    gamma: float
    drop: bool

    @property
    def horizon(self) -> int:
        return self.n if self.drop else 0


class Reader:
    """Reads one set of columns. ``streams`` are rebuilt, whether or not they are stored."""

    def __init__(self, columns: Columns, streams: Sequence[Stream] = ()) -> None:
        self.streams = per_tensor(streams, columns.paths(), "the data")
        self.windows: dict[Path, Stream] = {}
        self.groups: Groups = dict(columns.groups)
        for stream in self.streams:
            extra = group_shape(columns.groups, stream.source[:-1])
            self.windows[stream.out] = stream
            if stream.offset or columns.has(stream.next_source):
                self.windows[stream.next_out] = stream
            if len(stream.out) > 1:
                self.groups.setdefault(stream.out[:-1], extra)
                self.groups.setdefault(stream.next_out[:-1], extra)
        self.stored = [path for path in columns.paths() if path not in self.windows]
        self.paths = self.stored + list(self.windows)

    def read(self, ring: Ring, steps: Tensor, paths: Collection[Path] | None = None) -> Leaves:
        """Copies of one-step entries at ``steps``, which have any shape."""
        if not self.windows:
            return ring.gather(steps, paths)
        flat = steps.reshape(-1)
        leaves = self._read(ring, flat, self.paths if paths is None else paths, None)
        return _unflattened(leaves, steps.shape)

    def read_ahead(self, ring: Ring, steps: Tensor, ahead: Lookahead) -> tuple[Leaves, Tensor]:
        """n-step transitions from ``steps``, and the steps where they end."""
        require_end_flags(ring.flag_paths, ring.keys, "NStep")
        if STEPS_TO_NEXT in self.stored:
            raise ValueError("NStep needs one-step transitions, but got 'steps_to_next_obs'.")
        reward = require(ring.keys, "reward", ring.columns.has)
        flat = steps.reshape(-1)
        link = ring.span(flat, ring.reach, ahead.n - 1).link
        extra = _run_length(link[ring.reach : -1])
        ends = flat + extra * ring.lanes
        depth = _run_length(link[: ring.reach].flip(0))

        offsets = torch.arange(ahead.n, device=ring.device).unsqueeze(1)
        rewards = ring.gather(flat + offsets.minimum(extra) * ring.lanes, [reward])[reward]
        dtype = torch.float64 if rewards.dtype is torch.float64 else torch.float32
        discounts = torch.full((), ahead.gamma, dtype=dtype, device=ring.device) ** offsets
        terms = rewards.to(dtype) * spread(discounts, rewards)
        total = terms.where(spread(offsets <= extra, terms), 0.0).sum(0)
        taken = spread(extra + 1, total).expand_as(total).contiguous()

        ending = {path for path in self.paths if path[0] == "next"}
        ending |= {ring.flag_paths.get(flag, reward) for flag in END_FLAGS}
        leaves = self._read(ring, flat, [p for p in self.paths if p not in ending], depth)
        later = [path for path in self.paths if path in ending and path != reward]
        leaves |= self._read(ring, ends, later, depth + extra)
        leaves |= {reward: total, STEPS_TO_NEXT: taken}
        return _unflattened(leaves, steps.shape), ends.view(steps.shape)

    def _read(
        self, ring: Ring, steps: Tensor, paths: Collection[Path], depth: Tensor | None
    ) -> Leaves:
        """``depth`` counts the linked steps behind each one, at least up to the reach."""
        leaves = ring.gather(steps, [path for path in paths if path not in self.windows])
        for path in paths:
            if path in self.windows:
                if depth is None:
                    depth = _run_length(ring.span(steps, ring.reach).link[:-1].flip(0))
                stream = self.windows[path]
                leaves[path] = _window(ring, stream, steps, depth, path != stream.out)
        return leaves


def _run_length(link: Tensor) -> Tensor:
    """How many links hold in a row from the top of ``[n, steps]``."""
    return link.cumprod(0).sum(0)


def _unflattened(leaves: Leaves, shape: torch.Size) -> Leaves:
    return (
        leaves if len(shape) == 1 else {p: x.view(shape + x.shape[1:]) for p, x in leaves.items()}
    )


def _window(ring: Ring, stream: Stream, steps: Tensor, depth: Tensor, following: bool) -> Tensor:
    """The window at ``steps`` or, if ``following``, the one that comes after each."""
    oldest = stream.reach - following
    lags = torch.arange(oldest, oldest - stream.length, -1, device=ring.device)
    depth = depth.unsqueeze(1)
    sources = steps.unsqueeze(1).sub(lags.clamp(min=0).minimum(depth), alpha=ring.lanes)
    early = None if stream.repeat else lags > depth
    if following and not stream.offset:
        window = ring.columns.take_onward(stream.source, ring.cells(sources))
    else:
        window = ring.gather(sources, [stream.source])[stream.source]
    if early is not None:
        if window.is_cpu:  # Touches the few padded entries alone.
            window.flatten(0, 1).index_fill_(0, early.view(-1).nonzero().view(-1), 0)
        else:
            window.masked_fill_(spread(early, window), 0)
    return stream.shaped(window, 1, len(group_shape(ring.columns.groups, stream.source[:-1])))


def build(
    data: TensorDictBase,
    index: Any,
    keys: Keys,
    who: str,
    streams: Sequence[Stream],
    ahead: Lookahead | None = None,
) -> TensorDictBase:
    """A rollout, or its steps at ``index``, with what a buffer would add to them."""
    ring, steps = rollout_ring(data, require_time_dim(data, who), keys)
    if "is_init" not in ring.flag_paths:
        require_end_flags(ring.flag_paths, keys, who)
    reader = Reader(ring.columns, streams)
    ring.reach = max((stream.reach for stream in streams), default=0)
    ring.mark_starts(torch.ones(ring.lanes, dtype=torch.bool, device=ring.device))
    result = data.copy()
    if index is not None:
        index = index_on(index, torch.device("cpu"))  # It then serves entries on any device.
        result, steps = data[index].copy(), steps[index]
    if ahead is None:
        masks = [ring.flag_paths["mask"]] if "mask" in ring.flag_paths else []
        leaves = reader.read(ring, steps, [*reader.windows, *masks])
    else:
        ring.horizon = ahead.horizon
        leaves, ends = reader.read_ahead(ring, steps, ahead)
        leaves[ENDPOINT] = ends // ring.lanes
    ring.put_mask(leaves, ring.usable(steps))
    with unlocked(result):
        for path, leaf in leaves.items():
            result.set(path, leaf)
    return result
