"""A summary of trajectories, with what looks wrong in them."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from torchrl_traj import functional
from torchrl_traj.inspection._subject import Subject, examine, is_empty
from torchrl_traj.kernels import plain
from torchrl_traj.recording import Recorder, pending_steps
from torchrl_traj.schema import STEPS_TO_NEXT, Keys, Path, locate, moved, path_of, paths_of, show
from torchrl_traj.store import View
from torchrl_traj.timeline import Ring, jumps, observation_paths

_BYTES_AT_ONCE = 1 << 25
_COLLAPSED = 0.1  # An effective sample size below this share of the steps gets a warning.


class _Report(str):
    def __repr__(self) -> str:
        return str(self)


def describe(data: Subject, *, keys: Keys | None = None) -> str:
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
        pending = pending_steps(data)
        lines += [f"warning: {pending} steps are pending; call set_rewards"] if pending else []
    return _Report("\n".join(lines))


def _lines(view: View) -> list[str]:
    ring, links = view.ring, view.ring.links()
    real = int(links.mask.sum())
    lines = [
        f"{ring.lanes} lanes x {ring.length} steps: {real} unmasked, {ring.size - real} masked"
    ]
    if view.store is not None:
        rows, head = ring.table.rows, ring.row(ring.length)
        lines.append(f"ring: capacity {rows * ring.lanes}, write head at row {head} of {rows}")
    lines += _table(view)
    if not ring.table.has(STEPS_TO_NEXT):  # Those count an episode's end several times.
        lines += _episodes(ring, links)
    fresh = links.mask.reshape(-1)
    unscored = view.store.unscored(ring) if view.store is not None else None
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
    for path in filter(ring.table.has, paths_of(ring.keys, "action_log_prob")):
        zero = (ring.column(path) == 0).reshape(ring.size, -1).all(1) & links.mask.reshape(-1)
        if count := int(zero.sum()):
            warnings.append(
                f"{show(path)} is exactly 0 at {count} steps, so rho is wrong there unless the "
                "action was certain; a collector's init_random_frames leaves it so"
            )
    warnings += _faults(view, links)
    return lines + [f"warning: {warning}" for warning in warnings]


def _table(view: View) -> list[str]:
    ring, rows, total = view.ring, [], 0
    example = ring.read(torch.zeros(1, dtype=torch.long, device=ring.device))
    for path, x in sorted(example.items()):
        size = x.nbytes * ring.size if path in ring.table.leaves else 0
        if path in ring.table.pools:  # The newest row's entries are always kept.
            older = ring.cells(ring.grid()[:-1].reshape(-1))
            size = x.nbytes * (
                int(ring.table.pools[path].slots[older].count_nonzero()) + ring.lanes
            )
        note = "rebuilt" if path in ring.table.rebuilt and not size else f"{size:,} bytes"
        shape = str([ring.lanes, ring.length, *x.shape[1:]])
        rows.append((show(path), shape, str(x.dtype).removeprefix("torch."), note))
        total += size
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = ["  " + "  ".join(map(str.ljust, row, [*widths, 0])) for row in rows]
    return [*lines, f"total: {total:,} bytes"]


def _episodes(ring: Ring, links: plain.Links) -> Iterator[str]:
    ended = links.done & links.mask
    terminated = int((links.terminated & links.mask).sum())
    unfinished = int((links.mask & ~links.link & ~links.done).sum())
    yield (
        f"episodes: {int(ended.sum())} finished ({terminated} terminated, "
        f"{int(ended.sum()) - terminated} truncated), {unfinished} unfinished"
    )
    reward = locate(ring.keys, "reward", ring.table.has)
    if reward is None:
        return
    behind = ring.held().linked_behind(ring.grid()).clamp(min=0)
    first = ring.grid() // ring.lanes - behind
    complete = ended & links.start.gather(0, first)
    if not ring.table.keeps_marks and "is_init" not in ring.table.flag_paths:
        complete &= (first > 0) | _begins_episodes(ring)
    if complete.any():
        rewards = ring.in_order(ring.table.leaves[reward]).reshape(ring.length, ring.lanes, -1)
        stop = ~links.link
        totals = functional.returns(
            rewards.double().mean(2), None, None, stop, stop, gamma=1.0, time_dim=0
        )
        totals = totals.gather(0, first)[complete]
        length = (behind[complete] + 1).double().mean()
        yield (
            f"returns of {len(totals)} whole episodes: mean {totals.mean():.4g}, min "
            f"{totals.min():.4g}, max {totals.max():.4g}; mean length {length:.1f}"
        )


def _begins_episodes(ring: Ring) -> Tensor | bool:
    """By lane, whether a rollout without ``is_init`` can be taken to begin with an episode."""
    if ring.table.has(("step_count",)):
        return ring.column(("step_count",), 0, ring.lanes).reshape(ring.lanes, -1)[:, 0] == 0
    return "traj_ids" not in ring.table.flag_paths  # A collector's rollouts begin anywhere.


def _numbers(ring: Ring, path: Path, steps: Tensor) -> Tensor | None:
    """The finite values of a scalar column at the chosen steps, if there are any."""
    if not ring.table.has(path):
        return None
    values = ring.column(path, 0, ring.size)[steps].double().flatten()
    return values[values.isfinite()] if values.isfinite().any() else None


def _chunks(ring: Ring, path: Path, stop: int) -> Iterator[tuple[int, int]]:
    count = max(_BYTES_AT_ONCE // max(ring.table.like(path)[0, 0].nbytes, 1), 1)
    return ((start, min(start + count, stop)) for start in range(0, stop, count))


def _faults(view: View, links: plain.Links) -> Iterator[str]:
    ring, link = view.ring, links.link.reshape(-1)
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
    for path in ring.table.stored:
        if not ring.table.like(path).is_floating_point():
            continue
        counted = links.mask
        if view.store is not None and path in view.store.stale:
            stale = moved(ring.in_order(view.store.stale[path]), ring.device)
            counted = counted & ~stale.unsqueeze(1)
        count = 0
        for start, stop in _chunks(ring, path, ring.size):
            finite = ring.column(path, start, stop).isfinite().reshape(stop - start, -1).all(1)
            count += int((~finite & counted.reshape(-1)[start:stop]).sum())
        if count:
            yield f"{show(path)} has NaN or inf at {count} steps"
