"""``out=``: filling a user's batch in place, by the kernels or by a copy."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.autograd.graph import increment_version

from torchrl_traj import compat
from torchrl_traj.buffer.out_form import Kinds, OutForm, kinds_of, with_batch
from torchrl_traj.buffer.out_memory import Misfit, check_memory
from torchrl_traj.checks import MOST_BATCH, whole
from torchrl_traj.kernels.jobs import Allocator, Draw, Lookahead, Outputs, Share
from torchrl_traj.keys import STEPS_TO_NEXT, WEIGHT, Key, Path, as_path
from torchrl_traj.ring.read import Plan, Request
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.tensors import take_apart

_MOST_FORMS = 8  # They hold scratch memory, so an ever new ``out`` must not leave one behind.


def batch_size_of(data: object, given: int | None, steps_a_row: int) -> int:
    """The steps to draw for ``out=data``. A size that is ``given`` is checked with the shapes."""
    if not isinstance(data, TensorDict) or not data.batch_size:
        found = "one with no batch dim" if isinstance(data, TensorDict) else type(data).__name__
        raise TypeError(f"out must be a TensorDict like those that sample gives, got {found}.")
    if given is None:
        return data.batch_size[0] * steps_a_row
    return whole("batch_size", given, most=MOST_BATCH)


class OutRules:
    """What one buffer, or one mix, demands of an ``out``. It keeps the forms that it has met.

    Args:
        columns: gives the stored tensors, with which ``out`` may share no memory.
        priority_paths: losses write these into their input, so a draw need not give them.
        masks: the keys of the mask.
        stores_priorities: a draw does give those, so their addresses must be known.
    """

    def __init__(
        self,
        columns: Callable[[], Iterable[Tensor]],
        priority_paths: Collection[Path],
        masks: Iterable[Path],
        stores_priorities: bool = False,
    ) -> None:
        self.columns, self._priority_paths = columns, priority_paths
        # A loss gives these new memory at each call, which must not make ``out`` a new form.
        self._movable = set() if stores_priorities else {path[-1] for path in priority_paths}
        self._needed = {STEPS_TO_NEXT, WEIGHT, *masks}
        self._forms: list[tuple[list[object], OutForm]] = []

    def out(self, data: TensorDictBase) -> Out:
        tensors, memory = compat.tensors_and_memory(data, self._movable)
        for known, form in self._forms:  # Comparing with a few is quicker than hashing.
            if known == memory:
                return Out(data, tensors, form, self)
        leaves = take_apart(data)[0]
        watched = [] if memory is None else [p for p in leaves if p[-1] not in self._movable]
        form = OutForm(data, self._needed, self._priority_paths, watched)
        if memory is not None:
            self._forms = [(memory, form), *self._forms[: _MOST_FORMS - 1]]
        return Out(data, list(leaves.values()), form, self)


def out_for(data: TensorDictBase | None, table: Table, priority_key: Key) -> Out | None:
    """``data``, if there is any, as the ``out`` of one draw from a table."""
    if data is None:
        return None

    def rules() -> OutRules:
        path = as_path(priority_key)
        return OutRules(table.leaves.values, [path], [table.mask_path], table.has(path))

    return table.derived((OutRules, priority_key), rules).out(data)


class Out(NamedTuple):
    """The ``out`` of one call."""

    data: TensorDictBase
    tensors: list[Tensor]  # in the order of ``form.positions``
    form: OutForm
    rules: OutRules
    by_copy: bool = False  # The batch gets more entries after it is read, so it is made first.

    def fitted(self, given: Kinds, shape: torch.Size) -> list[Path]:
        """``OutForm.fitted``. It also raises unless the memory of those entries can be written."""
        form = self.form
        if (paths := form.fitted(given, shape)) != form.checked:
            entries = {p: self.tensors[form.positions[p]] for p in paths if p in form.positions}
            check_memory(entries, self.rules.columns())
            form.checked = paths
        return paths

    def read_straight(self, ring: Ring, whole: Plan, draw: Draw, ahead: Lookahead) -> bool:
        """Has the kernels fill it with its part of the ``whole`` batch, if they can do that alone.

        Returns whether they did.
        """
        if self.by_copy:
            return False
        reads, key = self.form.reads, (whole, draw.steps.shape)
        if key not in reads:
            reads[key] = self._straight_read(ring, whole.request, draw.steps.shape)
        if (found := reads[key]) is None:
            return False
        plan, placement = found
        plan.results(ring.head, draw, ahead, False, Share(placement.outputs(self.tensors)))
        return True

    def _straight_read(
        self, ring: Ring, request: Request, shape: torch.Size
    ) -> tuple[Plan, Placement] | None:
        plan = ring.plan(request._replace(only=self.form.wanted))
        if plan.needs_finishing:
            return None
        paths = self.fitted(with_batch(plan.kinds, shape, ring.device), shape)
        if not self.form.suits_kernels(paths):
            return None
        plan = ring.plan(request._replace(only=frozenset(paths)))
        return plan, Placement(self.form, paths, plan.paths, len(request.targets), ring.device)

    def copy_from(self, batch: object) -> TensorDictBase:
        """Fills it from a finished batch, and returns it."""
        if not isinstance(batch, TensorDictBase):
            raise Misfit(f"out needs batches that are TensorDicts, got {type(batch).__name__}.")
        return _copy_entries(self.data, batch, self.fitted(kinds_of(batch), batch.batch_size))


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


class Placement:
    """Which tensor of an ``out`` each result of a read goes to.

    Args:
        filled: the entries of ``out`` to fill, which fit and suit the kernels.
        results: the keys of the read's results. The last are three for each of its ``goals``, which
            go to scratch memory unless they are among those.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        form: OutForm,
        filled: Collection[Path],
        results: Sequence[Path],
        goals: int,
        device: torch.device,
    ) -> None:
        of_goals = results[len(results) - 3 * goals :]
        positions = {path: at for at, path in enumerate(of_goals, len(form.positions))}
        positions |= {path: form.positions[path] for path in filled}
        self._positions = [positions[path] for path in results]
        self._scratch = Allocator([], goals, device)(form.shape, False)
        offsets_and_masks = zip(of_goals[::3], of_goals[1::3])
        addresses = [
            [form.addresses[p] if p in filled else 0 for p in x] for x in offsets_and_masks
        ]
        if any(map(any, addresses)):
            on_device = torch.tensor(addresses, device=device)
            self._scratch = self._scratch._replace(goal_addresses=on_device)

    def outputs(self, tensors: list[Tensor]) -> Outputs:
        """What a read is to fill, given the tensors of an ``out`` of this form."""
        scratch, *for_goals = self._scratch
        results = list(map((tensors + scratch).__getitem__, self._positions))
        increment_version(results)  # Autograd then refuses to use what it saved of the last batch.
        return Outputs(results, *for_goals)
