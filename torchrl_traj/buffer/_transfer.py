"""Filling a tape from other rings: ``a + b``, and data that TorchRL's own buffers wrote."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import pairwise

import torch

from torchrl_traj.buffer._admission import Write, admit
from torchrl_traj.buffer._tape import Tape
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._boundary import CUT
from torchrl_traj.ring._keys import INDEX, Keys, Path, paths_of
from torchrl_traj.ring._ring import Ring
from torchrl_traj.ring._scores import Ledger

_BYTES_AT_ONCE = 1 << 26
_SCORES = ("value", "next_value", "target_log_prob", "rho", "returns", "advantage", "value_target")


def score_paths(keys: Keys, paths: Iterable[Path]) -> set[Path]:
    """Those of ``paths`` that ``refresh`` may have made."""
    return {path for field in _SCORES for path in paths_of(keys, field)} & set(paths)


def admit_rows(
    tape: Tape,
    ring: Ring,
    paths: Collection[Path],
    start: int,
    stop: int,
    waiting: torch.Tensor | bool,
    verify: bool = False,
) -> Write:
    """The times ``start:stop`` of ``ring``, checked as a write to ``tape``."""
    first, last = start * ring.lanes, stop * ring.lanes
    leaves = {p: ring.stretch(p, first, last).unflatten(0, (stop - start, -1)) for p in paths}
    cells = ring.cells(torch.arange(first, last, device=ring.device)).view(stop - start, -1)
    marks = {name: mark[cells] for name, mark in ring.marks.items()}
    if "cut" in marks:
        leaves[CUT] = marks["cut"]
    return admit(tape, leaves, ring.columns.groups, waiting, marks.get("start"), verify)


def append(
    tape: Tape,
    ring: Ring,
    bounds: list[int],
    paths: Collection[Path],
    scores: Collection[Path],
    whole: bool,
) -> None:
    """Writes the rollouts of ``ring``, unlinked from what the tape holds.

    Args:
        bounds: the times at which its rollouts begin, then its length.
        paths: the columns to take, of which later writes need not supply the ``scores``.
        whole: whether its oldest step is the first that its lanes ever had.
    """
    row_bytes = sum(ring.columns.like(path)[0].nbytes for path in paths)
    most = min(max(_BYTES_AT_ONCE // row_bytes, 1), -(-tape.storage.max_size // ring.lanes))
    for begin, end in pairwise(bounds):
        for start in range(begin, end, most):
            waiting = tape.waiting() if start else whole
            write = admit_rows(tape, ring, paths, start, min(start + most, end), waiting)
            if tape.columns is None:
                tape.allocate(
                    {p: x for p, x in write.leaves.items() if p not in scores}, write.groups
                )
            for path in scores:
                if path not in tape.columns.leaves:  # type: ignore[union-attr]
                    tape.add_scores(path, write.leaves[path])
            tape.store(write, continues=start > 0, new_rollout=start == begin)


def concatenate(tape: Tape, sources: list[Tape]) -> None:
    """Fills an empty tape with the rollouts of ``sources``, one after the other."""
    for source in sources:
        source.sync()
    sources = [source for source in sources if source.ring().size]
    made = {path for source in sources for path in source.optional}
    kept = {p for p in made if all(source.ring().columns.has(p) for source in sources)}
    for source in sources:
        ring = source.ring()
        paths = [p for p in source.reader.stored if p in kept or p not in source.optional]
        append(tape, ring, source.bounds(), paths, kept, whole=not source.first)
        target = tape.ring()
        count = min(ring.length, target.length)
        for path in kept & source.ledger.stale.keys():
            stale = ring.in_order(source.ledger.stale[path])[ring.length - count :]
            for times, rows in target.runs(target.length - count):
                offset = count - target.length
                tape.ledger.stale[path][rows] = stale[times.start + offset : times.stop + offset]


def adopt(tape: Tape, ring: Ring) -> None:
    """Takes over a storage that is allocated already, with its steps as one rollout."""
    if tape.streams or tape.store_once:
        raise ValueError(
            "history and store_once need a storage that is not allocated yet. Pass a new one, and "
            "fill it with extend(trajectories(old_buffer))."
        )
    leaves = {path: leaf[:1] for path, leaf in ring.columns.leaves.items()}
    admit(tape, leaves, ring.columns.groups, True)
    if ring.columns.has(INDEX):  # TensorDictReplayBuffer's own note, which no write has.
        _torchrl.remove_column(tape.storage, INDEX)
    entities = _torchrl.attached(tape.storage)
    for ledger in [entity for entity in entities if isinstance(entity, Ledger)]:
        ledger.catch_up(ring)
        tape.ledger.stale = dict(ledger.stale)
        entities.remove(ledger)
    tape.allocate(leaves, ring.columns.groups)
    if ring.length:
        tape.first = ring.oldest
        tape.set_bounds([ring.oldest])
        tape.move_head(ring.oldest + ring.length, ring.length)
