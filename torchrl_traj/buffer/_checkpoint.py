"""The saved form of a ``TrajectoryBuffer``. docs/checkpoints.md describes the format.

Loading checks everything first, so that a refused checkpoint leaves the buffer as it was.
"""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrl_traj import _state
from torchrl_traj.buffer import _stock_checkpoint
from torchrl_traj.buffer._stock_checkpoint import restart_sampler
from torchrl_traj.buffer._tape import Tape
from torchrl_traj.ring import _torchrl
from torchrl_traj.ring._intake import check_keys
from torchrl_traj.ring._keys import paths_of, show
from torchrl_traj.samplers._base import RingSampler

FORMAT, VERSION = "torchrl_traj.TrajectoryBuffer", 1


def _settings(tape: Tape) -> dict[str, Any]:
    """What must agree for stored steps to mean the same."""
    return {
        "history": sorted(
            [list(s.source), list(s.out), s.length, s.offset, s.squeeze, s.repeat]
            for s in tape.streams
        ),
        "store_once": sorted(map(list, tape.store_once)),
        "keys": {
            field.name: [list(path) for path in paths_of(tape.keys, field.name)]
            for field in dataclasses.fields(tape.keys)
        },
    }


def _ring_state(tape: Tape) -> dict[str, Any] | None:
    tape.sync()
    if tape.columns is None:
        return None
    filled = min(tape.written, tape.rows)
    counters = ("rows", "lanes", "written", "first", "total", "writes", "has_cuts")
    stale = tape.ledger.stale
    return {name: getattr(tape, name) for name in counters} | {
        "refreshed": tape.ledger.refreshed,
        "rollouts": torch.tensor(tape.bounds()[:-1], dtype=torch.int64) + tape.first,
        "columns": [
            {
                "key": list(path),
                "data": leaf[:filled],
                "stale": stale[path][:filled] if path in stale else None,
            }
            for path, leaf in tape.columns.leaves.items()
            if path in stale or path not in tape.optional
        ],
        "groups": [[list(path), list(extra)] for path, extra in tape.columns.groups.items()],
        "marks": {name: mark[:filled] for name, mark in tape.marks.items()},
        "continuing": tape.continuing,
        "once": [
            {
                "key": list(path),
                "slots": store.slots[: filled * tape.lanes],
                "pool": store.pool[: store.size],
            }
            for path, store in tape.stores.items()
        ],
    }


def capture(buffer: Any, stock_sampler: bool = True) -> dict[str, Any]:
    """The state of a locked buffer; its tensors are views of the live ones."""
    generator, sampler, n_step = (
        _torchrl.options(buffer)["generator"],
        buffer.sampler,
        buffer.n_step,
    )
    included = stock_sampler or isinstance(sampler, RingSampler)
    return {
        "format": FORMAT,
        "version": VERSION,
        "settings": _settings(buffer._tape),
        "ring": _ring_state(buffer._tape),
        "batch_size": buffer.batch_size,
        "n_step": n_step and {name: getattr(n_step, name) for name in ("n", "gamma", "incomplete")},
        "generator": generator
        and {"state": generator.get_state(), "device": str(generator.device)},
        "sampler": {
            "class": type(sampler).__name__,
            "state": sampler.state_dict() if included else None,
        },
        "writer": buffer.writer.state_dict(),
        "transform": dict(buffer.transform.state_dict()),
    }


def save(buffer: Any, path: str | Path) -> None:
    def stock_sampler(folder: Path) -> None:  # Its state may be more than tensors.
        if not isinstance(buffer.sampler, RingSampler):
            buffer.sampler.dumps(folder / "sampler")

    _state.save(path, capture(buffer, stock_sampler=False), stock_sampler)


def load(buffer: Any, path: str | Path) -> None:
    if not (Path(path) / _state.MANIFEST).exists() and _stock_checkpoint.is_at(Path(path)):
        _stock_checkpoint.restore(buffer, _stock_checkpoint.read_folder(Path(path)))
    else:
        restore(buffer, *_state.load(path, FORMAT, VERSION))


def restore(buffer: Any, state: Any, folder: Path | None = None) -> None:
    """Puts ``state`` into a locked buffer."""
    if isinstance(state, dict) and "_storage" in state and "_writer" in state:
        _stock_checkpoint.restore(buffer, _stock_checkpoint.read_state(state))
        return
    _state.check_header(state, FORMAT, VERSION)
    tape = buffer._tape
    tape.sync()
    try:
        _check(buffer, state)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The checkpoint is incomplete ({error!r}). Load another one.") from error

    _restore_ring(tape, state["ring"])
    buffer.writer.load_state_dict(state["writer"])
    buffer.transform.load_state_dict(state["transform"])
    if state["batch_size"] is not None:
        _torchrl.set_batch_size(buffer, state["batch_size"])
    if buffer.n_step is not None:
        for name, value in (state["n_step"] or {}).items():
            setattr(buffer.n_step, name, value)
    if state["generator"] is not None:
        _restore_generator(buffer, state["generator"])
    sampler, saved = buffer.sampler, state["sampler"]
    if saved["class"] != type(sampler).__name__:
        restart_sampler(buffer)
    elif saved["state"] is not None:
        sampler.load_state_dict(saved["state"])
        if isinstance(sampler, RingSampler):
            sampler._loaded_ledger = None  # The tape keeps its own.
    elif folder is not None:
        sampler.loads(folder / "sampler")


