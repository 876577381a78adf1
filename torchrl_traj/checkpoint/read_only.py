"""Saves and loads a buffer whose steps cannot change: a subset, or an opened checkpoint.

Its steps are stored elsewhere, so they are not saved. Everything else that decides its later
batches is, such as its priorities, its sampler's progress and its generator.
"""

from __future__ import annotations

import pathlib
import pickle

from torchrl.data import ReplayBuffer

from torchrl_traj.checkpoint.buffer import capture_draws, prepare_draws, save_with_sampler
from torchrl_traj.checkpoint.ring import check_priorities
from torchrl_traj.saving.files import Checkpoint
from torchrl_traj.saving.state import Format, State, cloned, mismatch, well_formed
from torchrl_traj.store.priorities import Change
from torchrl_traj.store.view import own_store

FORMAT = Format("torchrl_traj.ReadOnlyBuffer", version=1)


def state_dict(buffer: ReplayBuffer, stock_sampler: bool = True) -> State:
    store = own_store(buffer)
    with store.locked():
        ring = store.ring()
        steps = {"steps": store.size, "priorities": store.priorities(ring).saved(ring)}
        return cloned(FORMAT.header() | steps | capture_draws(buffer, stock_sampler))


def dumps(buffer: ReplayBuffer, path: pathlib.Path) -> None:
    with own_store(buffer).locked():
        save_with_sampler(buffer, path, state_dict(buffer, stock_sampler=False))


def prepare(buffer: ReplayBuffer, source: State | Checkpoint) -> Change:
    """Checks ``source`` against a locked buffer, and returns the change that loads it.

    This function does all that can fail. The change only assigns.
    """
    state, store = source.state if isinstance(source, Checkpoint) else source, own_store(buffer)
    FORMAT.check(state)
    ring = store.ring()
    priorities = store.priorities(ring)
    with well_formed():
        if state["steps"] != store.size:
            raise mismatch("number of steps", state["steps"], store.size)
        if saved := state["priorities"]:
            check_priorities(saved, ring.length, ring.lanes)
            priorities.allocate()
        draws = prepare_draws(buffer, store, state, source)

    def change() -> None:
        draws()
        priorities.load(ring, saved)

    return change


def as_bytes(buffer: ReplayBuffer) -> bytes:
    """Returns the pickled state, for a child process.

    Tensors are sent as bytes, since their shared memory would be freed before the child maps it.
    """
    return pickle.dumps(state_dict(buffer))


def restore(buffer: ReplayBuffer, state: bytes) -> None:
    """Loads the state that ``as_bytes`` returned."""
    store = own_store(buffer)
    with store.locked():
        store.run(prepare(buffer, pickle.loads(state)))
