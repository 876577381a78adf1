"""Loading the members of a ``MixedBuffer`` as one."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from torchrl.data import ReplayBuffer

from torchrl_traj.checkpoint import buffer as own
from torchrl_traj.checkpoint.files import MANIFEST, Checkpoint
from torchrl_traj.checkpoint.state import State, well_formed
from torchrl_traj.disk import scratch_folder
from torchrl_traj.store.own import OwnStore
from torchrl_traj.store.priorities import Change
from torchrl_traj.store.view import call_with_buffer


class Loaded(NamedTuple):
    """A member, as a load sees it."""

    name: str
    position: int
    buffer: ReplayBuffer
    store: OwnStore | None  # None if it has to be loaded through its own methods


def load_members(members: Sequence[Loaded], source: State | Checkpoint, also: Change) -> None:
    """Every member gets its part of ``source``, and ``also`` runs; or nothing changes.

    Our members are prepared first and changed last. The others can only load outright, so they go
    in between, and are taken back if one of them fails.
    """
    with ExitStack() as stack:
        stores = [member.store for member in members if member.store is not None]
        for store in sorted(stores, key=lambda store: store.now.identity):  # as ``sample`` does
            stack.enter_context(store.locked())
        changes, outright = [], []
        for member in members:
            part = _own_part(source, member)
            if member.store is not None and part is not None:
                change = stack.enter_context(own.preparing(member.buffer, member.store, part))
                changes.append((member.store, change))
            else:
                outright.append(
                    (member.buffer, _loader(source, member.position, member.buffer, stack))
                )
        with ExitStack() as undoing:
            for buffer, load in outright:
                undoing.enter_context(_taken_back_on_error(buffer))
                load()
        try:
            _commit(changes, also)
        except BaseException:  # After Ctrl-C, the members must not differ.
            _commit(changes, also)
            raise


def _commit(changes: list[tuple[OwnStore, Change]], also: Change) -> None:
    for store, change in changes:
        store.begin(change)  # From here on, each store finishes it before it is next read.
    also()
    for store, _ in changes:
        store.finish()


def _own_part(source: State | Checkpoint, member: Loaded) -> own.Source | None:
    """The member's state, unless it lies in files that only TorchRL reads."""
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
) -> Callable[[], None]:
    if not isinstance(source, Checkpoint):
        return partial(buffer.load_state_dict, source["members"][position])
    if f"{position}/{MANIFEST}" in source.extra:  # A Ray actor may see only the original.
        return partial(buffer.loads, source.data_folder / str(position))
    return partial(buffer.loads, stack.enter_context(source.unpacked(str(position))))


@contextmanager
def _taken_back_on_error(buffer: ReplayBuffer) -> Iterator[None]:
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
    """Saves a buffer that holds anything into a temporary folder."""
    if not len(buffer):
        return None
    folder = tempfile.mkdtemp(dir=scratch_folder(tempfile.gettempdir()))
    try:
        buffer.dumps(folder)
    except BaseException:
        _discard(buffer, folder)
        raise
    return folder


def _discard(buffer: ReplayBuffer, folder: str | None) -> None:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)
