"""``StockStore``, the store of a *stock* buffer, which is one of TorchRL's own.

A *score* column is one that ``refresh`` added. A row is *stale* in such a column if it was written
without it.
"""

from __future__ import annotations

import pickle
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torchrl.data import TensorStorage

from torchrl_traj import compat
from torchrl_traj.kernels.backends import require_binary
from torchrl_traj.kernels.operands import Head
from torchrl_traj.keys import DEFAULT_KEYS, END_FLAGS, Keys, Path
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.saving.state import State, cloned
from torchrl_traj.store.arrays import Arrays
from torchrl_traj.store.base import Store, blank, fill, fitted, stale_rows
from torchrl_traj.store.priorities import Priorities
from torchrl_traj.store.stock_seams import StockSeams
from torchrl_traj.store.values import stock_head
from torchrl_traj.tensors import Leaves, take_apart

_NO_SCORES = {"seen": 0, "refreshed": 0, "columns": []}


class StockStore(Store):
    """Reads TorchRL's cursors, and keeps track of the columns that ``refresh`` made.

    TorchRL leaves the old values in place when a write lacks a column, and does not report which
    columns a write had. So we keep a fingerprint of each row of each score column. If a row is
    written and keeps its fingerprint, the write did not supply that column. This also works for
    writes by other processes, which are noticed at the next read.
    """

    storage: TensorStorage = None

    def __init__(self, storage: TensorStorage) -> None:
        self.storage, self.stale = storage, {}
        self._prints: dict[Path, Tensor] = {}  # It has an int64 fingerprint for each physical row.
        # For each score column, the tensor's version and the storage's revision at the last check.
        self._versions: dict[Path, tuple[int, int]] = {}
        self._seen = 0  # So many rows had been written when the stale rows were last updated.
        self._checked = 0  # So many rows had been written when the end flags were last checked.
        self._refreshes = 0, 0
        self._appends = 0  # This process has seen so many writes that appended rows.
        self._appended = 0  # So many rows had been written after the last of those.
        self._priorities: Priorities | None = None
        # Priorities from a checkpoint wait here until they are used.
        self._loaded_priorities: State | None = None
        self._table: tuple[Hashable, Table] | None = None
        self._seams = StockSeams()
        # The keys of the buffer's sampler, if it is one of ours. Only then are seams compared.
        self.sampler_keys: Keys | None = None

    def locked(self) -> AbstractContextManager[object]:
        return nullcontext()  # The caller holds the stock buffer's own lock.

    def stamp(self, paths: Iterable[Path] = ()) -> Hashable:
        return id(self.storage), compat.revision(self.storage)

    def priorities(self, ring: Ring) -> Priorities:
        kept, table = self._priorities, ring.table
        if kept is None or (kept.rows, kept.lanes) != (table.rows, table.lanes):
            kept = Priorities(Arrays(), table.rows, table.lanes, table.device)
            if saved := self._loaded_priorities:  # Writes may have come since they were saved.
                written, length = saved["written"], len(saved["values"])
                oldest = (ring.head.oldest + written - length - ring.head.serial) % table.rows
                kept.load(Ring(table, Head(oldest, length, serial=written - length)), saved)
            self._priorities, self._loaded_priorities = kept, None
        return kept

    def forget_priorities(self) -> None:
        self._priorities = self._loaded_priorities = None

    def _saved_priorities(self) -> State | None:
        if self._priorities is None:
            return self._loaded_priorities
        ring = self._ring()
        saved = self._priorities.saved(ring)
        return saved and cloned(saved) | {"written": ring.written}

    def check_links(self) -> None:
        seams = self._seams.seams
        if seams is not None and seams.may_be_mostly_unlinked(len(self.storage)):
            ring = self.ring(self.sampler_keys)
            seams.check(ring, ring.written * ring.lanes)

    def why_unlinked(self) -> str:
        seams = self._seams.seams
        return "" if seams is None else seams.cause_of_cuts(self.ring(self.sampler_keys))

    def edits(self) -> Hashable:
        return self._priorities

    def refreshes(self) -> tuple[int, int]:
        return self._refreshes

    def ring(self, keys: Keys | None = None, one_step: bool = False) -> Ring:
        self.finish()
        ring = self._ring(keys)
        if ring.size and ring.written != self._checked:
            new = ring.written - self._checked if ring.written > self._checked else ring.length
            for field in ring.table.flag_paths.keys() & END_FLAGS:
                for _, rows in ring.runs(max(ring.length - new, 0)):
                    require_binary(field, ring.table.leaves[ring.table.flag_paths[field]][rows])
            self._checked = ring.written
        self._seams.catch_up(ring, self.sampler_keys, self.stale)
        if self.stale and ring.written != self._seen:
            self._catch_up(ring)
        return ring

    def _ring(self, keys: Keys | None = None) -> Ring:
        """Returns the held steps as they are, without updating cuts or stale rows."""
        storage, contents = self.storage, compat.contents(self.storage)
        if contents is None:
            return Ring(Table({}, {}, keys or DEFAULT_KEYS), Head(0, 0))
        leaves, groups, _ = take_apart(contents)
        place = [(p, x.data_ptr() if x.is_cpu or x.is_cuda else id(x)) for p, x in leaves.items()]
        if self._table is None or self._table[0] != place:
            with torch.inference_mode(False):
                bare = {path: x.as_subclass(Tensor) for path, x in leaves.items()}
                grids = bare if storage.ndim == 2 else {p: x.unsqueeze(1) for p, x in bare.items()}
            # A table copies the columns that are not contiguous, so it must not be cached then.
            lasting = all(x.is_contiguous() for x in grids.values())
            example = next(iter(grids.values()))
            marks = self._seams.marks(example.shape[:2].numel(), example.device)
            table = Table(grids, groups, DEFAULT_KEYS, seam_marks=marks)
            self._table = place if lasting else None, table  # type: ignore[assignment]
        assert self._table is not None
        table = self.under_keys(self._table[1], keys)
        head = stock_head(table, len(storage), *compat.write_head(storage, table.rows))
        # Appending rows adds 1 to each of these counts. Subtract that, to count only edits.
        counts = [compat.tensor_version(table.leaves[path]) for path in table.rule_paths]
        counts = [count - self._appends for count in (*counts, compat.revision(storage))]
        return Ring(table, head._replace(edits=((head.oldest - head.serial) % table.rows, *counts)))

    def put(
        self,
        values: Leaves,
        cells: Tensor | None = None,
        refreshing: bool = False,
        unscored: Tensor | None = None,
    ) -> None:
        before = self.ring()
        values, rank = fitted(values, before, cells), 2 if cells is None else 1
        stale = stale_rows(before, unscored)
        new = [path for path in values if not before.table.has(path)]
        refreshes = (self._refreshes[0] + 1, before.written) if refreshing else self._refreshes

        @torch.inference_mode(False)
        def change() -> None:
            for path in new:
                if not self._ring().table.has(path):
                    compat.add_column(self.storage, path, values[path][(0,) * rank])
                self.stale.setdefault(path, torch.ones(before.table.rows, dtype=torch.bool))
            ring = self._ring()
            for path, x in values.items():
                column = ring.table.leaves[path]
                if path in new:
                    unwritten = torch.ones(column.shape[:2], dtype=torch.bool, device=ring.device)
                    unwritten.view(-1)[ring.cells(ring.grid()) if cells is None else cells] = False
                    column[unwritten] = blank(x.dtype)
                fill(column, ring.head.oldest, x, cells)
                if path in self.stale:
                    self._prints[path] = _fingerprints(column)
                    if cells is None:
                        for times, rows in ring.runs():
                            self.stale[path][rows] = stale[times] & x.is_floating_point()
            self._seen, self._refreshes = ring.written, refreshes
            self._seams.note_replaced(values)
            compat.touch(self.storage)
            self._note_versions(ring)

        self.run(change)

    def mark_update(self, index: Tensor | int) -> None:
        """Notes a write to the storage. TorchRL calls this after each one in this process."""
        _, written = compat.write_head(self.storage, 1)
        self._appends += written > self._appended
        self._appended = written
        steps = index.shape[0] if isinstance(index, Tensor) and index.ndim else 1
        self._seams.note_write(written, steps, capacity=self.storage.max_size)
        if self.stale:
            ring = self._ring()
            self._catch_up(ring, steps // ring.lanes)
            if steps >= ring.written * ring.lanes:
                # The buffer was emptied and counts its rows anew, so every row is newer than the
                # last refresh.
                refresh_count, _ = self._refreshes
                self._refreshes = refresh_count, 0

    def _catch_up(self, ring: Ring, at_least: int = 0) -> None:
        """Blanks the scores of the rows that were written without them since the last check.

        It examines the new rows, and ``at_least`` so many of the newest.
        """
        count = ring.written - self._seen if ring.written >= self._seen else ring.length
        count = min(max(count, at_least), ring.length)
        for path in [path for path in self.stale if count and ring.table.has(path)]:
            column, prints = ring.table.leaves[path], self._prints[path]
            runs = [rows for _, rows in ring.runs(ring.length - count)]
            kept = [_fingerprints(column[rows]) == prints[rows] for rows in runs]
            rewritten = any(same.any() for same in kept) and self._rewritten(path, column, runs)
            for rows, same in zip(runs, kept):
                stale = column[rows].isnan().flatten(1).all(1) | (same & (not rewritten))
                column[rows][stale] = blank(column.dtype)
                self.stale[path][rows], prints[rows] = stale.cpu(), _fingerprints(column[rows])
        self._seen = ring.written
        self._note_versions(ring)

    def _rewritten(self, path: Path, column: Tensor, runs: list[slice]) -> bool:
        """Returns True if the last write supplied a column, though with the values that it had.

        We conclude that if the tensor and the storage have each changed exactly once, and no row
        outside the written ``runs`` has changed.
        """
        version, revision = self._versions.get(path, (-2, -2))
        if (compat.tensor_version(column), compat.revision(self.storage)) != (
            version + 1,
            revision + 1,
        ):
            return False
        edited = _fingerprints(column) != self._prints[path]
        for rows in runs:
            edited[rows] = False
        return not edited.any()

    def _note_versions(self, ring: Ring) -> None:
        leaves, revision = ring.table.leaves, compat.revision(self.storage)
        self._versions = {
            p: (compat.tensor_version(leaves[p]), revision) for p in self.stale if p in leaves
        }

    def state_dict(self) -> State:
        self.finish()
        if self._seams.has_waiting_writes:
            self._seams.catch_up(self._ring(), self.sampler_keys, self.stale)
        columns = [
            {"key": list(path), "stale": stale.clone(), "prints": self._prints[path].clone()}
            for path, stale in self.stale.items()
        ]
        count, written = self._refreshes
        counts = {"seen": self._seen, "refreshes": count, "refreshed": written}
        parts = {"priorities": self._saved_priorities(), "seams": self._seams.state_dict()}
        return counts | {"columns": columns} | parts

    @torch.inference_mode(False)
    def load_state_dict(self, state: State) -> None:
        ring, saved = self._ring(), {tuple(column["key"]): column for column in state["columns"]}
        # TorchRL's load leaves the old values in columns that the checkpoint lacks.
        for path in self.stale.keys() - saved.keys():
            if (column := ring.table.leaves.get(path)) is not None:
                column.fill_(blank(column.dtype))
                self.stale[path][:], self._prints[path] = True, _fingerprints(column)
        for path, entry in saved.items():
            self.stale[path] = entry["stale"].to("cpu", copy=True)
            self._prints[path] = entry["prints"].to(ring.device, copy=True)
        self._priorities, self._loaded_priorities = None, state.get("priorities")
        self._seams.load_state_dict(state.get("seams"))
        self._table = None  # The cached table's ages do not reflect the loaded cuts.
        self._seen, self._refreshes = state["seen"], (state.get("refreshes", 0), state["refreshed"])

    def __getstate__(self) -> State:
        # Pickle the tensors as bytes. Their shared memory would be freed before a spawned process
        # could map it.
        return {"storage": self.storage, "pickled": pickle.dumps(self.state_dict())}

    def __setstate__(self, state: State) -> None:
        StockStore.__init__(self, state["storage"])
        state = pickle.loads(state["pickled"]) if "pickled" in state else state
        columns = {tuple(column["key"]): column for column in state.get("columns", ())}
        # The first release saved ``stale`` and ``prints`` by key, in place of ``columns``.
        stale = state.get("stale") or {path: entry["stale"] for path, entry in columns.items()}
        self._prints = state.get("prints") or {
            path: entry["prints"] for path, entry in columns.items()
        }
        self._loaded_priorities = state.get("priorities")
        self._seams.load_state_dict(state.get("seams"))
        self.stale = {path: rows.cpu() for path, rows in stale.items()}
        self._seen, self._refreshes = state["seen"], (state.get("refreshes", 0), state["refreshed"])


def _fingerprints(rows: Tensor) -> Tensor:
    """Returns an int64 hash of each row: a weighted sum of the float32 bits of its values."""
    rows = rows.flatten(1)
    weights = torch.arange(1, 2 * rows.shape[1], 2, device=rows.device)
    parts = rows.split(max((1 << 20) // max(rows.shape[1], 1), 1))
    return torch.cat([(part.float().view(torch.int32) * weights).sum(1) for part in parts])


class ScoreCarrier:
    """A mixin by which our samplers save a ``StockStore``, which TorchRL's checkpoints omit."""

    keys: Keys | None
    _stock_store: StockStore | None = None
    _loaded_scores: State | None = None  # A loaded state waits here until a storage is known.

    def _saved_scores(self) -> State | None:
        if self._loaded_scores is None and self._stock_store is not None:
            return self._stock_store.state_dict()
        return self._loaded_scores

    def _load_scores(self, state: State | None) -> None:
        self._loaded_scores = state or _NO_SCORES

    def mark_update(self, index: object, *, storage: TensorStorage | None = None) -> None:
        """Attaches a store to the storage, so that TorchRL reports later writes to the store too.

        TorchRL calls this after each write.
        """
        is_new = self._stock_store is None or self._stock_store.storage is not storage
        if isinstance(storage, TensorStorage) and (is_new or self._loaded_scores is not None):
            store_of(storage)

    def __setstate__(self, state: State) -> None:
        # Pickles of the first release have other names for these attributes.
        renamed = {"_ledger": "_stock_store", "_loaded_ledger": "_loaded_scores"}
        self.__dict__.update({renamed.get(name, name): value for name, value in state.items()})


def store_of(storage: TensorStorage, attach: bool = True) -> Store:
    """Returns the store of a storage, and creates a ``StockStore`` if it has none.

    The new store stays attached to the storage if ``attach`` is True, or if a sampler holds a
    loaded state, which is handed to the store here.
    """
    store = next((e for e in compat.attached(storage) if isinstance(e, Store)), None)
    carriers = [s for s in compat.samplers(storage) if isinstance(s, ScoreCarrier)]
    loaded = next((s._loaded_scores for s in carriers if s._loaded_scores is not None), None)
    if store is None:
        store = StockStore(storage)
        if not attach and loaded is None:
            return store
        storage.attach(store)
    stock = store if isinstance(store, StockStore) else None
    if stock is not None and loaded is not None:
        stock.load_state_dict(loaded)
    for sampler in carriers:
        sampler._stock_store, sampler._loaded_scores = stock, None
    if stock is not None and carriers:
        stock.sampler_keys = carriers[0].keys or DEFAULT_KEYS
    return store
