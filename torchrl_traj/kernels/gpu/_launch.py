"""Launching a compiled Triton kernel directly. No other file uses Triton's undocumented parts.

An ordinary launch inspects every argument to find the compiled kernel, which takes longer than most
of our kernels run. Here that is done once, for arguments of fixed types.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from triton import JITFunction
    from triton.compiler import CompiledKernel


class Launch:
    """One kernel. Its parameters are tensors, then numbers that vary, then ``fixed``.

    Each call gives tensors of the same dtypes, or None in the same places. Integers that vary must
    be declared ``do_not_specialize``, with a type, so that their values do not shape the kernel.
    """

    def __init__(
        self, kernel: JITFunction, device: torch.device, fixed: Sequence[object], warps: int = 4
    ) -> None:
        self._kernel, self._device, self._fixed, self._warps = kernel, device, tuple(fixed), warps
        self._compiled: CompiledKernel | None = None
        self._may_go_direct = device.type == "cuda"

    def __call__(
        self, grid: tuple[int, int], tensors: Sequence[Tensor | None], *numbers: float
    ) -> None:
        addresses = [None if x is None else x.data_ptr() for x in tensors]
        # The kernel that is kept was compiled for addresses that are multiples of 16.
        aligned = not any([address & 15 for address in addresses if address])
        compiled, index = self._compiled, self._device.index
        if compiled is not None and aligned and torch._C._cuda_getDevice() == index:
            try:
                stream = torch._C._cuda_getCurrentRawStream(index)
                setup = stream, compiled.function, compiled.packed_metadata, None, None, None
                return compiled.run(*grid, 1, *setup, *addresses, *numbers, *self._fixed)
            except (TypeError, AttributeError):  # A Triton release that is laid out otherwise.
                self._compiled, self._may_go_direct = None, False
        with self._on_device():
            compiled = self._kernel[grid](*tensors, *numbers, *self._fixed, num_warps=self._warps)
        if aligned and self._may_go_direct:
            self._compiled = compiled

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


@functools.cache
def launcher(kernel: JITFunction, device: torch.device, *fixed: int, warps: int = 4) -> Launch:
    """The one ``Launch`` of a kernel that takes numbers alone, and so serves every ring."""
    return Launch(kernel, device, fixed, warps)


def table(numbers: Sequence[int], device: torch.device) -> Tensor:
    """Integers for a kernel to read. The copy is complete, for any stream, when this returns."""
    return torch.tensor(numbers, dtype=torch.int64, device=device)
