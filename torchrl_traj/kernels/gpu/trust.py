"""Tests each Triton kernel on a tiny input before its first use, mostly against plain PyTorch.

This catches a GPU or a Triton release on which a kernel gives wrong results. A *trial* is a
function that builds a kernel's callable with ``make``, runs it, and returns tensors to check. Every
trial runs it twice, because only the second launch takes the direct path in ``Launch``. A
*candidate* is a slice that may be drawn.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from torchrl_traj.kernels import plain
from torchrl_traj.kernels.jobs import (
    KEPT_GOALS,
    NEW_GOALS,
    VALID_STEPS,
    AgeUpdater,
    Comparer,
    Copy,
    Draw,
    Drawer,
    Lookahead,
    PoolWriter,
    Reader,
    Reading,
    Results,
    Route,
    Share,
    Slicer,
    Take,
    Writer,
)
from torchrl_traj.kernels.operands import (
    LEARNING,
    SCALE_UNIT,
    START,
    WHOLE,
    Ages,
    DrawProbabilities,
    GoalSpec,
    Head,
    LoggedIndices,
    ObservationPair,
    Pool,
    Rule,
    Seam,
    Slicing,
    StepPriorities,
    SumTree,
    TreeKernels,
    Update,
    Weighting,
)

_CPU = torch.device("cpu")
_ROWS, _LANES = 8, 2
_HEAD = Head(oldest=5, length=7, reach=1)


@functools.cache
def check(
    trial: Callable[..., Sequence[Tensor]],
    make: Hashable,
    reference: Hashable | None,
    device: torch.device,
    *details: Hashable,
) -> None:
    """Runs a trial, and raises ``RuntimeError`` if its results are wrong. A success is cached.

    Args:
        trial: the function to call as ``trial(make, device, *details)``.
        make: builds the callable under test.
        reference: replaces ``make`` in a second run on the CPU, which must give the same results.
            If it is None, the trial's results must all be True.
        device: the device to test.
        details: further arguments of the trial.
    """
    found = [x.cpu() for x in trial(make, device, *details)]
    if reference is None:
        right = all(x.all() for x in found)
    else:
        pairs = zip(found, trial(reference, _CPU, *details), strict=True)
        right = all(torch.allclose(x.double(), y.double(), 1e-4, 1e-4) for x, y in pairs)
    if not right:
        raise RuntimeError(
            f"The Triton kernel for {trial.__name__} gives wrong results on a test input."
        )


def trial_slicing(slicing: Slicing) -> Slicing:
    """Returns a slicing that uses the same compiled kernels, but fits the trials' tiny ring."""
    return slicing._replace(length=min(slicing.length, 3), burn_in=1)


