"""``describe``, which summarizes trajectories as text and warns of likely mistakes in them."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from torchrl_traj.datasets.episode_table import segments
from torchrl_traj.kernels import plain
from torchrl_traj.keys import STEPS_TO_NEXT, Keys, Path, path_of, paths_of, show
from torchrl_traj.recorder import Recorder, pending_steps
from torchrl_traj.ring.ring import Ring, jumps
from torchrl_traj.store.view import View
from torchrl_traj.subject import Subject, examine, is_empty
from torchrl_traj.tensors import moved

_BYTES_AT_ONCE = 1 << 25
_COLLAPSED = 0.1  # An effective sample size below this share of the steps gets a warning.


class _Report(str):
    """A string that a REPL or a notebook shows as plain lines, without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)


def describe(data: Subject, *, keys: Keys | None = None) -> str:
    """Returns a text summary of a rollout or a buffer, with warnings of likely mistakes.

    The summary lists the keys with their shapes and sizes, the episodes and their returns, and the
    effective sample size of the importance weights ``rho``. It warns of:

    - suspect links, where a next observation differs from the following step's observation although
      no episode ends there;
    - NaN and infinite values, and log-probabilities of exactly 0;
    - unscored steps, for which ``refresh`` has not computed values or advantages;
    - pending steps of a ``Recorder``, which are waiting for their rewards;
    - an effective sample size below 10% of the steps.

    Args:
        data: a ``[B, T]`` rollout, a replay buffer over a tensor storage, or a ``Recorder``.
        keys: the names of the data's entries. By default, a ``TrajectoryBuffer``'s own are used.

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
    """Returns the lines of the summary, with the warnings last."""
    ring, links = view.ring, view.ring.links()
    real = int(links.mask.sum())
    lines = [
        f"{ring.lanes} lanes x {ring.length} steps: {real} unmasked, {ring.size - real} masked"
    ]
    acted = links.mask.reshape(-1)
    if (skipped := ring.skipped()) is not None:
        lines[0] += f"; {int((acted & skipped).sum())} of the unmasked are skipped"
        acted = acted & ~skipped
    if view.store is not None:
        rows, head = ring.table.rows, ring.row(ring.length)
        lines.append(f"ring: capacity {rows * ring.lanes}, write head at row {head} of {rows}")
    lines += _table(view)
    # N-step transitions repeat an episode's end at several steps, so their episodes cannot be
    # counted.
    if not ring.table.has(STEPS_TO_NEXT):
        lines += _episodes(ring)
    fresh = acted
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
        zero = (ring.column(path) == 0).reshape(ring.size, -1).all(1) & acted
        if count := int(zero.sum()):
            warnings.append(
                f"{show(path)} is exactly 0 at {count} steps, so rho is wrong there unless the "
                "action was certain; a collector's init_random_frames is the usual cause"
            )
    warnings += _faults(view, links)
    return lines + [f"warning: {warning}" for warning in warnings]


def _table(view: View) -> list[str]:
    """Returns a line with the shape, dtype and memory of each key, and a line with the total."""
    ring, rows, total = view.ring, [], 0
    example = ring.read(torch.zeros(1, dtype=torch.long, device=ring.device))
    for path, x in sorted(example.items()):
        size = x.nbytes * ring.size if path in ring.table.leaves else 0
        # A pool holds the next entries that no following step has. Those of the newest row are
        # always among them.
        if path in ring.table.pools:
            older = ring.cells(ring.grid()[:-1].reshape(-1))
            size = x.nbytes * (
                int(ring.table.pools[path].entry_ids[older].count_nonzero()) + ring.lanes
            )
        note = "rebuilt" if path in ring.table.rebuilt and not size else f"{size:,} bytes"
        kind = "text" if path in ring.table.texts else str(x.dtype).removeprefix("torch.")
        shape = str([ring.lanes, ring.length, *x.shape[1:]])
        rows.append((show(path), shape, kind, note))
        total += size
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = ["  " + "  ".join(map(str.ljust, row, [*widths, 0])) for row in rows]
    return [*lines, f"total: {total:,} bytes"]


def _episodes(ring: Ring) -> Iterator[str]:
    """Yields the lines that count the episodes and summarize the returns of the complete ones."""
    found = segments(ring)
    finished, terminated = int(found.done.sum()), int(found.terminated.sum())
    yield (
        f"episodes: {finished} finished ({terminated} terminated, "
        f"{finished - terminated} truncated), {len(found.done) - finished} unfinished"
    )
    if found.returns is not None and found.whole.any():
        totals = found.returns[found.whole].reshape(int(found.whole.sum()), -1).mean(1)
        length = found.length[found.whole].double().mean()
        yield (
            f"returns of {len(totals)} whole episodes: mean {totals.mean():.4g}, min "
            f"{totals.min():.4g}, max {totals.max():.4g}; mean length {length:.1f}"
        )


def _numbers(ring: Ring, path: Path, steps: Tensor) -> Tensor | None:
    """Returns the finite values of a scalar column at ``steps``, or None if there are none."""
    if not ring.table.has(path):
        return None
    values = ring.column(path, 0, ring.size)[steps].double().flatten()
    return values[values.isfinite()] if values.isfinite().any() else None


def _chunks(ring: Ring, path: Path, stop: int) -> Iterator[tuple[int, int]]:
    """Splits the steps before ``stop`` into ranges that each hold about 32 MB of one column."""
    count = max(_BYTES_AT_ONCE // max(ring.table.template(path)[0, 0].nbytes, 1), 1)
    return ((start, min(start + count, stop)) for start in range(0, stop, count))


def _faults(view: View, links: plain.Links) -> Iterator[str]:
    """Yields the warnings about suspect links, and about NaN or infinite values."""
    ring, link = view.ring, links.link.reshape(-1)
    for path in ring.table.observations:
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
        if not ring.table.template(path).is_floating_point():
            continue
        counted = links.mask
        if (
            path in paths_of(ring.keys, "action_log_prob")
            and (skipped := ring.skipped()) is not None
        ):
            counted = counted & ~skipped.view_as(counted)
        if view.store is not None and path in view.store.stale:
            stale = moved(ring.in_order(view.store.stale[path]), ring.device)
            counted = counted & ~stale.unsqueeze(1)
        count = 0
        for start, stop in _chunks(ring, path, ring.size):
            finite = ring.column(path, start, stop).isfinite().reshape(stop - start, -1).all(1)
            count += int((~finite & counted.reshape(-1)[start:stop]).sum())
        if count:
            yield f"{show(path)} has NaN or inf at {count} steps"
