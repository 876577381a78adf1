"""Converts a store to the ``settings`` and ``ring`` entries of a checkpoint, and loads it back.

The saved ``ring`` holds the columns in physical order, with the counters, cut links and priorities.
The checks of its consistency raise ``TypeError`` with a clause, which the caller's ``well_formed``
turns into the error that users see.
"""

from __future__ import annotations

import dataclasses
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels.operands import CUT_AFTER, CUT_BEFORE, START
from torchrl_traj.keys import UNSET_BY_DEFAULT, Keys, Path, named, path_of, paths_of, show
from torchrl_traj.ring.ring import Ring
from torchrl_traj.saving.state import Derived, State, mismatch, pieces
from torchrl_traj.store.columns import Columns, score_column, widened_column
from torchrl_traj.store.once import loaded_pool
from torchrl_traj.store.own import OwnStore, make_ages
from torchrl_traj.store.priorities import Change
from torchrl_traj.store.strings import loaded_strings, saved_strings
from torchrl_traj.store.values import Counters, Layout, Settings, head_of
from torchrl_traj.tensors import TEXT, Groups, check_keys, outgrows
from torchrl_traj.windows.history import HistoryWindows, Window


def saved_settings(settings: Settings) -> State:
    """Returns the settings that a buffer must share with a checkpoint in order to load it."""
    return {
        "history": sorted(
            [list(s.source), list(s.out), s.length, s.offset, s.squeeze, s.repeat]
            for s in settings.streams
        ),
        "store_once": sorted(map(list, settings.store_once)),
        "keys": {
            field.name: getattr(settings.keys, field.name)
            and [list(path) for path in paths_of(settings.keys, field.name)]
            for field in dataclasses.fields(settings.keys)
            if field.name not in UNSET_BY_DEFAULT or field.name in named(settings.keys)
        },
    }


def arguments_for(saved: State) -> State:
    """Returns constructor arguments for a buffer that has these ``saved_settings``."""
    names: dict[str, object] = {}
    for field, paths in saved["keys"].items():
        paths = paths and [tuple(path) for path in paths]
        is_default = paths == list(paths_of(Keys(**names), field))  # type: ignore[arg-type]
        if field == "observation" or not is_default:
            names[field] = paths[0] if paths and len(paths) == 1 else paths
    windows, pad = {}, "zeros"
    for source, out, length, offset, squeeze, repeat in saved["history"]:
        windows[tuple(source)] = Window(length, offset, out_key=tuple(out), squeeze=squeeze)
        pad = "repeat" if repeat else pad
    return {
        "keys": Keys(**names),  # type: ignore[arg-type]
        "history": HistoryWindows(windows, pad) if windows else None,  # type: ignore[arg-type]
        "store_once": list(map(tuple, saved["store_once"])),
    }


def saved_ring(store: OwnStore) -> State | None:
    """Returns the ``ring`` entry of a checkpoint, or None if the store has no columns.

    The steps are not copied, so use the result before the store changes.
    """
    ring, columns, counters = store.ring(), store.catch_up(), store.counters
    if columns is None:
        return None
    table, filled = ring.table, min(counters.next_row, ring.table.rows)
    continuing = torch.zeros(ring.lanes, dtype=torch.bool, device=ring.device)
    if table.keeps_starts and counters.next_row:
        continuing = ~ring.awaits_start() if ring.length else ~continuing
    saved: State = {  # These names are part of the format, and so stay as they were first saved.
        "written": counters.next_row,
        "first": counters.oldest_row,
        "total": counters.rows_written,
        "writes": counters.write_calls,
        "refreshed": counters.rows_written_at_refresh,
        "refreshes": counters.refresh_count,
        "has_episodes": int(counters.has_episodes),
        "is_dataset": int(counters.is_dataset),
        "has_cuts": 1,
        "tally": columns.seams.tally,
    }
    if table.texts:
        saved["text"] = {
            "keys": [list(path) for path in table.texts],
            **saved_strings(store.arrays.strings.entries()),
        }
    groups = {path: extra for path, extra in columns.layout.groups.items() if extra != TEXT}
    return saved | {
        "rows": store.capacity // table.lanes,
        "lanes": table.lanes,
        "rollouts": _saved_rollouts(columns, counters),
        "columns": [
            {
                "key": list(path),
                "data": leaf[:filled],
                "stale": columns.stale[path][:filled] if path in columns.stale else None,
                "note": path in columns.optional_columns,
            }
            for path, leaf in table.leaves.items()
        ],
        "groups": [[list(path), list(extra)] for path, extra in groups.items()],
        "marks": _saved_marks(ring, filled),
        "continuing": continuing,
        "priorities": columns.priorities.saved(ring),
        "once": [
            {
                "key": list(path),
                "slots": once.saved_entry_ids(ring, filled),
                "pool": once.pool.entries,
            }
            for path, once in columns.pools.items()
        ],
    }


