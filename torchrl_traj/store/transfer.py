"""Fills a store with steps from elsewhere: other buffers, for ``a + b``, or TorchRL's own data."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import pairwise

import torch

from torchrl_traj import compat
from torchrl_traj.kernels import plain
from torchrl_traj.keys import CUT_KEY, Path
from torchrl_traj.ring.ring import Ring
from torchrl_traj.store.base import Store, blank
from torchrl_traj.store.checks import Write, check_first, check_size
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.write import append
from torchrl_traj.tensors import Leaves

_BYTES_AT_ONCE = 1 << 26


def append_ring(
    store: OwnStore,
    ring: Ring,
    bounds: list[int],
    paths: Collection[Path],
    scores: Mapping[Path, bool],
    whole: bool,
    absent: Leaves,
) -> None:
    """Appends the rollouts of ``ring`` to the store, with no link to the steps that it holds.

    Args:
        bounds: the time at which each rollout of the ring begins, followed by the ring's
            length.
        paths: the columns to copy.
        scores: the columns that later writes may leave out, each with its ``Column.optional``.
        whole: whether the ring's oldest row is the first that it ever had, and so starts
            episodes.
        absent: the columns that the ring lacks, each with the one value that all its steps get.
    """
    table, lanes = ring.table, ring.lanes
    row_bytes = sum(table.template(path)[0].nbytes for path in paths)
    most = min(max(_BYTES_AT_ONCE // row_bytes, 1), -(-store.storage.max_size // lanes))
    cuts = ring.links().cut if table.keeps_marks else None
    known = ring.links().start if table.keeps_starts else None
    for begin, end in pairwise(bounds):
        for start in range(begin, end, most):
            stop = min(start + most, end)
            shape = torch.Size([stop - start, lanes])
            leaves = {
                p: ring.column(p, start * lanes, stop * lanes).unflatten(0, shape) for p in paths
            }
            leaves |= {path: x.expand(*shape, *x.shape) for path, x in absent.items()}
            if cuts is not None and cuts[start:stop].any():
                leaves[CUT_KEY] = cuts[start:stop]
            starts = known[start:stop] if known is not None else None if start else whole
            numbers = {n for path in table.texts for n in leaves[path].unique().tolist()}
            write = Write(
                leaves, table.groups, shape, 0, table.lookup(numbers) if table.lookup else {}
            )
            append(
                store,
                write,
                continues=start > 0,
                new_rollout=start == begin,
                starts=starts,
                scores=scores,
            )


def concatenate(store: OwnStore, sources: list[OwnStore]) -> None:
    """Fills a new store with the rollouts of ``sources``, one after the other."""
    sources = [source for source in sources if source.ring().size]
    made = {path for source in sources for path in source.stale}
    optional = {path for source in sources for path in source.optional_columns}
    # A column from ``refresh`` is kept only if every source has it. One that ``write_back`` or
    # ``add_episodes`` made is always kept.
    kept = optional | {p for p in made if all(source.ring().table.has(p) for source in sources)}
    fills: Leaves = {}
    for table in [source.ring().table for source in sources]:
        for path in filter(table.has, optional):
            entry = table.template(path)[0, 0]
            fills[path] = torch.full_like(entry, path == table.mask_path or blank(entry.dtype))
    scores = {path: path in optional for path in kept}
    for source in sources:
        ring = source.ring()
        paths = [path for path in ring.table.stored if path in kept or path not in source.stale]
        absent = {path: x for path, x in fills.items() if not ring.table.has(path)}
        append_ring(
            store, ring, source.bounds(), paths, scores, not source.counters.oldest_row, absent
        )
        target = store.ring()
        count = min(ring.length, target.length)
        row = target.row(target.length - count)
        for path in kept & source.stale.keys():
            plain.fill_rows(store.stale[path], row, ring.in_order(source.stale[path])[-count:])
        for path in absent:
            plain.fill_rows(store.stale[path], row, torch.ones(count, dtype=torch.bool))
    _join_priorities(store, sources)
    if sources and store.columns is not None:
        tallies = [x.columns.seams.tally.cpu() for x in sources if x.columns is not None]
        store.columns.seams.restart(torch.stack(tallies).sum(0), store.size, store.size)


def _join_priorities(store: OwnStore, sources: list[OwnStore]) -> None:
    """Copies the sources' priorities. The steps of a source that has none get the greatest."""
    saved = [source.priorities(source.ring()).saved(source.ring()) for source in sources]
    if any(saved):
        ring = store.ring()
        greatest = max(float(x["greatest"]) for x in saved if x) or 1.0
        values = [
            x["values"][:].cpu() if x else torch.full((source.ring().length, ring.lanes), greatest)
            for x, source in zip(saved, sources)
        ]
        joined = {"values": torch.cat(values), "greatest": torch.tensor(greatest)}
        store.priorities(ring).load(ring, joined)


def take_over(store: OwnStore, stock: Store, ring: Ring) -> None:
    """Makes a new store the owner of its storage, and of the steps that ``stock`` held there."""
    storage, settings = store.storage, store.settings
    if ring.table.leaves:
        if settings.streams or settings.store_once:
            raise ValueError(
                "history and store_once need a storage that is not allocated yet. Pass a new one, "
                "and fill it with extend(trajectories(old_buffer))."
            )
        write = Write(ring.table.leaves, {}, torch.Size([ring.table.rows, ring.lanes]), 0)
        check_size(write, settings, ring.table.rows * ring.lanes, None)
        check_first(ring.table, settings)
        for path, x in ring.table.leaves.items():
            if not x.is_contiguous():
                compat.set_column(storage, path, x.contiguous())
        store.take_over(ring, stock.stale)
        store.priorities(ring).load(store.ring(), stock.priorities(ring).saved(ring))
    entities = compat.attached(storage)
    entities[:] = [store, *(entity for entity in entities if entity is not stock)]
