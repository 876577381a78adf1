"""``MixedBuffer``: batches from several buffers."""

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
from torchrl_traj.buffer.out_memory import Misfit
from torchrl_traj.checkpoint.mix import Saved, load_members, members_state, save_members
from torchrl_traj.checks import MOST_BATCH, optional, unit, whole
from torchrl_traj.keys import Key, Path, as_path, path_of, show
from torchrl_traj.mixing.joining import Joint, Part
from torchrl_traj.mixing.member import Member
from torchrl_traj.samplers.base import reseed_in_worker
from torchrl_traj.saving import files
from torchrl_traj.saving.state import Format, State, well_formed
from torchrl_traj.store.base import NothingToDraw, Unscored
from torchrl_traj.store.own import lock_together
from torchrl_traj.store.view import is_buffer

_FORMAT = Format("torchrl_traj.MixedBuffer", version=1)
_MOST_JOINTS = 16  # Each keeps the columns that it reads alive.


class MixedBuffer:
    """Batches with an exact share from each of several buffers, in shuffled rows.

    Each member draws with its own sampler, windows, n-step and transforms. A batch has the entries
    that all of them give, and ``source``: the position of each row's member.

    Args:
        buffers: by name, ours or TorchRL's.
        shares: by the same names; they sum to 1. An empty member's share goes to the others.
        writes_to: the member that ``extend`` and ``add`` write to.
        batch_size: the default for ``sample``.
        generator: for the shuffle. Members draw from their own.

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
            raise ValueError(f"writes_to={writes_to!r} names no member; there are {list(buffers)}.")
        self._members = [
            Member(name, position, buffer)
            for position, (name, buffer) in enumerate(buffers.items())
        ]
        self._writes_to, self._generator, self.shares = writes_to, generator, shares
        self._batch_size = optional(whole)("batch_size", batch_size)
        self._joints: dict[Hashable, Joint] = {}
        self._rules: OutRules | None = None
        # By position, the rows that rounding has so far withheld; negative if it has added some.
        self._owed = [0.0] * len(self._members)
        _check_gammas(self._members)
        _check_sums(self._members)
        _check_offsets(self._members)

    @property
    def buffers(self) -> Mapping[str, ReplayBuffer]:
        """The members, by name."""
        return MappingProxyType({member.name: member.buffer for member in self._members})

    @property
    def shares(self) -> Mapping[str, float]:
        """Each member's share of a batch. Assign a whole new mapping to change them."""
        return MappingProxyType(self._shares)

    @shares.setter
    def shares(self, shares: Mapping[str, float]) -> None:
        self._shares = self._checked(shares)

    def _checked(self, shares: Mapping[str, float]) -> dict[str, float]:
        if not isinstance(shares, Mapping) or set(shares) != set(self.buffers):
            raise ValueError(f"shares must have one entry for each of {list(self.buffers)}.")
        checked = {name: unit(f"The share of {name!r}", shares[name]) for name in self.buffers}
        if not math.isclose(total := sum(checked.values()), 1, abs_tol=1e-6):
            raise ValueError(f"The shares must sum to 1, got {total:.6g}.")
        return checked

    @property
    def batch_size(self) -> int | None:
        """The default for ``sample``."""
        return self._batch_size

    def __len__(self) -> int:
        return sum(len(member.buffer) for member in self._members)

    # Writing

    def _written(self) -> ReplayBuffer:
        if self._writes_to is None:
            raise RuntimeError(
                "Build the MixedBuffer with writes_to=, or write to a member itself."
            )
        return self.buffers[self._writes_to]

    def extend(self, data: TensorDictBase, **options: object) -> Tensor:
        """The ``extend`` of the member ``writes_to``."""
        return self._written().extend(data, **options)

    def add(self, data: TensorDictBase, **options: object) -> Tensor:
        """The ``add`` of the member ``writes_to``."""
        return self._written().add(data, **options)

    def __getattr__(self, name: str) -> object:
        """TorchRL's Trainers ask for these. They are those of ``writes_to``, or of the first."""
        if name not in ("storage", "sampler", "write_count"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.buffers.get(self._writes_to or "", self._members[0].buffer), name)

    # Drawing

    def sample(
        self, batch_size: int | None = None, *, out: TensorDictBase | None = None
    ) -> TensorDictBase:
        """A batch of so many steps. What rounding takes from a share, later batches give back.

        Args:
            out: a batch to fill in place and return, as for ``TrajectoryBuffer.sample``.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.sample)(batch_size, out=out)
        members = [m for m in self._members if self._shares[m.name] and len(m.buffer)]
        if out is not None:
            steps_a_row = max([member.slice_len for member in members], default=1)
            batch_size = batch_size_of(out, batch_size, steps_a_row)
        if batch_size is None and self._batch_size is None:
            raise ValueError("Pass a batch_size, to sample or to the MixedBuffer.")
        size = whole(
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
        except Misfit:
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
        with ExitStack() as locks:  # Steps that are drawn must stay until they are read.
            parts = self._draw(members, size, strings, locks)
            return self._joint(parts, out)(parts, self._generator, strings, out)

    def _joint(self, parts: list[Part], out: Out | None) -> Joint:
        filled = None if out is None else (out.form, sum([part.rows for part in parts]))
        signature = filled, *[part.signature for part in parts]
        if (joint := self._joints.get(signature)) is None:
            if len(self._joints) >= _MOST_JOINTS:
                self._joints.clear()
            present = {part.origin.position for part in parts}
            absent = [member.keys for member in self._members if member.position not in present]
            joint = self._joints[signature] = Joint(parts, out, absent)
        return joint

    def _draw(
        self, members: list[Member], size: int, strings: dict[int, str], locks: ExitStack
    ) -> list[Part]:
        """A member that has steps, but none that is usable yet, leaves its share to the others."""
        while members:
            row = max([member.slice_len for member in members])
            if size % row:
                raise ValueError(f"batch_size must be a multiple of slice_len={row}, got {size}.")
            total = sum([self._shares[member.name] for member in members])
            exact = [self._shares[member.name] / total * (size // row) for member in members]
            counts = _rounded(exact, [self._owed[member.position] for member in members])
            stores = {member: store for member in members if (store := member.straight_store)}
            rows, parts = dict(zip(members, counts)), []
            try:
                # The others take locks of their own, so they draw before these stores are locked.
                for member in members:
                    if member not in stores:
                        parts += member.draw(None, rows[member], row, strings)
                lock_together(stores.values(), locks)
                for member, store in stores.items():
                    parts += member.draw(store, rows[member], row, strings)
            except NothingToDraw as error:
                locks.close()
                if len(members) == 1 or isinstance(error, Unscored):
                    raise
                members.remove(member)
            else:
                for member, share, count in zip(members, exact, counts):
                    self._owed[member.position] += share - count
                return parts
        raise NothingToDraw("Cannot sample: every member that has a share is empty. Write first.")

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.sample()

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Hands each step's ``td_error`` to its own buffer, if that has priorities."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.update_tensordict_priority)(data)
        for member in self._members:
            member.update_priorities(data)

    @torch.compiler.disable
    def write_back(self, batch: TensorDictBase, *keys: Key) -> None:
        """Stores entries of a sampled batch at its steps, each in its own buffer, if writable."""
        for member in self._members:
            if not member.is_read_only:
                member.write_back(batch, keys)

    # Checkpoints

    def _own_state(self) -> State:
        generator = None if self._generator is None else self._generator.get_state()
        state = {"names": list(self._shares), "shares": list(self._shares.values())}
        return _FORMAT.header() | {"generator": generator, "owed": list(self._owed)} | state

    def _saved_members(self) -> list[Saved]:
        return [member.as_saved() for member in self._members]

    def __getstate__(self) -> dict[str, object]:
        state = {name: x for name, x in vars(self).items() if name not in ("_joints", "_rules")}
        # By value: the shared memory of its state would be freed before a child process maps it.
        state["_generator"] = pickle.dumps(self._generator)
        generators = self._generators()
        return state | {"first_with_generator": [generators.index(x) for x in generators]}

    def __setstate__(self, state: State) -> None:
        state = {"_owed": [0.0] * len(state["_members"])} | state
        firsts = state.pop("first_with_generator", ())
        vars(self).update(state, _joints={}, _rules=None)
        if isinstance(state["_generator"], bytes):  # Earlier releases saved the generator itself.
            self._generator = pickle.loads(state["_generator"])
        # Each member has brought a copy of its generator, even of one that it shared.
        generators = self._generators()
        for member, first in zip(self._members, firsts[1:]):
            if generators[first] is not None and first <= member.position:
                member.buffer.set_rng(generators[first])

    def _generators(self) -> list[torch.Generator | None]:
        """The mix's own, and then each member's."""
        own = [None if x.is_hosted else compat.generator_of(x.buffer) for x in self._members]
        return [self._generator, *own]

    def _load(self, source: State | files.Checkpoint) -> None:
        state = source.state if isinstance(source, files.Checkpoint) else source
        _FORMAT.check(state)
        with well_formed():
            if state["names"] != list(self._shares):
                raise ValueError(
                    f"The checkpoint has the members {state['names']}, but this buffer has "
                    f"{list(self._shares)}. Build it as the saved one was built."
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
                torch.Generator(generator.device).set_state(
                    generator_state
                )  # Raises if it is unfit.

        def restore() -> None:
            self._shares, self._owed, self._generator = shares, owed, generator
            if generator is not None and generator_state is not None:
                generator.set_state(generator_state)

        load_members(self._saved_members(), source, also=restore)

    def state_dict(self) -> State:
        """The shares, the generator, and each member's state. A read-only one's has no steps."""
        return self._own_state() | members_state(self._saved_members())

    def load_state_dict(self, state_dict: State) -> None:
        """Restores a ``state_dict``: all members, or none."""
        self._load(state_dict)

    def dumps(self, path: str | pathlib.Path) -> None:
        """Saves the same as ``state_dict`` into a folder, atomically."""
        save_members(self._saved_members(), path, self._own_state())

    def loads(self, path: str | pathlib.Path) -> None:
        """Loads what ``dumps`` saved: all members, or none."""
        self._load(files.load(path, _FORMAT))


def _rounded(exact: list[float], owed: list[float]) -> list[int]:
    """Whole numbers with the same sum. Those ``owed`` most round up; of equals, the first."""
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
            "with one. Give them all the same NStep."
        )


def _check_sums(members: list[Member]) -> None:
    if len({sums for member in members if (sums := member.sums) is not None}) > 1:
        raise ValueError(
            "The members' n-step returns sum different entries, so those would mean something else "
            "from row to row. Give them all the same sums=."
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
