# mypy: allow-untyped-defs
"""Computes returns and advantages on a GPU, as a parallel scan backwards in time.

Every estimator solves ``x[t] = b[t] + a[t] * x[t + 1]``; ``kernels/recurrence.py`` gives each one's
``a`` and ``b``. So a step is a *map* ``x -> b + a * x``, and maps can be composed in any grouping.

A thread takes four consecutive steps, a *quad*, and solves them in its registers. Only whole quads
are scanned across threads. They are ordered newest first, so that the scan runs forwards. The steps
within a quad are in time order, so that in aligned rows a quad is one vector load. A value at the
four steps is a tuple of four ``[LANES, QUADS]`` tiles.

Triton reads annotations as kernel types, so in the kernels only constants and scalars have one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from torchrl_traj.kernels import plain, recurrence
from torchrl_traj.kernels.backends import capturing
from torchrl_traj.kernels.gpu import trust
from torchrl_traj.kernels.gpu.launch import Launch
from torchrl_traj.kernels.recurrence import NAMES, RESULTS, Dense, Operand, Problem, Solver

RETURNS = tl.constexpr(recurrence.RETURNS)
GAE = tl.constexpr(recurrence.GAE)
VTRACE = tl.constexpr(recurrence.VTRACE)
UNWEIGHTED = tl.constexpr(recurrence.UNWEIGHTED)
RETRACE = tl.constexpr(recurrence.RETRACE)
# This stands for the factor ``a`` at a missing link. Multiplying by 0 would let NaN through.
CUT = tl.constexpr(float("-inf"))


@triton.jit
def _apply(a, b, later):
    """Returns ``b + a * later``, or just ``b`` where the link is missing."""
    return b + tl.where(a != CUT, a * later, 0.0)


@triton.jit
def _compose(later_a, later_b, a, b):
    """Returns the map ``(a, b)`` of a run of steps that is followed by a later run."""
    return tl.where((a != CUT) & (later_a != CUT), a * later_a, CUT), _apply(a, b, later_b)


@triton.jit
def _compose_both(later_a, later_b, unused_a, unused_b, a, b, after_a, after_b):
    """Composes two maps for a run of quads: one with its oldest quad, and one without it."""
    a, b = _compose(later_a, later_b, a, b)
    after_a, after_b = _compose(later_a, later_b, after_a, after_b)
    return a, b, after_a, after_b


@triton.jit
def _pick(tile, wanted):
    """Returns each lane's value in the one column of ``tile`` where ``wanted`` is True."""
    return tl.sum(tl.where(wanted, tile, 0.0), 1, keep_dims=True)


@triton.jit
def _load(source, place, absent, ROWS: tl.constexpr):
    """Loads an operand at the four steps of each quad. An operand of None gives ``absent``."""
    at, hop, inside, row_at, row_inside = place
    if source is None:
        return absent, absent, absent, absent
    elif ROWS:
        row = tl.load(source + row_at, mask=row_inside, other=0)
        even, odd = tl.split(tl.reshape(row, (at.shape[0], at.shape[1], 2, 2)))
        x0, x2 = tl.split(even)
        x1, x3 = tl.split(odd)
        return x0, x1, x2, x3
    else:
        return (
            tl.load(source + at, mask=inside[0], other=0),
            tl.load(source + at + hop, mask=inside[1], other=0),
            tl.load(source + at + 2 * hop, mask=inside[2], other=0),
            tl.load(source + at + 3 * hop, mask=inside[3], other=0),
        )


@triton.jit
def _store(target, place, x, ROWS: tl.constexpr):
    """Stores a result at the four steps of each quad."""
    at, hop, inside, row_at, row_inside = place
    if ROWS:
        row = tl.join(tl.join(x[0], x[2]), tl.join(x[1], x[3]))
        tl.store(target + row_at, tl.reshape(row, row_at.shape), mask=row_inside)
    else:
        for j in tl.static_range(4):
            tl.store(target + at + j * hop, x[j], mask=inside[j])


@triton.jit
def _step(operands, real, caps, J: tl.constexpr, KIND: tl.constexpr, WEIGHTED: tl.constexpr):
    """Returns ``a`` and ``b`` for step ``J`` of each quad, and the terms that ``_results`` needs.

    Those terms are the one-step target, the value, ``gamma * lmbda`` and the clipped ratio.
    """
    reward, value, next_value, done, terminated, rho, gamma, lmbda = operands
    dtype = caps[0].dtype
    ended = terminated[J] != 0
    link = real[J] & real[J + 1] & ~ended & (done[J] == 0)
    unused = ended
    if KIND == RETURNS:
        unused = ended | link
    decay, baseline = gamma[J].to(dtype), value[J].to(dtype)
    target = reward[J].to(dtype) + decay * tl.where(unused, 0.0, next_value[J].to(dtype))
    decay = tl.where(link, decay * lmbda[J].to(dtype), CUT)
    a, b, weight = decay, target - baseline, rho[J].to(dtype)
    if WEIGHTED:
        a = tl.where(link, a * tl.where(weight > caps[1], caps[1], weight), CUT)
        weight = tl.where(weight > caps[0], caps[0], weight)
        b = b * weight
        if KIND == RETURNS:
            b = b + baseline
    return a, tl.where(real[J], b, 0.0), (target, baseline, decay, weight)