def _mismatch(what: str, saved: Any, live: Any) -> ValueError:
    return ValueError(
        f"The checkpoint does not match this buffer: its {what} is {saved}, but the buffer's is "
        f"{live}. Build the buffer as the saved one was built."
    )


def _check(buffer: Any, state: dict[str, Any]) -> None:
    tape = buffer._tape
    missing = {"ring", "batch_size", "n_step", "generator", "sampler", "writer"} - state.keys()
    if missing:
        raise KeyError(*missing)
    for name, live in _settings(tape).items():
        saved = state["settings"][name]
        if name == "keys":  # Only the names that differ are worth reading.
            fields = [field for field in saved if saved[field] != live.get(field)]
            saved, live = [{field: side.get(field) for field in fields} for side in (saved, live)]
        if saved != live:
            raise _mismatch(name, saved, live)
    try:
        if state["transform"] or buffer.transform.state_dict():
            copy.deepcopy(buffer.transform).load_state_dict(state["transform"])
    except RuntimeError as error:
        raise _mismatch("transform", list(state["transform"]), buffer.transform) from error
    if state["generator"] is not None:
        _generator_for(state["generator"])
    if state["ring"] is not None:
        _check_ring(tape, state["ring"])


def _check_ring(tape: Tape, ring: dict[str, Any]) -> None:
    rows, lanes = ring["rows"], ring["lanes"]
    if (tape.lanes or tape.num_envs or lanes) != lanes:
        raise _mismatch("number of lanes", lanes, tape.lanes or tape.num_envs)
    if -(-tape.storage.max_size // lanes) != rows:
        raise _mismatch("capacity", rows * lanes, tape.storage.max_size)
    shape = (min(ring["written"], rows), lanes)
    for tensor in [column["data"] for column in ring["columns"]] + list(ring["marks"].values()):
        if tensor.shape[:2] != shape:
            raise TypeError(f"a column has shape {list(tensor.shape)}, not {list(shape)}")
    if tape.columns is None:
        return
    saved = {tuple(c["key"]): c["data"] for c in ring["columns"]}
    required = [tuple(c["key"]) for c in ring["columns"] if c["stale"] is None]
    live = tape.columns.leaves
    try:
        check_keys([p for p in saved if p in required or p in live], live, tape.optional)
    except ValueError as error:
        raise ValueError(f"The checkpoint does not match this buffer. {error}") from None
    for path in saved.keys() & live.keys():
        found, own = [(x.dtype, list(x.shape[2:])) for x in (saved[path], live[path])]
        if found != own:
            raise _mismatch(show(path), found, own)


def _restore_ring(tape: Tape, ring: dict[str, Any] | None) -> None:
    if ring is not None and tape.columns is None:
        required = {tuple(c["key"]): c["data"] for c in ring["columns"] if c["stale"] is None}
        tape.allocate(required, {tuple(path): tuple(extra) for path, extra in ring["groups"]})
    tape.clear()
    if ring is None:
        return
    saved: dict[Any, Any] = {tuple(column["key"]): column for column in ring["columns"]}
    for path in tape.optional - saved.keys():
        tape.drop_scores(path)
    for path, column in saved.items():
        if column["stale"] is not None and not tape.ring().columns.has(path):
            tape.add_scores(path, column["data"])
        _fill(tape.ring().columns.leaves[path], column["data"])
    for name, mark in ring["marks"].items():
        _fill(tape.marks[name], mark)
    tape.continuing.copy_(ring["continuing"])
    for store in ring["once"]:
        tape.stores[tuple(store["key"])].restore(store["slots"], store["pool"])
    for name in ("first", "total", "writes", "has_cuts"):
        setattr(tape, name, ring[name])
    tape.ledger.refreshed = ring["refreshed"]
    tape.set_bounds(ring["rollouts"].tolist())
    tape.move_head(ring["written"], 0)
    for path, column in saved.items():
        if column["stale"] is not None or path in tape.optional:
            tape.ledger.track(tape.ring(), path)
            stale = column["stale"]
            tape.ledger.stale[path][: len(column["data"])] = False if stale is None else stale


def _fill(column: Tensor, rows: Tensor) -> None:
    column[: len(rows)].copy_(rows)


def _generator_for(saved: dict[str, Any]) -> torch.Generator:
    return torch.Generator(saved["device"]).set_state(saved["state"].cpu().clone())


def _restore_generator(buffer: Any, saved: dict[str, Any]) -> None:
    restored, live = _generator_for(saved), _torchrl.options(buffer)["generator"]
    if live is not None and live.device == restored.device:
        live.set_state(restored.get_state())
    else:
        buffer.set_rng(restored)
