"""``out=``: checking a user's batch against what a draw gives, and filling it in place."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.autograd.graph import increment_version

from torchrl_traj import compat
from torchrl_traj.buffer.out_memory import Misfit, check_memory
from torchrl_traj.kernels.jobs import Allocator, Draw, Lookahead, Outputs, Share
from torchrl_traj.keys import STEPS_TO_NEXT, WEIGHT, Key, Path, as_path, show
from torchrl_traj.ring.read import Plan, Request
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.tensors import take_apart

_MOST_KEPT = 32  # forms, and addresses of one. Batches of ever new sizes must not fill the memory.


class Kind(NamedTuple):
    """What an entry of ``out`` and the batch's must have in common."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> Kind:
        return cls(tuple(x.shape), x.dtype, x.device)


Kinds = dict[Path, Kind | None]  # None stands for an entry that is no tensor, such as text.


def kinds_of(data: TensorDictBase) -> Kinds:
    leaves, _, others = take_apart(data)
    return {path: Kind.of(x) for path, x in leaves.items()} | dict.fromkeys(others)


def with_batch(
    kinds: Mapping[Path, tuple[tuple[int, ...], torch.dtype]],
    shape: torch.Size,
    device: torch.device,
) -> Kinds:
    """The kinds in a batch of this ``shape``, given each entry's shape for a step, and dtype."""
    return {path: Kind((*shape, *own), dtype, device) for path, (own, dtype) in kinds.items()}


def _described(kind: Kind | None) -> str:
    return "no tensor" if kind is None else f"{kind.dtype} {list(kind.shape)} on {kind.device}"


def batch_size_of(data: object, given: int | None, steps_a_row: int) -> int:
    """The steps to draw for ``out=data``. A size that is ``given`` is checked with the shapes."""
    if not isinstance(data, TensorDict) or not data.batch_size:
        found = "one with no batch dim" if isinstance(data, TensorDict) else type(data).__name__
        raise TypeError(f"out must be a TensorDict like those that sample gives, got {found}.")
    return data.batch_size[0] * steps_a_row if given is None else given


class OutForm:
    """All of an ``out`` but its addresses and values, and what was worked out for it.

    Args:
        is_plain: it consists of ordinary tensors, whose memory a kernel may write.
    """

    def __init__(self, data: TensorDictBase, is_plain: bool, rules: OutRules) -> None:
        leaves, groups, _ = take_apart(data)
        for path in groups:
            if not isinstance(group := data.get(path), TensorDict):
                raise Misfit(
                    f"The group {show(path)} of out is a {type(group).__name__}, which cannot be "
                    "filled in place. Pass out.contiguous()."
                )
        self.kinds, self.shape = kinds_of(data), data.batch_size
        self.positions = {path: position for position, path in enumerate(leaves)}
        self._priority_paths, self._needed = rules.priority_paths, rules.needed
        self.wanted = frozenset({*self.kinds, *rules.needed})  # what a read must give
        self._dense = {
            path
            for path, x in leaves.items()
            if is_plain and x.is_contiguous() and not (x.is_neg() or x.is_complex())
        }
        self.reads: dict[Hashable, tuple[Plan, Placement] | None] = {}
        self.checked_memory: set[Hashable] = set()

    def suits_kernels(self, paths: Iterable[Path]) -> bool:
        """Whether these entries lie in memory as a kernel's results do."""
        return self._dense.issuperset(paths)

    def fitted(self, given: Kinds, shape: torch.Size) -> list[Path]:
        """The entries to fill from a batch that has the ``given`` ones. Raises if one misfits."""
        if shape != self.shape:
            raise _misshapen(self, shape)
        for path in given:
            is_needed = path in self._needed or path[-1:] == STEPS_TO_NEXT
            if is_needed and path not in self.kinds:
                raise Misfit(
                    f"The draw gives {show(path)}, but out has no such entry, and a loss would be "
                    "silently wrong without it. Keep that entry in out."
                )
        paths = []
        for path, kind in self.kinds.items():
            if path in given and given[path] == kind:
                paths.append(path)
            elif path in self._priority_paths:
                continue
            elif path not in given:
                raise Misfit(
                    f"out has {show(path)}, which no draw gives. Exclude it, or give whatever "
                    "wrote it there a shallow copy of the batch: out.copy()."
                )
            else:
                raise Misfit(
                    f"{show(path)} is {_described(kind)} in out, but the draw gives "
                    f"{_described(given[path])}. Make out from a batch of this buffer."
                )
        return paths


