"""Saves and loads all members of a ``MixedBuffer`` together, as one checkpoint."""

from __future__ import annotations

import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.checkpoint import buffer as own
from torchrl_traj.checkpoint import read_only
from torchrl_traj.saving import files
from torchrl_traj.saving.files import MANIFEST, Checkpoint
from torchrl_traj.saving.state import State, well_formed
from torchrl_traj.store.own import OwnStore, lock_together
from torchrl_traj.store.priorities import Change
from torchrl_traj.store.view import call_with_buffer, owner_of


class Saved(NamedTuple):
    """What saving and loading need to know of one member of the mix."""

    name: str
    position: int
    buffer: ReplayBuffer
    store: OwnStore | None  # It is None for one of TorchRL's buffers, and for one in a Ray actor.
    loads_itself: bool  # It has to be loaded through its own methods.
    # For a subset, this selects its episodes again from its parent's present steps.
    take_from_parent: Callable[[], OwnStore] | None

    @property
    def has_read_only_state(self) -> bool:
        """Whether this is a read-only member that has a sampling state to save.

        A subset whose parent has changed can give no batch, and so has none.
        """
        return self.store is not None and self.store.is_read_only and not self.store.is_outdated

    @property
    def is_read_only(self) -> bool:
        return self.store is not None and self.store.is_read_only

    @property
    def folder(self) -> str:
        return f"{self.position}-read-only" if self.is_read_only else str(self.position)


def members_state(members: Sequence[Saved]) -> State:
    """Returns the members' part of a mix's ``state_dict``."""
    return {
        "members": [None if x.is_read_only else x.buffer.state_dict() for x in members],
        "read_only": [
            read_only.state_dict(x.buffer) if x.has_read_only_state else None for x in members
        ],
    }


def save_members(members: Sequence[Saved], path: str | pathlib.Path, state: State) -> None:
    """Saves the mix's own ``state``, with a folder for each member."""
    # TorchRL cannot save a buffer that has had no write. All that it has is its generator.
    unwritten = [call_with_buffer(member.buffer, _if_unwritten) for member in members]

    def save_each(folder: pathlib.Path) -> None:
        for member in members:
            if member.has_read_only_state:
                read_only.dumps(member.buffer, folder / member.folder)
            elif not member.is_read_only and unwritten[member.position] is None:
                member.buffer.dumps(folder / member.folder)

    files.save(path, state | {"unwritten": unwritten}, save_each)


def _if_unwritten(buffer: ReplayBuffer) -> State | None:
    """Returns the state to save for an empty TorchRL buffer, and None for any other buffer."""
    if owner_of(buffer.storage) is not None or len(buffer):
        return None
    return {"generator": own.saved_generator(compat.generator_of(buffer))}


def _load_unwritten(buffer: ReplayBuffer, state: State) -> None:
    restore_generator = own.prepare_generator(buffer, state["generator"])
    buffer.empty()
    restore_generator()


def load_members(members: Sequence[Saved], source: State | Checkpoint, also: Change) -> None:
    """Loads every member from ``source`` and runs ``also``, or changes nothing if a load fails.

    Our members are prepared first and changed last. The others can only load in one go, so they
    load in between, and are rolled back if one of them fails.
    """
    with ExitStack() as stack:
        lock_together([member.store for member in members if member.store is not None], stack)
        changes, outright, subsets_of_members = [], [], []
        loaded_locks = {x.store.lock_rank for x in members if x.store and not x.is_read_only}
        for member in members:
            if member.store is not None and member.is_read_only:
                if (part := _read_only_part(source, member)) is None:
                    continue
                if member.take_from_parent is not None and member.store.lock_rank in loaded_locks:
                    subsets_of_members.append((member.buffer, member.take_from_parent, part))
                else:
                    changes.append((member.store, read_only.prepare(member.buffer, part)))
            elif (empty := _unwritten_part(source, member)) is not None:
                load = partial(call_with_buffer, member.buffer, _load_unwritten, empty)
                outright.append((member.buffer, load))
            elif (part := _own_part(source, member)) is None or member.loads_itself:
                load = _loader(source, member.position, member.buffer, stack)
                outright.append((member.buffer, load))
            else:
                assert member.store is not None
                change = stack.enter_context(own.preparing(member.buffer, member.store, part))
                changes.append((member.store, change))
        with ExitStack() as undoing:
            for buffer, load in outright:
                undoing.enter_context(_keeping_its_generator(buffer))
                undoing.enter_context(_taken_back_on_error(buffer))
                load()
        try:
            _commit(changes, also)
        except BaseException:  # Finish even after Ctrl-C, so that no member keeps its old state.
            _commit(changes, also)
            raise
        # These subsets come last, because they need their parents' loaded steps.
        for subset, take_from_parent, part in subsets_of_members:
            take_from_parent().run(read_only.prepare(subset, part))