def _saved_rollouts(columns: Columns, counters: Counters) -> Derived:
    """Returns, for each held rollout, the number of its first row that is still held."""
    begins, held = columns.begins, range(0)
    if counters.rows_held:
        known = range(max(counters.rollout_count - columns.layout.rows, 0), counters.rollout_count)
        begun = bisect_right(
            known, counters.oldest_row, key=lambda rollout: begins[rollout % len(begins)]
        )
        held = known[max(begun - 1, 0) :]

    def first_rows(start: int, stop: int) -> Tensor:
        rollouts = np.arange(start, stop) + held.start
        return torch.from_numpy(begins[rollouts % len(begins)].clip(min=counters.oldest_row))

    return Derived((len(held),), torch.int64, first_rows)


def _saved_marks(ring: Ring, filled: int) -> dict[str, Derived]:
    """Returns flags by physical row and lane for the links and starts that the columns do not show.

    "cut" is True where the link to the next step is cut. "start" is True where an episode starts,
    and is saved only by a buffer that needs it.
    """
    table, newest = ring.table, ring.row(ring.length - 1)
    marks = ring.ages().marks.view(table.rows, table.lanes)

    def cut(start: int, stop: int) -> Tensor:
        rows = torch.arange(start, stop, device=ring.device)
        before_next = marks[(rows + 1) % table.rows] & CUT_BEFORE
        before_next = before_next * (rows != newest).unsqueeze(1)
        return (marks[start:stop] & CUT_AFTER | before_next).bool()

    def starts(start: int, stop: int) -> Tensor:
        return (marks[start:stop] & START).bool()

    kinds = {"cut": cut, "start": starts} if table.streams or table.keeps_starts else {"cut": cut}
    return {name: Derived((filled, table.lanes), torch.bool, rows) for name, rows in kinds.items()}


def check_settings(store: OwnStore, settings: State) -> None:
    """Raises if the saved settings differ from the store's."""
    for name, live in saved_settings(store.settings).items():
        saved = settings[name]
        if name == "keys":  # The error lists only the keys that differ.
            fields = [field for field in saved if saved[field] != live.get(field)]
            # The observation keys may differ, since they only decide links, and those are saved.
            fields = [field for field in fields if field != "observation"]
            saved, live = [{field: side.get(field) for field in fields} for side in (saved, live)]
        if saved != live:
            raise mismatch(name, saved, live)


def check_consistent(ring: State) -> None:
    """Raises if the saved ring's counters and shapes contradict each other.

    Afterwards, whatever a load copies fits, and every index that a kernel takes is in range.
    """
    rows, lanes, written, first = (ring[name] for name in ("rows", "lanes", "written", "first"))
    filled = min(written, rows)
    if min(first, lanes - 1) < 0 or not 0 <= written - first <= min(rows, ring["total"]):
        raise TypeError("its counters contradict each other")
    # Each is a found and an expected shape.
    shapes: list[tuple[Sequence[int], tuple[int, ...]]] = []
    shapes += [(column["data"].shape[:2], (filled, lanes)) for column in ring["columns"]]
    shapes += [(c["stale"].shape, (filled,)) for c in ring["columns"] if c["stale"] is not None]
    shapes += [(marks.shape, (filled, lanes)) for marks in ring["marks"].values()]
    shapes += [(once["slots"].shape, (filled * lanes,)) for once in ring["once"]]
    shapes += [(ring["continuing"].shape, (lanes,))]
    shapes += [(ring["rollouts"].shape, (min(len(ring["rollouts"]), rows),))]
    if ring.get("tally") is not None:
        shapes += [(ring["tally"].shape, (2,))]
    for found, expected in shapes:
        if tuple(found) != expected:
            raise TypeError(f"a tensor has shape {list(found)}, not {list(expected)}")
    if any(begins.max() > written for _, begins in pieces(ring["rollouts"])):
        raise TypeError("a rollout begins after the newest step")
    if priorities := ring.get("priorities"):
        check_priorities(priorities, written - first, lanes)


