"""Implements ``out=``, which fills a user's batch in place.

Where they can, the read kernels write straight into the tensors of ``out``. Otherwise a new batch
is made and copied into it. The *form* of an ``out`` is everything about it but its values: its
keys, shapes, dtypes and addresses. Checks are made once for each form, and then cached.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.autograd.graph import increment_version

from torchrl_traj import compat
from torchrl_traj.buffer.out_form import Kinds, OutForm, kinds_of, with_batch
from torchrl_traj.buffer.out_memory import OutMismatch, check_memory
from torchrl_traj.checks import MOST_BATCH, integer
from torchrl_traj.kernels.jobs import Allocator, Draw, Lookahead, Outputs, Share
from torchrl_traj.keys import STEPS_TO_NEXT, WEIGHT, Key, Path, as_path
from torchrl_traj.ring.read import Plan, Request
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.table import Table
from torchrl_traj.tensors import take_apart

# The most forms to cache. Each holds scratch memory, which would pile up if a user passed a new
# ``out`` at every call.
_MOST_FORMS = 8


def batch_size_of(data: object, given: int | None, steps_per_row: int) -> int:
    """Returns the number of steps to draw for ``out=data``.

    A ``given`` size is returned as it is. If it does not suit ``data``, the later comparison of
    shapes raises. ``steps_per_row`` is the slice length, or 1 for single steps.
    """
    if not isinstance(data, TensorDict) or not data.batch_size:
        found = "one with no batch dim" if isinstance(data, TensorDict) else type(data).__name__
        raise TypeError(f"out must be a TensorDict like those that sample gives, got {found}.")
    if given is None:
        return data.batch_size[0] * steps_per_row
    return integer("batch_size", given, most=MOST_BATCH)


class OutRules:
    """What one buffer or ``MixedBuffer`` requires of an ``out``, with a cache of the forms seen.

    Args:
        columns: a function that returns the stored tensors, with which ``out`` may share no memory.
        priority_paths: the keys of priorities, such as ``td_error``. Losses write these into their
            input, so ``out`` may have them even if a draw does not give them.
        masks: the keys of the masks, which ``out`` must have if a draw gives them.
        stores_priorities: whether a draw does give the priorities. If so, their addresses are part
            of the form.
    """

    def __init__(
        self,
        columns: Callable[[], Iterable[Tensor]],
        priority_paths: Collection[Path],
        masks: Iterable[Path],
        stores_priorities: bool = False,
    ) -> None:
        self.columns, self._priority_paths = columns, priority_paths
        # A loss replaces these entries with new tensors at each call. Their addresses are ignored,
        # so that ``out`` does not count as a new form each time.
        self._movable = set() if stores_priorities else {path[-1] for path in priority_paths}
        self._needed = {STEPS_TO_NEXT, WEIGHT, *masks}
        self._forms: list[tuple[list[object], OutForm]] = []

    def out(self, data: TensorDictBase) -> Out:
        """Returns ``data`` as an ``Out``, with its cached form if it has been seen before."""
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
    """Returns ``data`` as the ``Out`` of one draw from ``table``, or None if ``data`` is None."""
    if data is None:
        return None

    def rules() -> OutRules:
        path = as_path(priority_key)
        return OutRules(table.leaves.values, [path], [table.mask_path], table.has(path))

    return table.derived((OutRules, priority_key), rules).out(data)


class Out(NamedTuple):
    """The ``out`` of one call: the user's TensorDict, and what is known about it."""

    data: TensorDictBase
    tensors: list[Tensor]  # in the order of ``form.positions``
    form: OutForm
    rules: OutRules
    # True if entries are added after the read, so that the batch must be made first, and copied.
    by_copy: bool = False

    def fitted(self, given: Kinds, shape: torch.Size) -> list[Path]:
        """Returns the keys to fill, as ``OutForm.fitted`` does, and checks their memory too."""
        form = self.form
        if (paths := form.fitted(given, shape)) != form.checked:
            entries = {p: self.tensors[form.positions[p]] for p in paths if p in form.positions}
            check_memory(entries, self.rules.columns())
            form.checked = paths
        return paths

    def read_directly(self, ring: Ring, whole: Plan, draw: Draw, ahead: Lookahead) -> bool:
        """Has the kernels fill ``out`` directly if they can, and returns whether they did.

        ``whole`` is the plan of the full batch, of which only the entries in ``out`` are read.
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
        """Plans a read straight into ``out``. Returns None if the kernels alone cannot fill it."""
        plan = ring.plan(request._replace(only=self.form.wanted))
        if plan.needs_finishing:
            return None
        paths = self.fitted(with_batch(plan.kinds, shape, ring.device), shape)
        if not self.form.suits_kernels(paths):
            return None
        plan = ring.plan(request._replace(only=frozenset(paths)))
        return plan, Placement(self.form, paths, plan.paths, len(request.targets), ring.device)

    def copy_from(self, batch: object) -> TensorDictBase:
        """Copies a finished batch into the user's TensorDict, and returns that TensorDict."""
        if not isinstance(batch, TensorDictBase):
            raise OutMismatch(
                "out needs batches that are TensorDicts, but the buffer's collate_fn or "
                f"transforms returned a {type(batch).__name__}. Sample without out=."
            )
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
    # In inference mode, any tensor may be overwritten, just as the kernels would overwrite it.
    with torch.inference_mode():
        for targets, sources in pairs.values():
            compat.copy_all(targets, sources)
    return data


class Placement:
    """Maps each result of a read to the tensor of an ``out`` that receives it.

    Args:
        form: the form of that ``out``.
        filled: the keys of the entries to fill. They fit the draw, and the kernels can write them.
        results: the keys of the read's results. The list ends with three for each goal, which go to
            scratch memory unless they are in ``filled``.
        goals: the number of goals.
        device: the device of the read.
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
        """Returns the tensors that a read is to fill, given those of an ``out`` of this form."""
        scratch, *for_goals = self._scratch
        results = list(map((tensors + scratch).__getitem__, self._positions))
        # Mark the tensors as modified, so that autograd refuses a backward pass that needs the
        # values of the previous batch.
        increment_version(results)
        return Outputs(results, *for_goals)
