"""Merges the draws of a ``MixedBuffer``'s members into one shuffled batch.

Each draw is a *part*, and fills its own rows of the batch. A row is one step or one slice. Where
possible, a member's read kernels write straight into those rows. Otherwise the part is read first,
and then copied.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from tensordict import TensorDictBase

from torchrl_traj import compat
from torchrl_traj.buffer.out import Out, Placement
from torchrl_traj.buffer.out_form import with_batch
from torchrl_traj.kernels import plain
from torchrl_traj.kernels.jobs import Allocator, Draw, Lookahead, Outputs, Share
from torchrl_traj.keys import Keys, Path
from torchrl_traj.mixing.entries import Form, Origin, common_entries, stand_ins
from torchrl_traj.ring.read import Constant, Plan
from torchrl_traj.ring.ring import Ring
from torchrl_traj.ring.targets import goal_results
from torchrl_traj.tensors import (
    Assembly,
    Leaves,
    assemble,
    moved,
    take_apart_with_text,
    texts_of,
)


class Unread(NamedTuple):
    """Steps that a member has drawn but not read, so that they can be read into the mixed batch."""

    origin: Origin
    ring: Ring  # The member's store stays locked until the steps are read.
    plan: Plan  # how to read all entries of the member's own batch
    draw: Draw
    ahead: Lookahead  # the member's n-step settings at the time of the draw

    @property
    def rows(self) -> int:
        return self.draw.steps.shape[0]

    @property
    def signature(self) -> Hashable:
        """A cache key. Parts with equal signatures have the same ``form``."""
        return self.origin.position, self.plan, self.draw.steps.shape[1:]

    def form(self) -> Form:
        shape, table, kinds = self.draw.steps.shape[1:], self.ring.table, self.plan.kinds
        return Form(self.origin, shape, self.plan.request.sliced, table.device, kinds, table.groups)


class Finished:
    """A part that is already a batch, because its member does more than read, such as transform."""

    def __init__(self, origin: Origin, batch: TensorDictBase, strings: dict[int, str]) -> None:
        self.leaves, groups, _ = take_apart_with_text(batch, strings)
        self.origin, self.rows, rank = origin, len(batch), batch.ndim
        kinds = {path: (tuple(x.shape[rank:]), x.dtype) for path, x in self.leaves.items()}
        timed = rank > 1 and "time" in compat.dim_names(batch)
        device = batch.device or next(iter(self.leaves.values())).device
        self._form = Form(origin, batch.shape[1:], timed, device, kinds, groups)
        self.signature = (
            origin.position,
            batch.shape[1:],
            timed,
            device,
            *kinds.items(),
            *groups.items(),
        )

    def form(self) -> Form:
        return self._form


Part = Unread | Finished


class MergePlan:
    """A plan for merging parts into one batch. Calling it carries the plan out.

    It is built once for each combination of the parts' forms and the form of any ``out``.
    """

    def __init__(self, parts: Sequence[Part], out: Out | None, absent: Sequence[Keys]) -> None:
        """Plans the batch. ``absent`` has the ``Keys`` of each member that gives no row to it."""
        forms = [part.form() for part in parts]
        self._row_shape, self._timed = forms[0].row_shape, forms[0].timed
        self._device = next((x.device for x in forms if x.device.type != "cpu"), forms[0].device)
        wanted = () if out is None else out.form.kinds
        self._kinds, self._constants, self._implied = common_entries(forms, wanted)
        self._groups = {
            path: extra
            for path, extra in forms[0].groups.items()
            if all(form.groups.get(path) == extra for form in forms)
        }
        shape = torch.Size([sum(part.rows for part in parts), *self._row_shape])
        if out is not None:
            self._stand_in_for(absent, out)
            self._select(out, shape)
        # The kernels write the offsets and masks of goals into separate tensors, whose results must
        # come last.
        targets = next((x.plan.request.targets for x in parts if isinstance(x, Unread)), ())
        goal_paths = goal_results(targets)
        plain_paths = [path for path in self._kinds if path not in goal_paths]
        self._paths = plain_paths + goal_paths
        kinds = [self._kinds[path] for path in plain_paths]
        self._allocate = Allocator(kinds, len(targets), self._device)
        self._placement = None
        if out is not None and out.form.suits_kernels(self._kinds):
            self._placement = Placement(
                out.form, self._kinds, self._paths, len(targets), self._device
            )
        kept_paths = [path if path in self._kinds else None for path in self._paths]
        self._assembly = Assembly(kept_paths, self._groups)
        self._straight = [
            self._straight_read(part, constants, goal_paths)
            if isinstance(part, Unread) and not implied
            else None
            for part, constants, implied in zip(parts, self._constants, self._implied)
        ]

    def _stand_in_for(self, absent: Sequence[Keys], out: Out) -> None:
        """Gives default values to the entries of ``out`` that only an absent member would give.

        So an ``out`` with importance weights still fits when the prioritized member has no row.
        """
        for keys in absent:
            for path, value in stand_ins(keys).items():
                if path not in self._kinds and (kind := out.form.kinds.get(path)):
                    self._kinds[path] = kind.shape[1 + len(self._row_shape) :], kind.dtype
                    for constants in self._constants:
                        constants.append(Constant(path, *self._kinds[path], value))

    def _select(self, out: Out, shape: torch.Size) -> None:
        """Narrows the batch to the entries that ``out`` has. Raises if ``out`` does not fit."""
        given = with_batch(self._kinds, shape, self._device) | dict.fromkeys(texts_of(self._groups))
        self._kinds = {path: self._kinds[path] for path in out.fitted(given, shape)}
        self._constants = [[x for x in own if x.path in self._kinds] for own in self._constants]

    def _straight_read(
        self, part: Unread, constants: list[Constant], goal_paths: list[Path]
    ) -> tuple[Plan, list[int]] | None:
        """Plans a read of ``part`` straight into the batch, or returns None if that is impossible.

        The result is a plan that reads just the batch's entries, and the position of each of its
        results among the batch's tensors.
        """
        request = part.plan.request
        has_same_goals = goal_results(request.targets) in (goal_paths, [])
        is_alike = all(self._kinds.get(path, x) == x for path, x in part.plan.kinds.items())
        lacks_goals = not request.targets and not self._kinds.keys().isdisjoint(goal_paths)
        if part.ring.device != self._device or lacks_goals or not (has_same_goals and is_alike):
            return None
        request = request._replace(only=frozenset(self._kinds), constants=tuple(constants))
        plan = part.ring.plan(request)
        return plan, [self._paths.index(path) for path in plan.paths]

    def __call__(
        self,
        parts: Sequence[Part],
        generator: torch.Generator | None,
        strings: dict[int, str],
        out: Out | None,
    ) -> TensorDictBase:
        """Returns a batch with the rows of all parts, shuffled. It fills ``out``, if given."""
        shape, device = torch.Size([sum([x.rows for x in parts]), *self._row_shape]), self._device
        if out is not None and self._placement is not None:
            self._fill(self._placement.outputs(out.tensors), parts, generator, is_out=True)
            return out.data
        outputs = self._allocate(shape, False)
        self._fill(outputs, parts, generator, is_out=False)
        if strings:
            leaves = {p: x for p, x in zip(self._paths, outputs.results) if p in self._kinds}
            batch = assemble(leaves, self._groups, shape, device, self._timed, lambda _: strings)
        else:
            batch = self._assembly(outputs.results, shape, device, self._timed)
        return batch if out is None else out.copy_from(batch)

    def _fill(
        self,
        outputs: Outputs,
        parts: Sequence[Part],
        generator: torch.Generator | None,
        is_out: bool,
    ) -> None:
        """Writes the rows of each part to their shuffled places in ``outputs``.

        ``is_out`` says that the tensors are those of a user's ``out``, which must take no gradient.
        """
        count, device = sum([part.rows for part in parts]), self._device
        source = device if generator is None else generator.device
        order = moved(torch.randperm(count, generator=generator, device=source), device)
        results, *for_goals = outputs
        start, places = 0, None
        ways = zip(parts, self._straight, self._constants, self._implied)
        for part, straight, constants, implied in ways:
            if isinstance(part, Unread) and straight is not None:
                plan, positions = straight
                own = Outputs([results[position] for position in positions], *for_goals)
                plan.results(part.ring.head, part.draw, part.ahead, False, Share(own, order, start))
            else:
                places = order.argsort() if places is None else places
                leaves = _leaves_of(part)
                leaves = leaves | {flag.path: flag.values(leaves) for flag in implied}
                with torch.inference_mode() if is_out else nullcontext():
                    self._copy(leaves, constants, outputs, places[start : start + part.rows])
            start += part.rows

    def _copy(
        self, leaves: Leaves, constants: list[Constant], outputs: Outputs, rows: torch.Tensor
    ) -> None:
        """Copies a part's entries into ``rows`` of the batch, with constants for those it lacks."""
        values = {constant.path: constant.value for constant in constants}
        for path, whole in zip(self._paths, outputs.results):
            if path in values:
                whole.index_fill_(0, rows, values[path])
            elif path in self._kinds:
                x = moved(leaves[path], self._device).to(whole.dtype)
                # The ``index`` from a 1-D storage has no lane, so pair it with lane 0.
                if x.ndim < whole.ndim:
                    x = torch.stack([x, x * 0], -1)
                plain.indexable(whole).index_copy_(0, rows, plain.indexable(x))


def _leaves_of(part: Part) -> Leaves:
    """Returns a part's tensors by key, and reads them first if they are still unread."""
    if isinstance(part, Finished):
        return part.leaves
    return part.plan.leaves(part.ring.head, part.draw, part.ahead)
