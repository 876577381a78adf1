"""``MixedBuffer``, which draws each batch from several buffers.

The buffers are called its *members*, and the ``MixedBuffer`` is called a *mix*. A *row* of a batch
is one step, or one slice if the members draw slices.
"""

from __future__ import annotations

import math
import pathlib
import pickle
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack
from types import MappingProxyType

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import ReplayBuffer

from torchrl_traj import compat
from torchrl_traj.buffer.out import Out, OutRules, batch_size_of
from torchrl_traj.buffer.out_memory import OutMismatch
from torchrl_traj.checkpoint.mix import Saved, load_members, members_state, save_members
from torchrl_traj.checks import MOST_BATCH, integer, optional, zero_to_one
from torchrl_traj.keys import Key, Path, as_path, path_of, show
from torchrl_traj.mixing.joining import MergePlan, Part
from torchrl_traj.mixing.member import Member
from torchrl_traj.samplers.base import reseed_in_worker
from torchrl_traj.saving import files
from torchrl_traj.saving.state import Format, State, well_formed
from torchrl_traj.store.base import NothingToDraw, Unscored
from torchrl_traj.store.own import lock_together
from torchrl_traj.store.view import is_buffer

_FORMAT = Format("torchrl_traj.MixedBuffer", version=1)
# The most ``MergePlan`` objects to cache. Each keeps the columns that it reads from being freed.
_MOST_JOINTS = 16