def check_priorities(priorities: State, length: int, lanes: int) -> None:
    shapes = [list(priorities[name].shape) for name in ("values", "greatest")]
    if shapes != [[length, lanes], []]:
        raise TypeError(f"its priorities have shape {shapes[0]}, not {[length, lanes]}")
    if not all((x >= 0).all() for _, x in pieces(priorities["values"])):
        raise TypeError("a priority is negative or NaN")


def _check_fits(store: OwnStore, ring: State) -> None:
    """Raises if the saved ring differs from the store in its lanes, capacity or columns."""
    columns, rows, lanes = store.catch_up(), ring["rows"], ring["lanes"]
    known = columns.layout.lanes if columns else store.settings.num_envs or lanes
    if known != lanes:
        raise mismatch("number of lanes", lanes, known)
    if -(-store.storage.max_size // lanes) != rows:
        raise mismatch("capacity", rows * lanes, store.storage.max_size)
    if columns is None or store.columns_may_change:
        return
    saved = {tuple(c["key"]): c["data"] for c in ring["columns"]}
    required = [tuple(c["key"]) for c in ring["columns"] if c["stale"] is None]
    live = columns.table.leaves
    try:
        check_keys([p for p in saved if p in required or p in live], live, columns.stale)
    except ValueError as error:
        raise ValueError(f"The checkpoint does not match this buffer. {error}") from None
    for path in saved.keys() & live.keys():
        found, own = [(x.dtype, list(x.shape[2:])) for x in (saved[path], live[path])]
        # A refresh widens columns of half precision, so one side may be from before that.
        dtypes = saved[path].dtype, live[path].dtype
        is_widened = outgrows(*dtypes) or outgrows(*reversed(dtypes))
        if saved[path].shape[2:] != live[path].shape[2:] or (found != own and not is_widened):
            raise mismatch(show(path), found, own)
    if set(_texts(ring)) != set(columns.table.texts):
        raise mismatch("text", _texts(ring), columns.table.texts)


def _texts(ring: State) -> list[Path]:
    return list(map(tuple, ring["text"]["keys"])) if "text" in ring else []


def groups_of(ring: State) -> Groups:
    """Returns the ``Groups`` of a saved ring, in which its text columns are marked."""
    groups = {tuple(path): tuple(extra) for path, extra in ring["groups"]}
    return groups | dict.fromkeys(_texts(ring), TEXT)


def prepare_ring(store: OwnStore, ring: State | None, writer: State) -> Change:
    """Checks a saved ring, allocates what it needs, and returns the change that loads it.

    Call it inside ``store.preparing()``. No step changes until the result runs, and that only
    copies into arrays that exist.
    """
    if ring is None:
        return store.clearing()
    check_consistent(ring)
    _check_fits(store, ring)
    counters = Counters(
        oldest_row=int(ring["first"]),
        next_row=int(ring["written"]),
        rows_written=int(ring["total"]),
        torchrl_write_count=int(writer["_write_count"] if writer else ring["total"]),
        rollout_count=len(ring["rollouts"]),
        refresh_count=int(ring.get("refreshes", 0)),
        rows_written_at_refresh=int(ring["refreshed"]),
        has_episodes=bool(ring.get("has_episodes")),
        is_dataset=bool(ring.get("is_dataset")),
    )
    columns = store.prepare_columns(_layout_for(store, ring, counters))
    if ring.get("priorities"):
        columns.priorities.allocate()
    if columns.table.texts:
        store.arrays.strings.add(loaded_strings(ring["text"]))
    generations = None
    if store.tracks_generations:
        once_written = (torch.arange(ring["rows"], device="cpu") < ring["written"]).long() - 1
        generations = once_written.copy_(writer.get("_generation", once_written))
    awaiting = _awaiting_start(store, ring)
    fill = partial(_fill, store, ring, columns, counters, generations, awaiting)
    return store.replacing(columns, counters, fill)


def _layout_for(store: OwnStore, ring: State, counters: Counters) -> Layout:
    """Returns the store's layout, with the columns that only the checkpoint has, and its pools."""
    saved = {tuple(column["key"]): column for column in ring["columns"]}
    columns = store.catch_up()
    if columns is None or store.columns_may_change:
        templates = {path: c["data"] for path, c in saved.items() if c["stale"] is None}
        columns = store.prepare_columns(store.first_layout(templates, groups_of(ring), scores={}))
    layout, table, kinds = columns.layout, columns.table, {}
    for path, column in saved.items():
        x, kind = column["data"], layout.columns.get(path)
        kind = kind or score_column(store.arrays, layout, x.shape[2:], x.dtype, table.device)
        kind = widened_column(kind) if outgrows(x.dtype, kind.dtype) else kind
        kinds[path] = kind._replace(
            score=kind.score or column["stale"] is not None, optional=column.get("note", False)
        )
    once, head = {tuple(entry["key"]): entry for entry in ring["once"]}, head_of(counters, table)
    pools = {
        path: loaded_pool(
            store.arrays, table.template(path), head, once[path]["slots"], once[path]["pool"]
        )
        for path in layout.pools
    }
    return layout.successor(columns=kinds, pools=pools)


def _awaiting_start(store: OwnStore, ring: State) -> Tensor | None:
    """Returns for each lane whether its newest step is padding after which an episode will start.

    It returns None if the checkpoint has no steps, no mask, or no record of episode starts.
    """
    if "start" in ring["marks"] and ring["written"]:
        for column in ring["columns"]:
            if tuple(column["key"]) == path_of(store.settings.keys, "mask"):
                mask = column["data"][(ring["written"] - 1) % ring["rows"]]
                real = mask.cpu().bool().reshape(ring["lanes"], -1).any(1)
                return ~real & ~ring["continuing"].cpu().bool()
    return None


def _fill(
    store: OwnStore,
    saved: State,
    columns: Columns,
    counters: Counters,
    generations: Tensor | None,
    awaiting_start: Tensor | None,
) -> None:
    """Copies a saved ring into the prepared ``columns``, and recomputes its episode boundaries."""
    table = columns.table
    ring = Ring(table, head_of(counters, table))
    for column in saved["columns"]:
        path = tuple(column["key"])
        # For ``open``, the source and the target are one tensor, so PyTorch skips the copy.
        table.leaves[path][: len(column["data"])].copy_(column["data"])
        if path in columns.stale and column["stale"] is None:
            columns.stale[path].zero_()
        elif path in columns.stale:
            columns.stale[path][: len(column["stale"])].copy_(column["stale"])
    for rollouts, begins in pieces(saved["rollouts"]):
        torch.from_numpy(columns.begins)[rollouts].copy_(begins)
    if generations is not None:
        store.generations(columns.layout).copy_(generations)

    marks = table.age_source.ages.marks.view(table.rows, table.lanes)
    # Checkpoints of the first release lack ``has_cuts``. Their cut marks may be left over from
    # overwritten steps, so they are ignored.
    for rows, cut in pieces(saved["marks"]["cut"]):
        marks[rows].copy_(cut).clamp_(max=1).mul_(CUT_AFTER if saved.get("has_cuts") else 0)
    has_starts = "start" in saved["marks"]  # The first release saved them only for history windows.
    if has_starts:
        for rows, start in pieces(saved["marks"]["start"]):
            marks[rows].bitwise_or_(start.bool().to(marks) * START)
    if awaiting_start is not None:
        newest = marks[(counters.next_row - 1) % table.rows]
        newest |= awaiting_start.to(newest) * START
    make_ages(table, ring.head, has_starts)

    columns.seams.restart(saved.get("tally"), counters.next_row * table.lanes, ring.size)
    columns.priorities.load(ring, saved.get("priorities"))
    if table.texts:
        store.arrays.strings.keep_only(loaded_strings(saved["text"]))