def _commit(changes: list[tuple[OwnStore, Change]], also: Change) -> None:
    for store, change in changes:
        store.begin(change)  # From here on, each store finishes it before it is next read.
    also()
    for store, _ in changes:
        store.finish()


def _read_only_part(source: State | Checkpoint, member: Saved) -> State | Checkpoint | None:
    """Returns the saved state of a read-only member, or None if the checkpoint has none.

    It has none if the member was not read-only then, or was saved by a release that left it out.
    """
    with well_formed():
        if isinstance(source, Checkpoint):
            is_saved = source.has(member.folder)
            return source.part(member.folder, read_only.FORMAT) if is_saved else None
        return source["read_only"][member.position] if "read_only" in source else None


def _unwritten_part(source: State | Checkpoint, member: Saved) -> State | None:
    """Returns what ``_if_unwritten`` saved for this member."""
    state = source.state if isinstance(source, Checkpoint) else source
    with well_formed():
        return state["unwritten"][member.position] if "unwritten" in state else None


def _own_part(source: State | Checkpoint, member: Saved) -> State | Checkpoint | None:
    """Returns the member's saved state, or None if it lies in files that only TorchRL reads."""
    position = member.position
    with well_formed():
        if not isinstance(source, Checkpoint):
            if position < len(source["members"]) and source["members"][position]:
                return source["members"][position]
        elif f"{position}/{MANIFEST}" in source.extra:
            return source.part(str(position), own.FORMAT)
        elif source.has(str(position)):
            return None
    raise ValueError(f"The checkpoint lacks the member {member.name!r}. Load another one.")


def _loader(
    source: State | Checkpoint, position: int, buffer: ReplayBuffer, stack: ExitStack
) -> partial[None]:
    """Returns a call that loads a member through its own ``load_state_dict`` or ``loads``."""
    if not isinstance(source, Checkpoint):
        return partial(buffer.load_state_dict, source["members"][position])
    # Pass the original folder, since a Ray actor may be unable to reach a temporary copy.
    if f"{position}/{MANIFEST}" in source.extra:
        return partial(buffer.loads, source.data_folder / str(position))
    return partial(buffer.loads, stack.enter_context(source.unpacked(str(position))))


@contextmanager
def _keeping_its_generator(buffer: ReplayBuffer) -> Iterator[None]:
    """Surrounds a load, and then moves the loaded random state into the buffer's old generator.

    TorchRL's load makes a new generator, but other members may share the old one.
    """
    own_generator = None if compat.ray_actor(buffer) is not None else compat.generator_of(buffer)
    try:
        yield
    finally:
        if own_generator is not None:
            loaded = compat.generator_of(buffer)
            if loaded is not None and loaded.device == own_generator.device:
                buffer.set_rng(own_generator.set_state(loaded.get_state()))


@contextmanager
def _taken_back_on_error(buffer: ReplayBuffer) -> Iterator[None]:
    """Saves a buffer into a temporary folder, and restores it from there if the block raises."""
    folder = call_with_buffer(buffer, _set_aside)
    try:
        yield
    except BaseException:
        if folder is None:
            buffer.empty()
        else:
            buffer.loads(folder)
        raise
    finally:
        call_with_buffer(buffer, _discard, folder)


def _set_aside(buffer: ReplayBuffer) -> str | None:
    """Saves a buffer into a temporary folder, and returns that. An empty buffer gives None."""
    if not len(buffer):
        return None
    folder = tempfile.mkdtemp()
    try:
        buffer.dumps(folder)
    except BaseException:
        _discard(buffer, folder)
        raise
    return folder


def _discard(buffer: ReplayBuffer, folder: str | None) -> None:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)