def _misshapen(form: OutForm, shape: torch.Size) -> Misfit:
    entries = ", ".join(map(show, form.kinds))
    return Misfit(
        f"out has the batch shape {list(form.shape)} for its entries {entries}, but this draw has "
        f"{list(shape)}. If an epoch's last batch is short, give the sampler drop_last=True. "
        "Otherwise pass the batch_size that out was drawn with."
    )


class OutRules:
    """What one buffer, or one mix, demands of an ``out``. It keeps the forms that it has met.

    Args:
        columns: gives the stored tensors, with which ``out`` may share no memory.
        priority_keys: losses write these into their input, so a draw need not give them.
        masks: the keys of the mask.
    """

    def __init__(
        self,
        columns: Callable[[], Iterable[Tensor]],
        priority_keys: Iterable[Key],
        masks: Iterable[Path],
    ) -> None:
        self.columns, self.priority_paths = columns, set(map(as_path, priority_keys))
        self.needed = {STEPS_TO_NEXT, WEIGHT, *masks}
        self._forms: dict[Hashable, OutForm] = {}

    def out(self, data: TensorDictBase) -> Out:
        tensors, kind = compat.tensors_and_kind(data)
        if kind is None:
            form = OutForm(data, is_plain=False, rules=self)
            return Out(data, list(take_apart(data)[0].values()), form, self, is_straight=False)
        if (known := self._forms.get(signature := tuple(kind))) is None:
            if len(self._forms) >= _MOST_KEPT:
                self._forms.clear()
            known = self._forms[signature] = OutForm(data, is_plain=True, rules=self)
        return Out(data, tensors, known, self, is_straight=True)


def out_for(data: TensorDictBase | None, table: Table, priority_key: Key) -> Out | None:
    """``data``, if there is any, as the ``out`` of one draw from a table."""
    if data is None:
        return None

    def rules() -> OutRules:
        return OutRules(table.leaves.values, [priority_key], [table.mask_path])

    return table.derived((OutRules, priority_key), rules).out(data)


class Out(NamedTuple):
    """The ``out`` of one call."""

    data: TensorDictBase
    tensors: list[Tensor]  # in the order of ``form.positions``
    form: OutForm
    rules: OutRules
    is_straight: bool  # Kernels may write into it, if its entries suit them.

    def by_copy(self) -> Out:
        """For a batch that gets more entries after it is read."""
        return self._replace(is_straight=False)

    def read_straight(self, ring: Ring, request: Request, draw: Draw, ahead: Lookahead) -> bool:
        """Has the kernels fill it. Returns False, and does nothing, if they cannot do it alone."""
        if not self.is_straight:
            return False
        reads, shape = self.form.reads, draw.steps.shape
        if (request, shape) not in reads:
            reads[request, shape] = _straight_read(self.form, ring, request, shape)
        if (found := reads[request, shape]) is None:
            return False
        plan, placement = found
        plan.results(ring.head, draw, ahead, False, Share(placement.outputs(self)))
        return True

    def writable(self, paths: Sequence[Path]) -> list[Tensor]:
        """The tensors at ``paths``, once their memory is known to be fit for a write."""
        form = self.form
        tensors = [self.tensors[form.positions[path]] for path in paths]
        plain = [x for x in tensors if type(x) is Tensor]
        memory = *map(Tensor.data_ptr, plain), *[x.untyped_storage().nbytes() for x in plain]
        if memory not in form.checked_memory:
            check_memory(dict(zip(paths, tensors)), self.rules.columns())
            if len(form.checked_memory) >= _MOST_KEPT:
                form.checked_memory.clear()
            form.checked_memory.add(memory)
        return tensors

    def copy_from(self, batch: object) -> TensorDictBase:
        """Fills it from a finished batch, and returns it."""
        if not isinstance(batch, TensorDictBase):
            raise Misfit(f"out needs batches that are TensorDicts, got {type(batch).__name__}.")
        paths = self.form.fitted(kinds_of(batch), batch.batch_size)
        self.writable([path for path in paths if path in self.form.positions])
        return _copy_entries(self.data, batch, paths)