def _flags(device: torch.device) -> Rule:
    """Returns the flags of the test ring, with episode ends, padding and a change of id."""
    cells = torch.arange(_ROWS * _LANES, device=device).unsqueeze(1)
    return Rule({"done": cells % 7 == 3, "mask": cells != 12, "traj_ids": cells // 15})


def _blank(device: torch.device) -> Ages:
    """Returns ages and marks that are all 0."""
    age = torch.zeros(_ROWS * _LANES, dtype=torch.int32, device=device)
    return Ages(_ROWS, _LANES, age, age.to(torch.uint8), age)


def _ages(device: torch.device, cross: bool = False) -> Ages:
    """Returns the ages of the test ring, computed in plain PyTorch."""
    made = _blank(device)
    plain.make_ages(_flags(device), made, _HEAD.oldest, _HEAD.length, False, 0, START)
    if cross:
        made = made._replace(chain=made.age.long())
        plain.make_chain(made, _HEAD.oldest, _HEAD.length)
    return made


def _numbers(device: torch.device) -> Tensor:
    """Returns a ``[cells, 4]`` column of distinct floats. Each entry is one 16-byte load."""
    return torch.arange(_ROWS * _LANES * 4, dtype=torch.float32, device=device).view(-1, 4)


def _valid_candidates(held: Ages, slicing: Slicing) -> Tensor:
    """Lists every valid candidate of the test ring, using plain PyTorch."""
    found, length = (
        plain.all_candidates(held, slicing._replace(by_segment=False), _HEAD),
        slicing.length,
    )
    cropped = [found.openings * length + overhang for overhang in range(1, length)]
    return torch.cat([found.anchors * length, *cropped])


def ages(make: Callable[[Rule, Ages], AgeUpdater], device: torch.device) -> list[Tensor]:
    """Computes ages for two writes, of which the second does not continue the first."""
    made = _blank(device)
    age_updater = make(_flags(device), made)
    age_updater(5, 4, False, 0, START)
    seam = Seam(torch.ones(_LANES, dtype=torch.bool, device=device), made.age.new_zeros(2).long())
    age_updater(1, 3, True, 0, 0, seam)
    return [made.age, made.marks, seam.tally]


def comparisons(
    make: Callable[[list[ObservationPair], Ages], Comparer], device: torch.device
) -> list[Tensor]:
    """Compares two rows with the rows before them, on observations with jumps and a NaN."""
    own = _numbers(device)
    own[2, 0] = torch.nan
    following = own.roll(-_LANES, 0)
    following[1, 3] = following[14, 0] = 0.5
    compare = make([ObservationPair(own, following)], _blank(device))
    return [compare(row).clone() for row in (0, 1)]


def draws(
    make: Callable[[Ages, Slicing], Drawer], device: torch.device, slicing: Slicing
) -> list[Tensor]:
    """Draws candidates, and returns whether each is valid."""
    held = _ages(device, slicing.cross)
    drawer, valid = make(held, slicing), _valid_candidates(held, slicing)
    drawn = [drawer(_HEAD, 2, torch.Generator().manual_seed(seed)) for seed in range(2)]
    return [torch.tensor(False) if x is None else torch.isin(x, valid) for x in drawn]


def slices(
    make: Callable[[Ages, Slicing], Slicer], device: torch.device, slicing: Slicing
) -> list[Tensor]:
    """Returns the steps and roles of every valid candidate."""
    held = _ages(device, slicing.cross)
    slicer = make(held, slicing)
    return [x for part in _valid_candidates(held, slicing).chunk(2) for x in slicer(_HEAD, part)]


def picks(
    make: Callable[[Ages, Slicing], TreeKernels], device: torch.device, slicing: Slicing
) -> list[Tensor]:
    """Updates priorities by serial number and by (row, lane), and draws after each update."""
    kernels, cells = make(_ages(device, slicing.cross), slicing), _ROWS * _LANES
    values = _numbers(device).view(-1)[: cells + 1] + 1
    priorities = StepPriorities(values, values[-2].clone(), unfilled=_HEAD.length - 1)
    weighting = Weighting(0.5, 0.75, priorities, SumTree(cells, device))
    log = LoggedIndices(torch.zeros(4, dtype=torch.int64, device=device), start=3, size=3)
    errors = _numbers(device)[:3] / 8
    results: list[Tensor] = []
    uniforms = torch.arange(1, 17, dtype=torch.float64, device=device).view(2, 2, 4) * 0.618 % 1
    for steps, some in zip(([3, 99, 3], [[6, 0], [0, 1], [0, 2]]), uniforms):
        update = Update(torch.tensor(steps, device=device), None, errors, 0.25)
        kernels.fill(_HEAD, priorities)
        kernels.update(_HEAD, update, priorities, log)
        kernels.update_tree(_HEAD, weighting, log, [(0, 2), (2, _ROWS)])
        candidates, probabilities = kernels.pick(_HEAD, weighting, some, 1.0)
        results += candidates, probabilities.weights(candidates.shape)
    return [weighting.tree.numbers, values[:-1], priorities.greatest, *results]


def reads(
    make: Callable[[Ages, Reading], Reader], device: torch.device, sliced: bool, goals: bool
) -> list[Tensor]:
    """Reads along several kinds of route, with n-step sums, weights and, if asked, goals."""
    x = _numbers(device)
    x[2, 1] = torch.inf
    takes = [
        Take((2, 4), x, Route(first=-1, times=2)),
        Take((2, 4), x, Route(times=2, at_end=True), following=-x),
        Take((2, 4), x, Route(first=-2, times=2, repeat=True, offsets=(1, -2))),
        Take((), x[:, 0].to(torch.uint8), Route(serves=VALID_STEPS)),
    ]
    notes = {"place": (2,), "taken": (), "valid": (), "total": (4,), "weight": ()}
    goal_specs, seed = [], None
    if goals:
        shares = [WHOLE // 6 * parts for parts in range(1, 6)]
        goal_specs = [GoalSpec(*shares)._replace(scale=2 * SCALE_UNIT, has_next=1)]
        goal_specs += [GoalSpec(final=WHOLE, episode=WHOLE, steps=2, before=0)]
        kept, seed = Take((4,), x + 0.5, Route(serves=KEPT_GOALS)), torch.tensor([7], device=device)
        takes.append(Take((4,), x, Route(serves=NEW_GOALS), following=-x, kept=kept))
    reading = Reading(takes, notes, x, not sliced, sliced, goal_specs)
    reader, results = make(_ages(device), reading), []
    for steps in torch.arange(12, device=device).view(2, -1, _LANES).mT.contiguous():
        roles = (steps // 2 % 2).to(torch.uint8) * LEARNING if sliced else None
        chances = steps.double().sum(-1) + 1 if sliced else steps.double().view(-1) + 1
        draw = Draw(steps, roles, DrawProbabilities(chances, chances, 0.5), seed=seed)
        outputs = Results(reading, device).allocate(steps.shape, False)
        if goals:  # The last goal's offset and mask go to tensors of their own, as under ``out=``.
            *others, offset, mask, is_kept = outputs.results
            offset, mask = torch.zeros_like(offset), torch.zeros_like(mask)
            addresses = torch.tensor([0, 0, offset.data_ptr(), mask.data_ptr()], device=device)
            moved = [*others, offset, mask, is_kept]
            outputs = outputs._replace(results=moved, goal_addresses=addresses)
        results += reader(_HEAD, draw, Lookahead(3, 0.5), False, Share(outputs))
    return results


def writes(make: Callable[[int, int, list[Copy]], Writer], device: torch.device) -> list[Tensor]:
    """Writes two columns, once across the end of the ring and once within it."""
    columns = [_numbers(device), _numbers(device)[:, 0].to(torch.uint8)]
    sources = [x.flip(0)[:6] for x in columns]
    copies = [Copy(x, time_stride=x[0].numel(), lane_stride=3 * x[0].numel()) for x in columns]
    writer = make(_ROWS, _LANES, copies)
    index = torch.zeros(4 * _LANES, 2, dtype=torch.int64, device=device)
    writer(sources, row=6, steps=3, index=index[: 3 * _LANES])
    writer(sources, row=2, steps=1, index=index[3 * _LANES :])
    return [index, *columns]


def keeps(make: Callable[[torch.device], PoolWriter], device: torch.device) -> list[Tensor]:
    """Writes the next entries of three rows from row 6 on, and returns checks of the pool.

    Only the next entry of cell 13 differs from the following step's own entry.
    """
    x, pool_writer = _numbers(device), make(device)
    results: list[Tensor] = []
    nexts = x[[14, 15, 0, 1, 2, 3]]
    nexts[1] += 1
    for _ in range(2):
        entry_ids = torch.zeros(_ROWS * _LANES, dtype=torch.int64, device=device)
        pool, counter = Pool(entry_ids, x.new_zeros(6, 4), _LANES), entry_ids.new_zeros(1)
        pool_writer(Copy(x, time_stride=8, lane_stride=4), nexts, pool, counter, 6, 3, False, 0)
        results += pool.entries[2:5] == nexts[[4, 5, 1]], entry_ids[13] == 1, counter == 1
    return results
