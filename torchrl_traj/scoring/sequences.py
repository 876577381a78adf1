"""Scores steps with modules that have memory, by running them along each segment.

A *segment* is a run of linked steps in one lane (environment): an episode, or the part of one that
is stored. Each segment becomes one padded *row* of a module's input, and a *slot* is a position in
such a row. The modules get one *block* of rows by slots at a time. V' is the value of a step's next
observation. An *orphan* is a segment that cannot be scored, because the module needs the start of
its episode, which is not stored.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchrl_traj.kernels.recurrence import with_rank
from torchrl_traj.keys import BURN_IN_MASK, Path, show
from torchrl_traj.ring.ring import Ring, runs_of
from torchrl_traj.scoring.model import IS_INIT, Model
from torchrl_traj.scoring.probe import Probe, not_causal
from torchrl_traj.scoring.recurrent import is_transparent, transformers_in, within
from torchrl_traj.tensors import Leaves, moved

_STEPS_AT_ONCE = 4096


class Segments(NamedTuple):
    """Describes runs of steps that each lie in one lane. They are sorted longest first."""

    first: Tensor  # The number of each segment's first step.
    length: Tensor
    begins_episode: Tensor  # Whether its first step is the first of an episode.
    terminated: Tensor  # Whether its last step is terminated.

    def at(self, index: Tensor | slice) -> Segments:
        return Segments(*[x[index] for x in self])


class Order(NamedTuple):
    """Says how a ring's steps follow each other in time, or why they do not."""

    # A rollout's lanes are laid end to end as one lane. This is the length of each.
    steps_per_lane: int | None = None
    fault: ValueError | None = None  # The error to raise if the steps are needed as sequences.


class Timeline:
    """Says which steps follow each other for a module with memory.

    Burn-in steps are masked, but such a module must run over them, so they count as real here.
    """

    def __init__(self, ring: Ring, order: Order) -> None:
        if order.fault is not None:
            raise order.fault
        table = ring.table
        if table.has(BURN_IN_MASK) and "mask" in table.flag_paths:
            mask, burn_in = [
                table.leaves[path].bool().reshape(table.rows, table.lanes, -1)
                for path in (table.mask_path, BURN_IN_MASK)
            ]
            leaves = table.leaves | {table.mask_path: mask | burn_in}
            ring = Ring(table.variant(leaves, table.keys), ring.head)
        self._ring, self._steps_per_lane, self._links = ring, order.steps_per_lane, ring.links()
        self.real = ring.usable().view(ring.length, ring.lanes)

    def joined(self, over_lost_lives: bool) -> Tensor:
        """Returns, as ``[time, lanes]``, whether each real step is followed by another.

        With ``over_lost_lives``, a sequence continues past a done step that no reset followed.
        """
        link = self._links.goes_on if over_lost_lives else self._links.link
        link = link & self.real & self.real.roll(-1, 0)
        if self._steps_per_lane:
            link[self._steps_per_lane - 1 :: self._steps_per_lane] = False
        return link

    def segments(self, over_lost_lives: bool) -> Segments:
        lanes = self._ring.lanes
        first, length = runs_of(self.real, self.joined(over_lost_lives))
        begins = self._links.start.reshape(-1)[first]
        if self._steps_per_lane and "is_init" not in self._ring.table.flag_paths:
            begins |= first % self._steps_per_lane == 0
        terminated = self._links.terminated.reshape(-1)[first + (length - 1) * lanes]
        found = Segments(first, length, begins, terminated)
        return found.at(length.argsort(descending=True, stable=True))

    def never_ran(self, state: Path) -> bool:
        """Returns whether the stored ``state`` shows that its RNN did not run during collection.

        A running RNN leaves a nonzero state at every step that follows another. So it did not run
        if the state is all zeros at two such steps in a row, or at all of them.
        """
        ring = self._ring
        follows = self.joined(False).roll(1, 0).view(-1)
        blank = follows.clone()
        # A look at the first number of each state rules out nearly all steps cheaply.
        if state in ring.table.leaves:
            first = ring.table.leaves[state].view(ring.table.rows, ring.lanes, -1)[..., 0]
            blank &= ring.in_order(first).reshape(-1) == 0
        for steps in blank.nonzero().view(-1).split(_STEPS_AT_ONCE):
            blank[steps] = self._is_blank(state, steps)
        twice = blank[ring.lanes :] & blank[: -ring.lanes]
        return bool(twice.any() or (blank.any() and torch.equal(blank, follows)))

    def lacks_memory(self, state: Path, segments: Segments) -> Tensor:
        """Returns which segments begin mid-episode, with no stored state and no burn-in."""
        table, lacks = self._ring.table, ~segments.begins_episode
        if table.has(BURN_IN_MASK):
            return lacks & False
        if table.has(state):
            for at in lacks.nonzero().view(-1).split(_STEPS_AT_ONCE):
                lacks[at] = self._is_blank(state, segments.first[at])
        return lacks

    def _is_blank(self, state: Path, steps: Tensor) -> Tensor:
        """Returns whether the stored ``state`` is all zeros at each of ``steps``."""
        return ~self._ring.read(steps, [state])[state].unsqueeze(-1).flatten(1).bool().any(1)