def copy_back(data: TensorDictBase, filled: TensorDictBase) -> TensorDictBase:
    """Fills ``data`` from the copy of it that a Ray actor has checked and filled."""
    return _copy_entries(data, filled, kinds_of(data))


def _copy_entries(
    data: TensorDictBase, batch: TensorDictBase, paths: Iterable[Path]
) -> TensorDictBase:
    """Overwrites entries of ``data`` with those of ``batch``, which are known to fit."""
    pairs: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for path in paths:
        target, source = compat.entry_at(data, path), compat.entry_at(batch, path)
        if isinstance(target, Tensor):
            targets, sources = pairs.setdefault(target.dtype, ([], []))
            targets.append(target)
            sources.append(source)
        else:
            compat.set_entries(data, [(path, source)])
    with torch.inference_mode():  # Then any tensor may be overwritten, as by the kernels.
        for targets, sources in pairs.values():
            compat.copy_all(targets, sources)
    return data


def _straight_read(
    form: OutForm, ring: Ring, request: Request, shape: torch.Size
) -> tuple[Plan, Placement] | None:
    plan = ring.plan(request._replace(only=form.wanted))
    if plan.needs_finishing:
        return None
    paths = form.fitted(with_batch(plan.kinds, shape, ring.device), shape)
    if not form.suits_kernels(paths):
        return None
    plan = ring.plan(request._replace(only=frozenset(paths)))
    return plan, Placement(paths, plan.paths, len(request.targets), shape, ring.device)


class Placement:
    """Which tensor of an ``out`` each result of a read goes to.

    Args:
        filled: the entries of ``out`` to fill.
        results: the keys of the read's results. The last are three for each of its ``goals``, which
            go to scratch memory unless ``out`` has them.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        filled: Collection[Path],
        results: Sequence[Path],
        goals: int,
        shape: torch.Size,
        device: torch.device,
    ) -> None:
        self._device, self._scratch = device, Allocator([], goals, device)(shape, False)
        of_goals = results[len(results) - 3 * goals :]
        self._paths = [path for path in results if path in filled]
        sources = [*self._paths, *of_goals]
        self._positions = [sources.index(path) for path in results]
        offsets_and_masks = [path for pair in zip(of_goals[::3], of_goals[1::3]) for path in pair]
        self._goal_positions = [
            self._paths.index(path) if path in filled else None for path in offsets_and_masks
        ]
        self._has_goal_entries = any(path in filled for path in offsets_and_masks)
        self._goal_addresses: dict[tuple[int, ...], Tensor] = {}

    def outputs(self, out: Out) -> Outputs:
        """What a read is to fill. It has been checked, and counts as changed from here on."""
        tensors, scratch = out.writable(self._paths), self._scratch
        increment_version(tensors)  # Autograd then refuses to use what it saved of the last batch.
        if not scratch.results:
            return Outputs(tensors)
        sources = tensors + scratch.results
        results = [sources[position] for position in self._positions]
        addresses = self._addresses(tensors) if self._has_goal_entries else None
        return Outputs(results, scratch.goal_numbers, scratch.goal_flags, addresses)

    def _addresses(self, tensors: list[Tensor]) -> Tensor:
        """``Outputs.goal_addresses``. They are kept, since sending them to a GPU would wait."""
        key = tuple([0 if at is None else tensors[at].data_ptr() for at in self._goal_positions])
        if key not in self._goal_addresses:
            if len(self._goal_addresses) >= _MOST_KEPT:
                self._goal_addresses.clear()
            self._goal_addresses[key] = torch.tensor(key, device=self._device)
        return self._goal_addresses[key]