class MixedBuffer:
    """Draws batches that have an exact share from each of several buffers, in shuffled order.

    The buffers are called *members*. Each draws with its own sampler, windows, n-step returns and
    transforms. A batch has the entries that all members give. It also has ``source``, which says
    for each step which member it came from, as a position in ``buffers``.

    Args:
        buffers: a mapping from names to the members, each a ``TrajectoryBuffer`` or one of
            TorchRL's replay buffers.
        shares: a mapping from the same names to each member's fraction of a batch. The fractions
            must sum to 1. While a member is empty, the others divide its share.
        writes_to: the name of the member that ``extend`` and ``add`` write to. Without it, those
            methods raise, and you write to the members directly.
        batch_size: the number of steps that ``sample`` draws when it is given no size.
        generator: the random generator that shuffles a batch. The members choose their steps with
            their own generators.

    Example:
        >>> members = {"offline": TrajectoryBuffer(100), "online": TrajectoryBuffer(100)}
        >>> mix = MixedBuffer(members, shares={"offline": 0.75, "online": 0.25}, writes_to="online")
        >>> _ = members["offline"].extend(rollout(2, 5)), mix.extend(rollout(1, 5))
        >>> mix.sample(8)["source"].bincount()
        tensor([6, 2])
    """

    def __init__(
        self,
        buffers: Mapping[str, ReplayBuffer],
        shares: Mapping[str, float],
        *,
        writes_to: str | None = None,
        batch_size: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if not isinstance(buffers, Mapping) or not all(map(is_buffer, buffers.values())):
            raise TypeError('buffers must map names to replay buffers, as in {"online": buffer}.')
        if writes_to is not None and writes_to not in buffers:
            raise ValueError(
                f"writes_to={writes_to!r} names no member. Use one of {list(buffers)}."
            )
        self._members = [
            Member(name, position, buffer)
            for position, (name, buffer) in enumerate(buffers.items())
        ]
        self._writes_to, self._generator, self.shares = writes_to, generator, shares
        self._batch_size = optional(integer)("batch_size", batch_size)
        self._joints: dict[Hashable, MergePlan] = {}
        self._rules: OutRules | None = None
        # For each member, how many rows it has lost to rounding so far; negative if it has gained
        # rows. Later batches make up the difference.
        self._owed = [0.0] * len(self._members)
        _check_gammas(self._members)
        _check_sums(self._members)
        _check_offsets(self._members)

    @property
    def buffers(self) -> Mapping[str, ReplayBuffer]:
        """A read-only mapping from each member's name to its buffer."""
        return MappingProxyType({member.name: member.buffer for member in self._members})

    @property
    def shares(self) -> Mapping[str, float]:
        """Each member's fraction of a batch, by name. To change them, assign a whole mapping."""
        return MappingProxyType(self._shares)

    @shares.setter
    def shares(self, shares: Mapping[str, float]) -> None:
        self._shares = self._checked(shares)

    def _checked(self, shares: Mapping[str, float]) -> dict[str, float]:
        """Returns the shares in the members' order. Raises unless they are valid and sum to 1."""
        if not isinstance(shares, Mapping) or set(shares) != set(self.buffers):
            raise ValueError(
                f"shares must be a mapping with one entry for each of {list(self.buffers)}, got "
                f"{shares!r}."
            )
        checked = {
            name: zero_to_one(f"The share of {name!r}", shares[name]) for name in self.buffers
        }
        if not math.isclose(total := sum(checked.values()), 1, abs_tol=1e-6):
            raise ValueError(f"The shares must sum to 1, got {total:.6g}.")
        return checked

    @property
    def batch_size(self) -> int | None:
        """The number of steps that ``sample`` draws when it is given no size, or None."""
        return self._batch_size

    def __len__(self) -> int:
        """Returns the number of steps that all members hold together."""
        return sum(len(member.buffer) for member in self._members)

    # Writing

    def _written(self) -> ReplayBuffer:
        """Returns the member that writes go to."""
        if self._writes_to is None:
            raise RuntimeError(
                "This MixedBuffer does not know which member to write to. Build it with "
                "writes_to=, or write to a member directly."
            )
        return self.buffers[self._writes_to]

    def extend(self, data: TensorDictBase, **options: object) -> Tensor:
        """Writes steps to the member named by ``writes_to``, with that member's ``extend``.

        Args:
            data: the steps to store, shaped ``[B, T]`` for a ``TrajectoryBuffer``.
            **options: other arguments of the member's ``extend``, such as ``continues``.

        Returns:
            The indices of the steps in that member's storage.
        """
        return self._written().extend(data, **options)

    def add(self, data: TensorDictBase, **options: object) -> Tensor:
        """Writes one step to the member named by ``writes_to``, with that member's ``add``.

        Args:
            data: the step to store. For a ``TrajectoryBuffer`` it is shaped ``[B]``, with one step
                for each environment.
            **options: other arguments of the member's ``add``, such as ``continues``.

        Returns:
            The indices of the steps in that member's storage.
        """
        return self._written().add(data, **options)

    def __getattr__(self, name: str) -> object:
        """Forwards ``storage``, ``sampler`` and ``write_count``, which TorchRL's Trainers read.

        They come from the member named by ``writes_to``, or from the first member without that.
        """
        if name not in ("storage", "sampler", "write_count"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.buffers.get(self._writes_to or "", self._members[0].buffer), name)

    # Drawing

    def sample(
        self, batch_size: int | None = None, *, out: TensorDictBase | None = None
    ) -> TensorDictBase:
        """Draws a batch in which each member has its share of the steps.

        Shares are rounded to whole steps or slices. Later batches make up for the rounding, so even
        a share of less than one step in a batch is drawn at the right rate.

        Args:
            batch_size: the number of steps to draw. If the members draw slices, it must be a
                multiple of their ``slice_len``. The default is the size of ``out`` if that is
                given, and otherwise the ``batch_size`` of the constructor.
            out: a batch to fill in place and return, as for ``TrajectoryBuffer.sample``.

        Returns:
            The shuffled batch, whose ``source`` entry gives the position of each step's member.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.sample)(batch_size, out=out)
        members = [m for m in self._members if self._shares[m.name] and len(m.buffer)]
        if out is not None:
            steps_per_row = max([member.slice_len for member in members], default=1)
            batch_size = batch_size_of(out, batch_size, steps_per_row)
        if batch_size is None and self._batch_size is None:
            raise ValueError(
                "sample has no batch size. Pass a batch_size, to sample or to the MixedBuffer."
            )
        size = integer(
            "batch_size", self._batch_size if batch_size is None else batch_size, most=MOST_BATCH
        )
        reseed_in_worker(self._generator)
        _check_gammas([member for member in members if not member.is_hosted])
        if out is None:
            return self._batch(members, size, None)
        target, owed = self._out_rules().out(out), list(self._owed)
        draws = [member.before_draw() for member in members]
        try:
            return self._batch(members, size, target)
        except OutMismatch:
            self._owed = owed
            for before in filter(None, draws):
                before.restore()
            raise

    def _out_rules(self) -> OutRules:
        if self._rules is None:
            members = self._members
            self._rules = OutRules(
                columns=lambda: [x for member in members for x in member.columns()],
                priority_paths=[as_path(member.priority_key) for member in members],
                masks=[path_of(member.keys, "mask") for member in members],
            )
        return self._rules

    def _batch(self, members: list[Member], size: int, out: Out | None) -> TensorDictBase:
        strings: dict[int, str] = {}
        # The locks keep drawn steps from being overwritten before they are read.
        with ExitStack() as locks:
            parts = self._draw(members, size, strings, locks)
            return self._joint(parts, out)(parts, self._generator, strings, out)

    def _joint(self, parts: list[Part], out: Out | None) -> MergePlan:
        """Returns the ``MergePlan`` that merges these parts into a batch, and caches it."""
        filled = None if out is None else (out.form, sum([part.rows for part in parts]))
        signature = filled, *[part.signature for part in parts]
        if (joint := self._joints.get(signature)) is None:
            if len(self._joints) >= _MOST_JOINTS:
                self._joints.clear()
            present = {part.origin.position for part in parts}
            absent = [member.keys for member in self._members if member.position not in present]
            joint = self._joints[signature] = MergePlan(parts, out, absent)
        return joint

    def _draw(
        self, members: list[Member], size: int, strings: dict[int, str], locks: ExitStack
    ) -> list[Part]:
        """Draws each member's share of ``size`` steps. Locks that must stay held go in ``locks``.

        If a member holds steps but none is usable yet, it is removed from ``members``, and the draw
        starts again with its share divided among the others.
        """
        while members:
            slice_len = max([member.slice_len for member in members])
            if size % slice_len:
                raise ValueError(
                    f"batch_size must be a multiple of slice_len={slice_len}, got {size}."
                )
            total = sum([self._shares[member.name] for member in members])
            exact = [self._shares[member.name] / total * (size // slice_len) for member in members]
            counts = _rounded(exact, [self._owed[member.position] for member in members])
            stores = {member: store for member in members if (store := member.direct_store)}
            rows, parts = dict(zip(members, counts)), []
            try:
                # Members that draw through their own ``sample`` take their own locks. They draw
                # before these stores are locked, so that no lock is taken out of order.
                for member in members:
                    if member not in stores:
                        parts += member.draw(None, rows[member], slice_len, strings)
                lock_together(stores.values(), locks)
                for member, store in stores.items():
                    parts += member.draw(store, rows[member], slice_len, strings)
            except NothingToDraw as error:
                locks.close()
                if len(members) == 1 or isinstance(error, Unscored):
                    raise
                members.remove(member)
            else:
                for member, share, count in zip(members, exact, counts):
                    self._owed[member.position] += share - count
                return parts
        raise NothingToDraw(
            "Cannot sample: every member that has a share is empty. Write steps to one first."
        )

    def __iter__(self) -> Iterator[TensorDictBase]:
        """Yields batches of the default ``batch_size``, without end."""
        while True:
            yield self.sample()

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets the priority of each step of a sampled batch, in the member that it came from.

        Members that have no priorities are skipped.

        Args:
            data: a batch from ``sample``, with the errors under the members' ``priority_key``,
                which is ``"td_error"`` by default. Keep the batch's ``source``, ``index`` and
                ``index_serial`` entries, which identify its steps.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.update_tensordict_priority)(data)
        for member in self._members:
            member.update_priorities(data)

    @torch.compiler.disable
    def write_back(self, batch: TensorDictBase, *keys: Key) -> None:
        """Stores entries of a sampled batch at its steps, each in the member that it came from.

        Read-only members, which are subsets and opened checkpoints, are skipped. Otherwise it works
        as ``TrajectoryBuffer.write_back`` does.

        Args:
            batch: a batch from ``sample``, in which you have set the entries to store. Keep its
                ``source``, ``index`` and ``index_serial`` entries, which identify its steps.
            *keys: the keys of the entries to store.
        """
        for member in self._members:
            if not member.is_read_only:
                member.write_back(batch, keys)

    # Checkpoints

    def _own_state(self) -> State:
        """Returns the state of the mix itself, without that of its members."""
        generator = None if self._generator is None else self._generator.get_state()
        state = {"names": list(self._shares), "shares": list(self._shares.values())}
        return _FORMAT.header() | {"generator": generator, "owed": list(self._owed)} | state

    def _saved_members(self) -> list[Saved]:
        return [member.as_saved() for member in self._members]

    def __getstate__(self) -> dict[str, object]:
        state = {name: x for name, x in vars(self).items() if name not in ("_joints", "_rules")}
        # Pickle the generator to bytes. Otherwise its state would travel through shared memory,
        # which would be freed before a child process maps it.
        state["_generator"] = pickle.dumps(self._generator)
        generators = self._generators()
        return state | {"first_with_generator": [generators.index(x) for x in generators]}

    def __setstate__(self, state: State) -> None:
        state = {"_owed": [0.0] * len(state["_members"])} | state
        firsts = state.pop("first_with_generator", ())
        vars(self).update(state, _joints={}, _rules=None)
        # Pickles of earlier releases hold the generator itself, and not bytes.
        if isinstance(state["_generator"], bytes):
            self._generator = pickle.loads(state["_generator"])
        # Each member is unpickled with a separate copy of its generator. Make those that shared one
        # generator share it again.
        generators = self._generators()
        for member, first in zip(self._members, firsts[1:]):
            if generators[first] is not None and first <= member.position:
                member.buffer.set_rng(generators[first])

    def _generators(self) -> list[torch.Generator | None]:
        """Returns the mix's generator, followed by each member's (None for one in a Ray actor)."""
        own = [None if x.is_hosted else compat.generator_of(x.buffer) for x in self._members]
        return [self._generator, *own]

    def _load(self, source: State | files.Checkpoint) -> None:
        """Checks the mix's own saved state, and then restores it together with all members."""
        state = source.state if isinstance(source, files.Checkpoint) else source
        _FORMAT.check(state)
        with well_formed():
            if state["names"] != list(self._shares):
                raise ValueError(
                    f"The checkpoint has the members {state['names']}, but this buffer has "
                    f"{list(self._shares)}. Build it with the same names, in the same order."
                )
            shares = self._checked(dict(zip(state["names"], state["shares"])))
            owed = [
                float(rows)
                for _, rows in zip(shares, state.get("owed", [0] * len(shares)), strict=True)
            ]
            generator, generator_state = self._generator, state["generator"]
            if generator_state is not None:
                generator, generator_state = (
                    generator or torch.Generator(),
                    generator_state.cpu().clone(),
                )
                # Try the state on a spare generator, so that a bad one raises before any change.
                torch.Generator(generator.device).set_state(generator_state)

        def restore() -> None:
            self._shares, self._owed, self._generator = shares, owed, generator
            if generator is not None and generator_state is not None:
                generator.set_state(generator_state)

        load_members(self._saved_members(), source, also=restore)

    def state_dict(self) -> State:
        """Returns the shares, the state of the generator, and the state of each member.

        The state of a read-only member does not include its steps.
        """
        return self._own_state() | members_state(self._saved_members())

    def load_state_dict(self, state_dict: State) -> None:
        """Restores the mix and all its members. If one member cannot be loaded, none is changed.

        Args:
            state_dict: what ``state_dict`` returned, for a mix whose members have the same names in
                the same order.
        """
        self._load(state_dict)

    def dumps(self, path: str | pathlib.Path) -> None:
        """Saves what ``state_dict`` returns into a folder, atomically.

        Args:
            path: the folder to save into. If the save is interrupted, it holds either the old
                checkpoint or the new one.
        """
        save_members(self._saved_members(), path, self._own_state())

    def loads(self, path: str | pathlib.Path) -> None:
        """Restores the mix and all its members from a folder. If one fails, none is changed.

        Args:
            path: a folder written by ``dumps``, for a mix whose members have the same names in the
                same order.
        """
        self._load(files.load(path, _FORMAT))


def _rounded(exact: list[float], owed: list[float]) -> list[int]:
    """Rounds each member's ``exact`` number of rows up or down, so that the sum stays the same.

    The members that would be furthest behind, counting the rows that they are ``owed`` from earlier
    batches, round up. In a tie, the earlier member does.
    """
    counts = [int(part + 1e-9) for part in exact]
    fractional = [at for at, part in enumerate(exact) if part - counts[at] > 1e-9]
    fractional.sort(key=lambda at: round(counts[at] - exact[at] - owed[at], 9))
    for at in fractional[: round(sum(exact)) - sum(counts)]:
        counts[at] += 1
    return counts


def _check_gammas(members: list[Member]) -> None:
    gammas = {member.name: gamma for member in members if (gamma := member.gamma) is not None}
    if len(set(gammas.values())) > 1:
        raise ValueError(
            f"The members' n-step returns have different gammas, {gammas}, but a loss bootstraps "
            "with a single gamma. Give them all the same NStep."
        )


def _check_sums(members: list[Member]) -> None:
    if len({sums for member in members if (sums := member.sums) is not None}) > 1:
        raise ValueError(
            "The members' n-step returns sum different entries, so an entry would be an n-step "
            "sum in some rows of a batch and not in others. Give every NStep the same sums=."
        )


def _check_offsets(members: list[Member]) -> None:
    seen: dict[Path, tuple[int, ...]] = {}
    for member in members:
        for path, steps in member.offsets.items():
            if seen.setdefault(path, steps) != steps:
                raise ValueError(
                    f"The window of {show(path)} lies at {steps} in {member.name!r}, but at "
                    f"{seen[path]} in another member. Give them the same offsets."
                )