_PADDING_SHARE = 0.1  # This share of a block may be padding.
_SLOTS_PER_CALL = (
    256  # One more call of a module costs about as much as this many slots of padding.
)
# When rows are split in time, a block takes few enough rows to have room for this many steps.
_NARROWEST = 32
_CPU_SLOTS = 16_384  # Larger blocks only push a module's activations out of the CPU's cache.


class Sequential:
    """Scores every segment with one model. Results are ``[ring.size, ...]``, in step order.

    A row holds one segment, and then its last step's next observation, which gives V'. If all of
    the model's memory is in its recurrent states, a row may be split in time, and continue from
    those states in the next block.
    """

    def __init__(
        self, model: Model, timeline: Timeline, chunk_size: int, stores_states: bool
    ) -> None:
        self._model, self._source, self._ring = model, model.source, model.source.ring
        self._chunk_size, table = chunk_size, self._ring.table
        self._transformers = [x for module in model.modules for x in transformers_in(module)]
        self._stored = {
            path: out for path, out in model.states.items() if stores_states and table.has(path)
        }
        self._results: Leaves = {}
        self._carried: Leaves = {}  # These are the last states of the previous block.
        segments = timeline.segments(over_lost_lives=bool(self._transformers))
        is_orphan = ~segments.begins_episode & bool(self._transformers)
        for state in model.states:
            is_orphan |= timeline.lacks_memory(state, segments)
        self._needs_whole_rows = bool(self._transformers) or not model.states
        if any(rnn.bidirectional for module in model.modules for rnn in within(module, nn.RNNBase)):
            raise not_causal()
        if not all(map(is_transparent, model.modules)) and not is_orphan.all():
            is_orphan |= self._probe_module(segments.at(~is_orphan)) & ~segments.begins_episode
        self.orphans = segments.at(is_orphan)
        segments = segments.at(~is_orphan)
        self._segments, self._slots = segments, segments.length + self._continued(segments)
        self._lasts = segments.first + (segments.length - 1) * self._ring.lanes
        self._lacking = self._source.lacks_next(model.next_inputs, self._lasts)

    def _probe_module(self, segments: Segments) -> bool:
        """Tests a user's own module, and returns True if it needs each episode from its start.

        It also decides whether rows may be split in time, and raises if the module is not causal.
        """
        model, longest = self._model, int((segments.length + self._continued(segments)).max())
        probe = Probe(model, self._run, longest, self._chunk_size)
        probe.check_causal()
        # A slice's burn-in takes the place of the start of its episode.
        lacks_starts = not (self._ring.table.has(BURN_IN_MASK) or segments.begins_episode.all())
        must_cut = not self._needs_whole_rows and (self._steps_singly or longest > self._chunk_size)
        has_more_memory = (lacks_starts or must_cut) and probe.has_memory_beside_states()
        self._needs_whole_rows |= has_more_memory or not must_cut
        # A random module gives different results when it is run in two pieces, even if its states
        # hold all of its memory.
        return lacks_starts and has_more_memory and not (model.states and probe.is_random())

    @property
    def _steps_singly(self) -> bool:
        """Whether the model must run one step at a time to yield a stored state at each step."""
        return bool(self._stored.keys() - self._model.unrolled_states)

    def _continued(self, segments: Segments) -> Tensor:
        """Returns whether each row needs one more slot, for its last step's V'.

        Raises if a row is then too long for a transformer.
        """
        needed = torch.full_like(segments.terminated, self._model.critic is not None)
        for part in self._transformers:
            most = part.transformer.max_seq_len
            # A terminated step does not use its V', so a row that is already full can omit it.
            needed &= ~(segments.terminated & (segments.length == most))
            if len(needed) and (longest := int((segments.length + needed).max())) > most:
                raise ValueError(
                    f"An episode, with its last next observation, has {longest} steps, but the "
                    f"transformer has max_seq_len={most}. Increase max_seq_len to at least "
                    f"{longest}."
                )
        return needed

    def scores(self) -> Leaves:
        """Returns the values, the log-probabilities and the new recurrent states to store.

        Values and log-probabilities are 0 at steps that lie in no scored segment.
        """
        model, ring = self._model, self._ring
        slots, order = [x.cpu().numpy() for x in self._slots.sort(descending=True, stable=True)]
        if not len(slots):  # Nothing can be scored, but the columns still need their shapes.
            step = int(self.orphans.first[0]) if len(self.orphans.first) else 0
            leaves = self._source.inputs(model.inputs, range(step, step + 1))
            leaves = {p: torch.ones_like(x) if p[-1] == IS_INIT else x for p, x in leaves.items()}
            self._allocate(model({p: x.unsqueeze(0).clone() for p, x in leaves.items()}, [1, 1]))
        else:
            rows = moved(torch.from_numpy(order), ring.device)
            for start, stop, time, width in self._blocks(slots):
                self._score(rows[start:stop], time, width)
        scores = {path: x[: ring.size] for path, x in self._results.items()}
        for path in [path for path in model.heads if path in scores]:
            value, last = scores[path], self._results[path][ring.size : -1]
            unknown = self._lacking | (self._slots == self._segments.length)
            last = value[self._lasts].where(with_rank(unknown, value.ndim), last)
            scores[model.heads[path]] = value.roll(-ring.lanes, 0).index_copy_(0, self._lasts, last)
        for path, out in self._stored.items():
            scores |= self._new_states(path, out, scores.pop(out))
        return scores

    def _blocks(self, slots: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
        """Yields each block as (first row, row after its last, first time, number of slots).

        ``slots`` has the length of each row, longest first.
        """
        model, size = self._model, self._chunk_size
        stepping, cuts = self._steps_singly, not self._needs_whole_rows
        if stepping and not cuts:
            raise ValueError(
                f"refresh cannot compute the stored state {show(next(iter(self._stored)))} at "
                "every step. It would have to run the module one step at a time, but the module "
                "has other memory too. Leave that state out of the data, or keep it in an "
                "LSTMModule or GRUModule directly inside a TensorDictSequential."
            )
        size = min(size, _CPU_SLOTS) if cuts and model.device.type == "cpu" else size
        start = 0
        while start < len(slots):
            if cuts:
                group = slots[start : start + max(size // (1 if stepping else _NARROWEST), 1)]
                time, count = 0, len(group)
                while going := int((group > time).sum()):
                    width = 1 if stepping else _width(group[:going] - time, size)
                    yield start, start + going, time, width
                    time += width
            else:
                longest = int(slots[start])
                padding = (longest - slots[start : start + max(size // longest, 1)]).cumsum()
                allowed = _SLOTS_PER_CALL + _PADDING_SHARE * longest * np.arange(
                    1, len(padding) + 1
                )
                count = int((padding <= allowed).sum())
                yield start, start + count, 0, longest
            start += count

    def _inputs(self, rows: Tensor, time: int, width: int) -> tuple[Leaves, Tensor]:
        """Returns a block's ``[rows, width]`` inputs, and each slot's index in ``_results``."""
        model, ring, segments = self._model, self._ring, self._segments.at(rows)
        times = torch.arange(time, time + width, device=ring.device)
        length = segments.length.unsqueeze(1)
        steps = segments.first.unsqueeze(1) + times.minimum(length - 1) * ring.lanes
        # ``unroll`` reads a state only at a row's first step.
        once = {p: x for p, x in model.inputs.items() if p in model.unrolled_states}
        each = {p: x for p, x in model.inputs.items() if p not in once}
        leaves = self._source.inputs(each, steps.view(-1))
        leaves = {path: x.unflatten(0, steps.shape) for path, x in leaves.items()}
        if not time:
            for path, x in self._source.inputs(once, steps[:, 0]).items():
                leaves[path] = x.unsqueeze(1).expand(-1, width, *x.shape[1:])
        beyond = times == length
        row, slot = (beyond & ~self._lacking[rows].unsqueeze(1)).nonzero().unbind(1)
        for path, x in self._source.inputs(model.next_inputs, steps[row, slot]).items():
            leaves[path][row, slot] = x.to(leaves[path]).view(len(x), *leaves[path].shape[2:])
        for path in [path for path in leaves if path[-1] == IS_INIT]:
            x = leaves[path].bool() & with_rank(times < length, leaves[path].ndim)
            if not time and (model.inputs[path] is None or len(path) == 1):
                x[:, 0] = with_rank(segments.begins_episode, x.ndim - 1)
            leaves[path] = x
        # A result holds the ring's steps, then each segment's last V', and then one element to
        # which all padding is written.
        places = steps.where(times < length, ring.size + len(self._lasts))
        return leaves, (rows.unsqueeze(1) + ring.size).where(beyond, places)

    def _run(self, leaves: Leaves, shape: Sequence[int], carried: Leaves) -> Leaves:
        """Runs the model, from the last states in ``carried`` if there was a previous block."""
        if carried:
            for path, out in self._model.states.items():
                x = carried[out][: shape[0], -1:]
                leaves[path] = x.expand(-1, shape[1], *x.shape[2:])
        found = self._model(leaves, shape, every_state=bool(self._stored))
        for out in self._model.states.values():
            if out not in found:
                raise KeyError(
                    f"The module wrote no {show(out)}, which is its next recurrent state. Keep "
                    "that key among its out_keys."
                )
        return found

    def _score(self, rows: Tensor, time: int, width: int) -> None:
        leaves, places = self._inputs(rows, time, width)
        found = self._run(leaves, places.shape, self._carried if time else {})
        self._carried = {out: found[out][:, -1:].clone() for out in self._model.states.values()}
        self._allocate(found)
        for path, result in self._results.items():
            result[places] = moved(found[path], result.device).to(result.dtype)

    def _allocate(self, found: Leaves) -> None:
        """Adds a tensor of zeros to ``_results`` for each new output that is to be kept."""
        size, unkept = self._ring.size + len(self._lasts) + 1, set(self._model.states.values())
        for path in found.keys() - (unkept - {*self._stored.values()}) - self._results.keys():
            x = found[path]
            self._results[path] = x.new_zeros(size, *x.shape[2:], device=self._ring.device)

    def _new_states(self, path: Path, out: Path, after: Tensor) -> Leaves:
        """Returns the state ``path`` before each step and, if it is stored, ``out`` after it.

        Steps that were not run keep their stored states. A segment's first step keeps the state
        before it.
        """
        ring, table = self._ring, self._ring.table
        ran = spanned(ring, self._segments)
        before = after.roll(ring.lanes, 0).to(table.template(path).dtype)
        kept = (~ran).index_fill_(0, self._segments.first, True).nonzero().view(-1)
        before[kept] = ring.read(kept, [path])[path].view(len(kept), *before.shape[1:])
        if not table.has(out):
            return {path: before}
        after, kept = after.to(table.template(out).dtype), (~ran).nonzero().view(-1)
        after[kept] = ring.read(kept, [out])[out].view(len(kept), *after.shape[1:])
        return {path: before, out: after}


def _width(slots: np.ndarray, size: int) -> int:
    """Returns the width of a block that has at most ``size`` slots and little padding.

    ``slots`` has the length of each row, longest first. The width is at least 1.
    """
    width = min(int(slots[0]), max(size // len(slots), 1))
    while (width - slots).clip(min=0).sum() > _SLOTS_PER_CALL + _PADDING_SHARE * width * len(slots):
        width = width * 3 // 4
    return width


def spanned(ring: Ring, segments: Segments) -> Tensor:
    """Returns, for each step of the ring, whether it lies in one of the segments."""
    edges = torch.zeros(ring.size + ring.lanes, dtype=torch.int8, device=ring.device)
    edges[segments.first] = 1
    edges[segments.first + segments.length * ring.lanes] -= 1
    return edges.view(-1, ring.lanes).cumsum(0, dtype=torch.int8)[:-1].view(-1).bool()
