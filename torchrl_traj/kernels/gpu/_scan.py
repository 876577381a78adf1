"""The estimators on CUDA: picks a tile and a grid once for each kind of call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from torchrl_traj.kernels import plain
from torchrl_traj.kernels._backends import capturing
from torchrl_traj.kernels._recurrence import (
    NAMES,
    RESULTS,
    Dense,
    Operand,
    Problem,
    Ratio,
    Solver,
)
from torchrl_traj.kernels.gpu import _scan_kernels, _trust
from torchrl_traj.kernels.gpu._launch import Launch, grid_for

_RATIO_BLOCK = 1024
_CHANCES = {"done": 0.05, "terminated": 0.02, "mask": 0.95}  # that a flag of a trial is set


class Tiling(NamedTuple):
    """A block's tile, in lanes by steps; and how many blocks share a lane's time."""

    lanes: int
    steps: int
    chunks: int


def tiling(lanes: int, steps: int, rows: bool) -> Tiling:
    """Tiles of 1,024 steps, which with 4 warps suited a prototype of this scan on an H200."""
    length = max(next_power_of_2(steps), 4)
    width = min(length, 1024 if rows else 1024 // min(next_power_of_2(lanes), 8))
    height = min(1024 // width, next_power_of_2(lanes))
    tiles = cdiv(steps, width)
    chunks = min(512 // cdiv(lanes, height), 256, tiles) if tiles >= 8 else 1
    return Tiling(height, width, max(chunks, 1))


class Variant(NamedTuple):
    """All that the kernel's compilation depends on. ``_scan_kernels.scan`` explains the names."""

    kind: int
    dtype: torch.dtype
    operands: tuple[torch.dtype | None, ...]  # None for a number too
    layout: str
    aligned: bool
    wide: bool
    tile: Tiling  # with a power of two for its chunks
    loops: bool


def solver(problem: Problem, operands: Sequence[Operand]) -> Solver:
    """A function that solves ``problem`` for operands laid out like these."""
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
        _trust.check(scans, _solver_of, _plain_solver, dense.device, variant)
    return _Solver(dense, operands, variant, tile)


def _sharing(steps: int, tile: Tiling) -> tuple[int, int]:
    """How many tiles each chunk of time has, and how many chunks that makes."""
    tiles = cdiv(steps, tile.steps)
    tiles_per_chunk = cdiv(tiles, tile.chunks)
    return tiles_per_chunk, cdiv(tiles, tiles_per_chunk)


class _Solver:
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
            Launch, _scan_kernels.scan, dense.device, aligned=True,
            lanes=lanes, steps=dense.steps, inner=dense.inner, tiles_per_chunk=tiles_per_chunk,
            KIND=variant.kind, LAYOUT=variant.layout, ALIGNED=variant.aligned, WIDE=variant.wide,
            LANES=tile.lanes, QUADS=tile.steps // 4, LOOPS=variant.loops,
        )  # fmt: skip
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


def ratio_solver(example: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Ratio:
    """A function that gives the importance ratio, laid out like ``example``."""
    if not capturing(example.device):
        size = 16 + math.prod(shape) % 16  # Triton compiles anew for a multiple of 16.
        details = size, example.dtype, dtype
        _trust.check(ratios, _ratio, plain.ratio_solver, example.device, *details)
    return _ratio(example, shape, dtype)


def _ratio(example: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Ratio:
    dense = Dense(example, shape)
    grid = grid_for(dense.size, _RATIO_BLOCK)
    launch = Launch(
        _scan_kernels.ratio, dense.device, aligned=True, count=dense.size, BLOCK=_RATIO_BLOCK
    )

    def ratio(target: Tensor, behavior: Tensor, limit: float) -> Tensor:
        inputs = [x if dense.holds(x) else dense.copy(x, x.dtype) for x in (target, behavior)]
        result = dense.empty(dtype)
        launch(grid, *inputs, result, limit)
        return result

    return ratio


# Trials, for ``_trust.check``


def _solver_of(problem: Problem, operands: Sequence[Operand], variant: Variant) -> Solver:
    assert isinstance(operands[0], Tensor)
    dense = Dense(operands[0], problem.shape, problem.time_dim)
    return _Solver(dense, operands, variant, variant.tile)


def _plain_solver(problem: Problem, operands: Sequence[Operand], variant: Variant) -> Solver:
    return partial(plain.solve, problem)


def scans(make: Callable[..., Solver], device: torch.device, variant: Variant) -> list[Tensor]:
    """The smallest problem that takes every path of a variant."""
    tile, rng = variant.tile, torch.Generator().manual_seed(0)
    lanes = max(tile.lanes, 4) if variant.layout != "rows" else tile.lanes
    steps = tile.steps * tile.chunks * (1 + variant.loops) - (not variant.aligned)
    shapes = {"rows": (lanes, steps), "columns": (steps, lanes), "mixed": (2, steps, lanes)}
    shape = shapes[variant.layout]
    operands: list[Operand] = []
    for name, dtype in zip(NAMES, variant.operands):
        x = torch.rand(shape, generator=rng, device="cpu")
        x = x < _CHANCES[name] if name in _CHANCES else x
        number = 0.9 if name in ("gamma", "lmbda") else None
        operands.append(number if dtype is None else x.to(device, dtype))
    problem = Problem(variant.kind, int(variant.layout != "columns"), shape, variant.dtype)
    solve = make(problem, operands, variant)
    return [*solve(operands, 0.5, 0.7), *solve(operands, 1.0, 1.0)]


def ratios(
    make: Callable[..., Ratio],
    device: torch.device,
    size: int,
    given: torch.dtype,
    dtype: torch.dtype,
) -> list[Tensor]:
    x = torch.linspace(-2, 2, size, device="cpu").to(device, given)
    ratio = make(x, x.shape, dtype)
    return [ratio(x, x.flip(0), limit) for limit in (1.0, 3.0)]