@triton.jit
def _results(step, real, later, KIND: tl.constexpr):
    """Returns a step's ``x`` and the estimator's two results, given ``x`` at the next step."""
    target, baseline, decay, weight = step[2]
    x = _apply(step[0], step[1], later)
    first = x
    if KIND >= VTRACE:
        first = _apply(decay, target, later)
        if KIND == VTRACE:
            first = weight * (first - baseline)
        elif KIND == UNWEIGHTED:
            first -= baseline
    return x, tl.where(real, first, 0.0), tl.where(real, x + baseline, 0.0)


@triton.jit(do_not_specialize=["lanes", "steps", "inner", "tiles_per_chunk"])
def scan(
    reward,
    value,
    next_value,
    done,
    terminated,
    rho,
    mask,
    gamma,
    lmbda,
    first,
    second,
    summaries,
    fixed_gamma: tl.float64,
    fixed_lmbda: tl.float64,
    rho_max: tl.float64,
    c_max: tl.float64,
    lanes,
    steps,
    inner,
    tiles_per_chunk,
    KIND: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALIGNED: tl.constexpr,
    WIDE: tl.constexpr,
    LANES: tl.constexpr,
    QUADS: tl.constexpr,
    LOOPS: tl.constexpr,
    SUMMARIZE: tl.constexpr,
    CHUNKS: tl.constexpr,
):
    """Solves the recurrence. Each block takes one chunk of time for a few lanes.

    A block works through its chunk one tile at a time, newest tile first. With several chunks, the
    kernel runs twice. The first run (``SUMMARIZE``) reduces each chunk to one map. The second
    starts each chunk from the maps of the newer chunks.

    ``LAYOUT`` is "rows" for ``[lanes, steps]``, "columns" for ``[steps, lanes]``, or "mixed" for
    ``[outer, steps, inner]``. ``ALIGNED`` says that the innermost size is a multiple of 4, ``WIDE``
    that offsets need 64 bits, and ``LOOPS`` that a chunk has more than one tile.
    """
    ROWS: tl.constexpr = LAYOUT == "rows"
    zero = tl.zeros((LANES, QUADS), first.dtype.element_ty)
    caps = tl.full((), rho_max, zero.dtype), tl.full((), c_max, zero.dtype)
    block, chunk = tl.program_id(0), tl.program_id(1)
    if WIDE:
        block, steps, inner = block.to(tl.int64), steps.to(tl.int64), inner.to(tl.int64)
    # These sizes are already multiples of 4. Rounding them shows the compiler the alignment.
    if ALIGNED and ROWS:
        steps = steps // 4 * 4
    elif ALIGNED:
        lanes, inner = lanes // 4 * 4, inner // 4 * 4
    lane = block * LANES + tl.arange(0, LANES)[:, None]
    in_lanes = lane < lanes
    if LAYOUT == "rows":
        origin, hop = lane * steps, 1
    elif LAYOUT == "columns":
        origin, hop = lane, inner
    else:
        origin, hop = lane // inner * (steps * inner) + lane % inner, inner
    quad = tl.arange(0, QUADS)[None, :]
    # The order in which a row of a tile is loaded: newest quad first, but each quad in time order.
    order = tl.arange(0, 4 * QUADS) ^ (4 * QUADS - 4)
    order = tl.max_contiguous(tl.multiple_of(order, 4), 4)[None, :]

    carry = tl.zeros((LANES, 1), zero.dtype)
    carry_a = carry + 1
    if CHUNKS > 1:
        newer = tl.arange(0, CHUNKS)[None, :]
        summary = summaries + (lane * tl.num_programs(1) + newer) * 2
        known = in_lanes & (newer < chunk)
        maps = tl.load(summary, mask=known, other=0), tl.load(summary + 1, mask=known, other=0)
        carry = _pick(tl.associative_scan(maps, 1, _compose)[1], newer == chunk - 1)

    for tile in range(tiles_per_chunk if LOOPS else 1):
        start = ((tl.num_programs(1) - chunk) * tiles_per_chunk - 1 - tile) * (4 * QUADS)
        t = start + (QUADS - 1 - quad) * 4
        inside = (
            in_lanes & (t < steps),
            in_lanes & (t + 1 < steps),
            in_lanes & (t + 2 < steps),
            in_lanes & (t + 3 < steps),
        )
        at = origin + t * hop
        place = at, hop, inside, origin + (start + order), in_lanes & (start + order < steps)
        operands = (
            _load(reward, place, zero, ROWS),
            _load(value, place, zero, ROWS),
            _load(next_value, place, zero, ROWS),
            _load(done, place, zero, ROWS),
            _load(terminated, place, zero, ROWS),
            _load(rho, place, zero, ROWS),
            _load(gamma, place, zero + tl.full((), fixed_gamma, zero.dtype), ROWS),
            _load(lmbda, place, zero + tl.full((), fixed_lmbda, zero.dtype), ROWS),
        )
        # Only returns must know whether the step after a quad is masked: for the other kinds, its
        # x of 0 has the effect of a missing link.
        beyond = in_lanes & (t + 4 < steps)
        if mask is not None and KIND == RETURNS:
            beyond = tl.load(mask + at + 4 * hop, mask=beyond, other=0) != 0
        real = inside[0], inside[1], inside[2], inside[3], beyond
        if mask is not None:
            flags = _load(mask, place, zero, ROWS)
            real = flags[0] != 0, flags[1] != 0, flags[2] != 0, flags[3] != 0, beyond

        s0 = _step(operands, real, caps, 0, KIND, rho is not None)
        s1 = _step(operands, real, caps, 1, KIND, rho is not None)
        s2 = _step(operands, real, caps, 2, KIND, rho is not None)
        s3 = _step(operands, real, caps, 3, KIND, rho is not None)
        a, b = _compose(s3[0], s3[1], s2[0], s2[1])
        a, b = _compose(a, b, s1[0], s1[1])
        a, b = _compose(a, b, s0[0], s0[1])
        a, b, after_a, after_b = tl.associative_scan((a, b, zero + 1, zero), 1, _compose_both)
        if SUMMARIZE:
            oldest = quad == QUADS - 1
            carry_a, carry = _compose(carry_a, carry, _pick(a, oldest), _pick(b, oldest))
        else:
            r3 = _results(s3, real[3], _apply(after_a, after_b, carry), KIND)
            r2 = _results(s2, real[2], r3[0], KIND)
            r1 = _results(s1, real[1], r2[0], KIND)
            r0 = _results(s0, real[0], r1[0], KIND)
            _store(first, place, (r0[1], r1[1], r2[1], r3[1]), ROWS)
            if second is not None:
                _store(second, place, (r0[2], r1[2], r2[2], r3[2]), ROWS)
            if LOOPS:
                carry = _pick(r0[0], quad == QUADS - 1)

    if SUMMARIZE:
        own = summaries + (lane * tl.num_programs(1) + chunk) * 2
        tl.store(own, carry_a, mask=in_lanes)
        tl.store(own + 1, carry, mask=in_lanes)


