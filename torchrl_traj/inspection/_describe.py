"""A summary of trajectories, with what looks wrong in them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchrl_traj.buffer._view import View
from torchrl_traj.functional import returns
from torchrl_traj.inspection._subject import examine, is_empty
from torchrl_traj.recording import Recorder
from torchrl_traj.ring._boundary import Span, behind, episode_starts, positions
from torchrl_traj.ring._continuity import jumps, observation_paths
from torchrl_traj.ring._keys import STEPS_TO_NEXT, Keys, Path, locate, path_of, show
from torchrl_traj.ring._ring import Ring

_BYTES_AT_ONCE = 1 << 25
_COLLAPSED = 0.1  # An effective sample size below this share of the steps gets a warning.


class _Report(str):
    def __repr__(self) -> str:
        return str(self)


def describe(data: Any, *, keys: Keys | None = None) -> str:
    """Keys, shapes, bytes, episodes, returns and rho's effective sample size, as text.

    It warns of suspect links (a next observation that is not the following step's), NaN and
    infinity, unscored or pending steps, and a collapsed effective sample size.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
        keys: entry names; by default the ``TrajectoryBuffer``'s.

    Example:
        >>> print(describe(rollout(lanes=2, steps=3)).splitlines()[0])
        2 lanes x 3 steps: 6 unmasked, 0 masked
    """
    if is_empty(data):
        return _Report(f"Empty {type(data).__name__}: 0 steps")
    lines = examine(data, keys, _lines)
    if isinstance(data, Recorder):
        pending = data._lanes.note("pending", data._lanes.counts).sum()
        lines += [f"warning: {pending} steps are pending; call set_rewards"] if pending else []
    return _Report("\n".join(lines))


def _lines(view: View) -> list[str]:
    ring, span = view.ring, view.ring.span()
    real = int(span.mask.sum())
    lines = [
        f"{ring.lanes} lanes x {ring.length} steps: {real} unmasked, {ring.size - real} masked"
    ]
    if view.storage is not None:
        head = (ring.oldest + ring.length) % ring.rows
        lines.append(
            f"ring: capacity {ring.rows * ring.lanes}, write head at row {head} of {ring.rows}"
        )
    lines += _table(view)
    if not ring.columns.has(STEPS_TO_NEXT):  # Those count an episode's end several times.
        lines += _episodes(ring, span)
    fresh = span.mask.reshape(-1)
    unscored = view.ledger.unscored(ring) if view.ledger is not None else None
    warnings = []
    if unscored is not None and (count := int((unscored & fresh).sum())):
        warnings.append(f"{count} steps are unscored; call refresh")
        fresh = fresh & ~unscored
    if (rho := _numbers(ring, path_of(ring.keys, "rho"), fresh)) is not None:
        weights = rho / rho.max().clamp(min=1e-300)
        effective = float(weights.sum() ** 2 / (weights**2).sum().clamp(min=1e-300))
        lines.append(
            f"rho: effective sample size {effective:.1f} of {len(rho)} ({effective / len(rho):.1%})"
        )
        if effective < _COLLAPSED * len(rho):
            warnings.append("rho's effective sample size has collapsed; keep fewer rollouts")
    warnings += _faults(view, span)
    return lines + [f"warning: {warning}" for warning in warnings]


def _table(view: View) -> list[str]:
    ring, rows, total = view.ring, [], 0
    example = view.reader.read(ring, torch.zeros(1, dtype=torch.long, device=ring.device))
    for path, x in sorted(example.items()):
        size = x.nbytes * ring.size if path in ring.columns.leaves else 0
        store = getattr(ring.columns, "stores", {}).get(path)
        size += store.pool[: store.size].nbytes if store else 0
        note = "rebuilt" if path in view.reader.windows and not size else f"{size:,} bytes"
        shape = str([ring.lanes, ring.length, *x.shape[1:]])
        rows.append((show(path), shape, str(x.dtype).removeprefix("torch."), note))
        total += size
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = ["  " + "  ".join(map(str.ljust, row, [*widths, 0])) for row in rows]
    return [*lines, f"total: {total:,} bytes"]


def _episodes(ring: Ring, span: Span) -> Iterator[str]:
    ended = span.done & span.mask
    terminated = int((span.terminated & span.mask).sum())
    unfinished = int((span.mask & ~span.link & ~span.done).sum())
    yield (
        f"episodes: {int(ended.sum())} finished ({terminated} terminated, "
        f"{int(ended.sum()) - terminated} truncated), {unfinished} unfinished"
    )
    reward = locate(ring.keys, "reward", ring.columns.has)
    if reward is None:
        return
    start = span.start
    if start is None or ("is_init" not in ring.flag_paths and not ring.reach):
        intact = torch.full_like(ended[0], ring.written <= ring.length)
        start, _ = episode_starts(span.done, span.mask, intact)
    first = (positions(ended) - behind(span.link)).expand_as(ended)
    complete = ended & start.gather(0, first)
    if complete.any():
        rewards = ring.in_order(ring.columns.leaves[reward]).reshape(ring.length, ring.lanes, -1)
        stop = ~span.link
        totals = returns(rewards.double().mean(2), None, None, stop, stop, gamma=1.0, time_dim=0)
        totals = totals.gather(0, first)[complete]
        length = (behind(span.link)[complete] + 1).double().mean()
        yield (
            f"returns of {len(totals)} whole episodes: mean {totals.mean():.4g}, min "
            f"{totals.min():.4g}, max {totals.max():.4g}; mean length {length:.1f}"
        )


def _numbers(ring: Ring, path: Path, steps: Tensor) -> Tensor | None:
    """The finite values of a scalar column at the chosen steps, if there are any."""
    if not ring.columns.has(path):
        return None
    values = ring.stretch(path, 0, ring.size)[steps].double().flatten()
    return values[values.isfinite()] if values.isfinite().any() else None


def _chunks(ring: Ring, path: Path, stop: int) -> Iterator[tuple[int, int]]:
    count = max(_BYTES_AT_ONCE // max(ring.columns.like(path)[0, 0].nbytes, 1), 1)
    return ((start, min(start + count, stop)) for start in range(0, stop, count))


def _faults(view: View, span: Span) -> Iterator[str]:
    ring, link = view.ring, span.link.reshape(-1)
    for path in observation_paths(ring):
        parts = [jumps(ring, path, *chunk) for chunk in _chunks(ring, path, ring.size - ring.lanes)]
        suspects = (torch.cat([link[:0], *parts]) & link[: -ring.lanes]).nonzero()
        if len(suspects):
            time, lane = divmod(int(suspects[0]), ring.lanes)
            yield (
                f"{len(suspects)} suspect links, where the next {show(path)} is not the following "
                f"step's, first in lane {lane} at time {time}; is a done flag, is_init or "
                "continues=False missing?"
            )
    for path in ring.columns.paths():
        if not ring.columns.like(path).is_floating_point():
            continue
        counted = span.mask
        if view.ledger is not None and path in view.ledger.stale:
            counted = counted & ~ring.in_order(view.ledger.stale[path]).unsqueeze(1)
        count = 0
        for start, stop in _chunks(ring, path, ring.size):
            finite = ring.stretch(path, start, stop).isfinite().reshape(stop - start, -1).all(1)
            count += int((~finite & counted.reshape(-1)[start:stop]).sum())
        if count:
            yield f"{show(path)} has NaN or inf at {count} steps"
