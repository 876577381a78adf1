"""A store as the ``settings`` and ``ring`` of a checkpoint. docs/checkpoints.md has the format."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchrl_traj.kernels import CUT_AFTER, START, plain
from torchrl_traj.schema import TEXT, Keys, Path, check_keys, path_of, paths_of, show
from torchrl_traj.store._columns import Columns, score_column
from torchrl_traj.store._head import head_of
from torchrl_traj.store._own import OwnStore, Restored
from torchrl_traj.store._pool import loaded_pool
from torchrl_traj.store._strings import loaded_strings, saved_strings
from torchrl_traj.store._values import Counters, Settings


def saved_settings(settings: Settings) -> dict[str, Any]:
    """What must agree for stored steps to mean the same."""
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
        },
    }


def saved_ring(store: OwnStore) -> dict[str, Any] | None:
    """Its columns are views of the live ones."""
    ring, columns, now = store.ring(), store.current(), store.now
    if columns is None:
        return None
    table, filled = ring.table, min(now.written, ring.table.rows)
    marks = ring.ages().marks.view(table.rows, table.lanes)
    cut = (marks & CUT_AFTER).bool()
    plain.fill_rows(cut, ring.head.oldest, ring.links().cut)
    keeps_starts = table.streams or table.keeps_starts
    starts = {"start": (marks[:filled] & START).bool()} if keeps_starts else {}
    continuing = torch.zeros(ring.lanes, dtype=torch.bool, device=ring.device)
    if table.keeps_starts and now.written:
        continuing = ~ring.awaits_start() if ring.length else ~continuing
    counters = ("written", "first", "total", "writes", "refreshed", "refreshes")
    saved = {name: getattr(now, name) for name in (*counters, "has_episodes", "is_dataset")}
    saved |= {"has_cuts": 1, "tally": columns.seams.tally}
    if table.texts:
        saved["text"] = {
            "keys": [list(path) for path in table.texts],
            **saved_strings(store.arrays.strings.entries()),
        }
    groups = {path: extra for path, extra in columns.layout.groups.items() if extra != TEXT}
    return saved | {
        "rows": table.rows,
        "lanes": table.lanes,
        "rollouts": torch.tensor(store.bounds()[:-1], dtype=torch.int64) + now.first,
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
        "marks": {"cut": cut[:filled], **starts},
        "continuing": continuing,
        "priorities": columns.priorities.saved(ring),
        "once": [
            {"key": list(path), **dict(zip(("slots", "pool"), keeper.saved(ring, filled)))}
            for path, keeper in columns.pools.items()
        ],
    }


def mismatch(what: str, saved: object, live: object) -> ValueError:
    return ValueError(
        f"The checkpoint does not match this buffer: its {what} is {saved}, but the buffer's is "
        f"{live}. Build the buffer as the saved one was built."
    )


def check_settings(store: OwnStore, settings: dict[str, Any]) -> None:
    for name, live in saved_settings(store.settings).items():
        saved = settings[name]
        if name == "keys":  # Only the names that differ are worth reading.
            fields = [field for field in saved if saved[field] != live.get(field)]
            saved, live = [{field: side.get(field) for field in fields} for side in (saved, live)]
        if saved != live:
            raise mismatch(name, saved, live)


def _check_ring(store: OwnStore, ring: dict[str, Any]) -> None:
    columns, rows, lanes = store.current(), ring["rows"], ring["lanes"]
    known = columns.layout.lanes if columns else store.settings.num_envs or lanes
    if known != lanes:
        raise mismatch("number of lanes", lanes, known)
    if -(-store.storage.max_size // lanes) != rows:
        raise mismatch("capacity", rows * lanes, store.storage.max_size)
    shape = (min(ring["written"], rows), lanes)
    for tensor in [column["data"] for column in ring["columns"]] + list(ring["marks"].values()):
        if tensor.shape[:2] != shape:
            raise TypeError(f"a column has shape {list(tensor.shape)}, not {list(shape)}")
    if not 0 <= ring["written"] - ring["first"] <= rows or len(ring["rollouts"]) > rows:
        raise TypeError("its counters contradict each other")
    priorities = ring.get("priorities")
    if priorities and priorities["values"].shape != (ring["written"] - ring["first"], lanes):
        raise TypeError("its priorities are not those of its steps")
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
        if found != own:
            raise mismatch(show(path), found, own)
    if set(_texts(ring)) != set(columns.table.texts):
        raise mismatch("text", _texts(ring), columns.table.texts)


def _texts(ring: dict[str, Any]) -> list[Path]:
    return list(map(tuple, ring["text"]["keys"])) if "text" in ring else []


def restorable(store: OwnStore, ring: dict[str, Any], writer: dict[str, Any]) -> Restored:
    """Checks a saved ring, and makes all that ``restore`` needs. It changes no step."""
    _check_ring(store, ring)
    saved = {tuple(column["key"]): column for column in ring["columns"]}
    names = ("written", "first", "total", "refreshed")
    counters = Counters(
        rollouts=len(ring["rollouts"]),
        write_count=int(writer.get("_write_count", ring["total"])),
        refreshes=int(ring.get("refreshes", 0)),
        is_dataset=int(ring.get("is_dataset", 0)),
        has_episodes=int(ring.get("has_episodes", 0)),
        **{name: int(ring[name]) for name in names},
    )
    marks = _marks(ring, store.settings.keys)
    strings = loaded_strings(ring["text"]) if "text" in ring else []
    once = {tuple(entry["key"]): entry for entry in ring["once"]}
    columns = store.current()
    if columns is None or store.columns_may_change:
        likes = {path: c["data"] for path, c in saved.items() if c["stale"] is None}
        groups = {tuple(path): tuple(extra) for path, extra in ring["groups"]}
        columns = store.allocate(likes, groups | dict.fromkeys(_texts(ring), TEXT), {})
    layout, table, kinds = columns.layout, columns.table, {}
    for path, column in saved.items():
        x, kind = column["data"], layout.columns.get(path)
        kind = kind or score_column(store.arrays, layout, x.shape[2:], x.dtype, table.device)
        kinds[path] = kind._replace(
            score=kind.score or column["stale"] is not None, optional=column.get("note", False)
        )
    head = head_of(counters, table)
    pools = {
        path: loaded_pool(
            store.arrays, table.like(path), head, once[path]["slots"], once[path]["pool"]
        )
        for path in layout.pools
    }
    generations = writer.get("_generation")
    if generations is None:
        generations = (torch.arange(layout.rows) < ring["written"]).long() - 1
    begins, fresh = ring["rollouts"], torch.zeros(layout.rows, dtype=torch.bool)

    def contents(columns: Columns) -> list[tuple[Tensor, Tensor]]:
        live_marks = columns.table.age_keeper.ages.marks
        pairs = [(live_marks, marks.view(-1)), (torch.from_numpy(columns.begins), begins)]
        pairs += [(columns.table.leaves[path], column["data"]) for path, column in saved.items()]
        stale = {path: saved[path]["stale"] for path in columns.stale}
        return pairs + [(columns.stale[p], fresh if x is None else x) for p, x in stale.items()]

    return Restored(
        layout.successor(columns=kinds, pools=pools),
        counters,
        generations,
        ring.get("priorities"),
        ring.get("tally"),
        strings,
        "start" in ring["marks"],
        contents,
    )


def _marks(ring: dict[str, Any], keys: Keys) -> Tensor:
    saved = {name: x.cpu().to(torch.uint8) for name, x in ring["marks"].items()}
    # Without ``has_cuts``, the first release left old marks in place.
    marks = saved["cut"] * CUT_AFTER * bool(ring["has_cuts"])
    if "start" in saved and ring["written"]:
        marks |= saved["start"] * START
        # On a masked step, START says that the next unmasked one starts an episode.
        newest = (ring["written"] - 1) % ring["rows"]
        for column in ring["columns"]:
            if tuple(column["key"]) == path_of(keys, "mask"):
                real = column["data"][newest].cpu().bool().reshape(ring["lanes"], -1).any(1)
                marks[newest] |= (~real & ~ring["continuing"].cpu()).to(torch.uint8) * START
    return marks


def saved_writer(store: OwnStore) -> dict[str, Any]:
    """In the form of TorchRL's writer."""
    store.current()
    store.move_cursors(changed=False)
    return store.writer.state_dict()
