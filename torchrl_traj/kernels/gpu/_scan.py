"""The estimators on CUDA: picks a tile and a grid once for each kind of call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from torchrl_traj.kernels import plain
from torchrl_traj.kernels._backends import capturing
from torchrl_traj.kernels._recurrence import (
    RESULTS,
    VTRACE,
    Dense,
    Operand,
    Problem,
    Ratio,
    Solver,
)
from torchrl_traj.kernels.gpu import _scan_kernels
from torchrl_traj.kernels.gpu._launch import Launch

_RATIO_BLOCK = 1024


class Tiling(NamedTuple):
    """A block's tile, in lanes by steps; its warps; and how many blocks share a lane's time."""

    lanes: int
    steps: int
    warps: int
    chunks: int


def tiling(lanes: int, steps: int, rows: bool) -> Tiling:
    """Tiles of 1,024 steps and 4 warps, which suited a prototype of this scan on an H200."""
    length = max(next_power_of_2(steps), 4)
    width = min(length, 1024 if rows else 1024 // min(next_power_of_2(lanes), 8))
    height = min(1024 // width, next_power_of_2(lanes))
    tiles = cdiv(steps, width)
    chunks = min(512 // cdiv(lanes, height), 256, tiles) if tiles >= 8 else 1
    return Tiling(height, width, 4, max(chunks, 1))


def solver(problem: Problem, operands: Sequence[Operand]) -> Solver:
    """A function that solves ``problem`` for operands laid out like these."""
    assert isinstance(operands[0], Tensor)
    if not capturing(operands[0].device):
        _check_against_plain(operands[0].device)
    return _Solver(problem, operands)


class _Solver:
    def __init__(self, problem: Problem, operands: Sequence[Operand]) -> None:
        assert isinstance(operands[0], Tensor)
        self._dense = dense = Dense(operands[0], problem.shape, problem.time_dim)
        self._dtype, self._two = problem.dtype, RESULTS[problem.kind] == 2
        self._copied = [
            at for at, x in enumerate(operands) if isinstance(x, Tensor) and not dense.holds(x)
        ]
        lanes, steps, inner = dense.outer * dense.inner, dense.steps, dense.inner
        layout = "rows" if inner == 1 else "columns" if dense.outer == 1 else "mixed"
        tile = tiling(lanes, steps, inner == 1)
        tiles = cdiv(steps, tile.steps)
        tiles_per_chunk = cdiv(tiles, tile.chunks)
        self._grid = grid = cdiv(lanes, tile.lanes), cdiv(tiles, tiles_per_chunk)
        aligned = not (steps if inner == 1 else inner) % 4
        fixed = (lanes, steps, inner, tiles_per_chunk, problem.kind, layout, aligned)
        shape = (dense.size >= 1 << 30, tile.lanes, tile.steps // 4, tiles_per_chunk > 1)

        def launch(summarize: bool, chunks: int) -> Launch:
            constants = (*fixed, *shape, summarize, chunks)
            return Launch(_scan_kernels.scan, dense.device, constants, tile.warps)

        self._summaries = lanes * grid[1] * 2 if grid[1] > 1 else 0
        self._launches = [launch(True, 1)] if self._summaries else []
        self._launches.append(launch(False, next_power_of_2(grid[1])))

    def __call__(self, operands: Sequence[Operand], rho_max: float, c_max: float) -> list[Tensor]:
        tensors: list[Tensor | None] = [*operands]  # type: ignore[list-item]
        gamma = lmbda = 1.0
        if type(operands[7]) is float:
            gamma, tensors[7] = operands[7], None
        if type(operands[8]) is float:
            lmbda, tensors[8] = operands[8], None
        for at in self._copied:
            x = operands[at]
            assert isinstance(x, Tensor)
            tensors[at] = self._dense.copy(x, x.dtype)
        first = self._dense.empty(self._dtype)
        second = torch.empty_like(first) if self._two else None
        tensors += first, second, first.new_empty(self._summaries) if self._summaries else None
        for launch in self._launches:
            launch(self._grid, tensors, gamma, lmbda, rho_max, c_max)
        return [first] if second is None else [first, second]


def ratio_solver(example: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Ratio:
    """A function that gives the importance ratio, laid out like ``example``."""
    dense = Dense(example, shape)
    grid = cdiv(dense.size, _RATIO_BLOCK), 1
    launch = Launch(_scan_kernels.ratio, dense.device, (dense.size, _RATIO_BLOCK))

    def ratio(target: Tensor, behavior: Tensor, limit: float) -> Tensor:
        inputs = [x if dense.holds(x) else dense.copy(x, x.dtype) for x in (target, behavior)]
        result = dense.empty(dtype)
        launch(grid, [*inputs, result], limit)
        return result

    return ratio


@functools.cache
def _check_against_plain(device: torch.device) -> None:
    """Raises unless the kernel is right on a tiny input, with this card and this Triton."""
    numbers = torch.rand(7, 4, 12, generator=torch.Generator().manual_seed(0), device="cpu")
    reward, value, next_value, done, terminated, rho, mask = numbers
    tensors = [reward, value, next_value, done < 0.2, terminated < 0.1, rho * 2, mask < 0.9]
    for time_dim in (0, 1):
        problem = Problem(VTRACE, time_dim, (4, 12), torch.float32)
        moved: list[Operand] = [*[x.to(device) for x in tensors], 0.9, 0.8]
        found = torch.stack(_Solver(problem, moved)(moved, 1.0, 1.0)).cpu()
        expected = torch.stack(plain.solve(problem, [*tensors, 0.9, 0.8], 1.0, 1.0))
        if not torch.allclose(found, expected, atol=1e-4):
            raise RuntimeError("its scan gives wrong results on a test input")