# The probability that each flag is True in the test input that ``scans`` makes.
_FLAG_PROBABILITIES = {"done": 0.05, "terminated": 0.02, "mask": 0.95}


class Tiling(NamedTuple):
    """The size of a block's tile, in lanes by steps, and the number of chunks along time."""

    lanes: int
    steps: int
    chunks: int


def tiling(lanes: int, steps: int, rows: bool) -> Tiling:
    """Chooses tiles of up to 1,024 steps, and splits time into chunks if there are few lanes.

    That tile size, with 4 warps, suited a prototype of this scan on an H200.
    """
    length = max(next_power_of_2(steps), 4)
    width = min(length, 1024 if rows else 1024 // min(next_power_of_2(lanes), 8))
    height = min(1024 // width, next_power_of_2(lanes))
    tiles = cdiv(steps, width)
    chunks = min(512 // cdiv(lanes, height), 256, tiles) if tiles >= 8 else 1
    return Tiling(height, width, max(chunks, 1))


class Variant(NamedTuple):
    """Everything that the kernel's compilation depends on. ``scan`` explains the names."""

    kind: int
    dtype: torch.dtype
    operands: tuple[torch.dtype | None, ...]  # None if an operand is absent or a Python number
    layout: str
    aligned: bool
    wide: bool
    tile: Tiling  # Its number of chunks is rounded up to a power of two.
    loops: bool


def solver(problem: Problem, operands: Sequence[Operand]) -> Solver:
    """Returns a function that solves ``problem`` for operands that are laid out like these.

    The tile and the grid are chosen here, so that later calls need not choose them again.
    """
    assert isinstance(operands[0], Tensor)
    dense = Dense(operands[0], problem.shape, problem.time_dim)
    lanes, rows = dense.outer * dense.inner, dense.inner == 1
    tile = tiling(lanes, dense.steps, rows)
    tiles_per_chunk, chunks = _sharing(dense.steps, tile)
    variant = Variant(
        kind=problem.kind,
        dtype=problem.dtype,
        operands=tuple(x.dtype if isinstance(x, Tensor) else None for x in operands),
        layout="rows" if rows else "columns" if dense.outer == 1 else "mixed",
        aligned=not (dense.steps if rows else dense.inner) % 4,
        wide=dense.size >= 1 << 30,
        tile=tile._replace(chunks=next_power_of_2(chunks)),
        loops=tiles_per_chunk > 1,
    )
    if not capturing(dense.device):
        trust.check(scans, _solver_of, _plain_solver, dense.device, variant)
    return _Solver(dense, operands, variant, tile)


def _sharing(steps: int, tile: Tiling) -> tuple[int, int]:
    """Returns the number of tiles in each chunk of time, and the resulting number of chunks."""
    tiles = cdiv(steps, tile.steps)
    tiles_per_chunk = cdiv(tiles, tile.chunks)
    return tiles_per_chunk, cdiv(tiles, tiles_per_chunk)


class _Solver:
    """Launches ``scan`` for one shape and layout. Operands in another layout are copied first."""

    def __init__(
        self, dense: Dense, operands: Sequence[Operand], variant: Variant, tile: Tiling
    ) -> None:
        self._dense, self._dtype, self._two = dense, variant.dtype, RESULTS[variant.kind] == 2
        self._copied = [
            at for at, x in enumerate(operands) if isinstance(x, Tensor) and not dense.holds(x)
        ]
        lanes = dense.outer * dense.inner
        tiles_per_chunk, chunks = _sharing(dense.steps, tile)
        self._grid = cdiv(lanes, tile.lanes), chunks
        launch = partial(
            Launch,
            scan,
            dense.device,
            aligned=True,
            lanes=lanes,
            steps=dense.steps,
            inner=dense.inner,
            tiles_per_chunk=tiles_per_chunk,
            KIND=variant.kind,
            LAYOUT=variant.layout,
            ALIGNED=variant.aligned,
            WIDE=variant.wide,
            LANES=tile.lanes,
            QUADS=tile.steps // 4,
            LOOPS=variant.loops,
        )
        self._summaries = lanes * chunks * 2 if chunks > 1 else 0
        self._launches = [launch(SUMMARIZE=True, CHUNKS=1)] if self._summaries else []
        self._launches.append(launch(SUMMARIZE=False, CHUNKS=variant.tile.chunks))

    def __call__(self, operands: Sequence[Operand], rho_max: float, c_max: float) -> list[Tensor]:
        tensors = [x if isinstance(x, Tensor) else None for x in operands]
        *_, gamma, lmbda = [x if type(x) is float else 1.0 for x in operands]
        for at in self._copied:
            x = operands[at]
            assert isinstance(x, Tensor)
            tensors[at] = self._dense.copy(x, x.dtype)
        first = self._dense.empty(self._dtype)
        second = torch.empty_like(first) if self._two else None
        tensors += first, second, first.new_empty(self._summaries) if self._summaries else None
        for launch in self._launches:
            launch(self._grid, *tensors, gamma, lmbda, rho_max, c_max)
        return [first] if second is None else [first, second]


def _solver_of(problem: Problem, operands: Sequence[Operand], variant: Variant) -> Solver:
    """Returns a solver that uses exactly this variant, for ``trust.check`` to test."""
    assert isinstance(operands[0], Tensor)
    dense = Dense(operands[0], problem.shape, problem.time_dim)
    return _Solver(dense, operands, variant, variant.tile)


def _plain_solver(problem: Problem, operands: Sequence[Operand], variant: Variant) -> Solver:
    """Returns the PyTorch solver that ``trust.check`` uses as the reference."""
    return partial(plain.solve, problem)


def scans(make: Callable[..., Solver], device: torch.device, variant: Variant) -> list[Tensor]:
    """The trial for ``trust.check``: solves the smallest problem that takes every code path."""
    tile, rng = variant.tile, torch.Generator().manual_seed(0)
    lanes = max(tile.lanes, 4) if variant.layout != "rows" else tile.lanes
    steps = tile.steps * tile.chunks * (1 + variant.loops) - (not variant.aligned)
    shapes = {"rows": (lanes, steps), "columns": (steps, lanes), "mixed": (2, steps, lanes)}
    shape = shapes[variant.layout]
    operands: list[Operand] = []
    for name, dtype in zip(NAMES, variant.operands):
        x = torch.rand(shape, generator=rng, device="cpu")
        x = x < _FLAG_PROBABILITIES[name] if name in _FLAG_PROBABILITIES else x
        number = 0.9 if name in ("gamma", "lmbda") else None
        operands.append(number if dtype is None else x.to(device, dtype))
    problem = Problem(variant.kind, int(variant.layout != "columns"), shape, variant.dtype)
    solve = make(problem, operands, variant)
    return [*solve(operands, 0.5, 0.7), *solve(operands, 1.0, 1.0)]
