"""The estimators on the CPU: lays operands out for Numba, and shares the work among threads."""

from __future__ import annotations

from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from torchrl_traj.kernels._recurrence import FLAGS, RESULTS, UNWEIGHTED, Dense, Operand, Problem
from torchrl_traj.kernels.cpu import _scan_kernels
from torchrl_traj.kernels.cpu._threads import in_threads, shares
from torchrl_traj.kernels.plain import _scan as plain

# PyTorch's vectorized exp is faster than the scalar one that Numba calls.
ratio_solver = plain.ratio_solver

_STEPS_PER_THREAD = 1 << 19  # Less work than this does not repay starting a thread.
_LARGE = 1 << 15
_ZERO = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


class _Solver:
    """Solves ``problem`` for operands laid out like these."""

    def __init__(self, problem: Problem, operands: Sequence[Operand]) -> None:
        assert isinstance(operands[0], Tensor)
        self._dense = dense = Dense(operands[0], problem.shape, problem.time_dim)
        self._dtype, self._count = problem.dtype, RESULTS[problem.kind]
        self._zero = _ZERO[problem.dtype]
        self._last = self._zero, None if problem.kind == UNWEIGHTED else 1
        self._tensors: list[tuple[int, torch.dtype | None]] = []  # position, dtype of its copy
        for at, x in enumerate(operands):
            if isinstance(x, Tensor):
                wanted = torch.bool if at in FLAGS else problem.dtype
                self._tensors.append((at, None if x.dtype is wanted and dense.holds(x) else wanted))
        example = [0 if isinstance(x, Tensor) else x for x in operands]
        example += 1.0, 1.0, 0, 0 if self._count == 2 else None, *self._last  # type: ignore[arg-type]
        kernel, sizes = (_scan_kernels.rows, 3) if dense.inner == 1 else (_scan_kernels.lanes, 6)
        # Calling the compiled version itself spares Numba a look at each argument's type.
        types = numba.typeof(_scan_kernels.Operands._make(example)), *[numba.intp] * sizes
        self._kernel = kernel.compile(types)

    def __call__(self, operands: Sequence[Operand], rho_max: float, c_max: float) -> list[Tensor]:
        arguments: list[object] = [*operands]
        copies = []  # Keeps them alive while the kernel reads their addresses.
        for at, dtype in self._tensors:
            x: Tensor = operands[at]  # type: ignore[assignment]
            if dtype is not None:
                copies.append(x := self._dense.copy(x, dtype))
            arguments[at] = x.data_ptr()
        results = self._allocate()
        second = results[1].data_ptr() if self._count == 2 else None
        self._run((*arguments, rho_max, c_max, results[0].data_ptr(), second, *self._last))
        return results

    def _allocate(self) -> list[Tensor]:
        dense = self._dense
        if dense.size < _LARGE:
            first = dense.empty(self._dtype)
            return [first, torch.empty_like(first)] if self._count == 2 else [first]
        # Page faults on fresh memory cost more than the scan. malloc keeps one freed block for the
        # next call where it would hand two back to the system, and NumPy asks for huge pages. The
        # gap keeps the two results in different cache sets when the size is a power of two.
        gap = 272
        block = np.empty((self._count, dense.size + gap), np.asarray(self._zero).dtype)
        return [torch.from_numpy(row).as_strided(dense.shape, dense.strides) for row in block]

    def _run(self, ops: tuple[object, ...]) -> None:
        dense, kernel = self._dense, self._kernel
        outer, steps, inner = dense.outer, dense.steps, dense.inner
        threads = dense.size // _STEPS_PER_THREAD
        if threads <= 1 or (threads := min(threads, torch.get_num_threads())) == 1:
            if inner == 1:
                kernel(ops, 0, outer * steps, steps)
            else:
                kernel(ops, 0, outer, steps, inner, 0, inner)
        elif inner == 1:
            # Splits fall on whole vectors, so rounding does not depend on the number of threads.
            parts = shares(outer, threads, _scan_kernels.WIDTH)
            in_threads(kernel, [(ops, lo * steps, hi * steps, steps) for lo, hi in parts])
        elif outer >= threads:
            parts = shares(outer, threads, 1)
            in_threads(kernel, [(ops, *part, steps, inner, 0, inner) for part in parts])
        else:
            parts = shares(inner, threads, 256)
            in_threads(kernel, [(ops, 0, outer, steps, inner, *part) for part in parts])


solver = _Solver
