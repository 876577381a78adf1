"""Launching a compiled Triton kernel directly. No other file uses Triton's undocumented parts.

An ordinary launch inspects every argument to find the compiled kernel, which takes longer than most
of our kernels run. Here that is done once, for arguments of fixed types.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from triton import JITFunction


class Launch:
    """One kernel on one grid. Its parameters are tensors, then numbers that vary, then ``fixed``.

    Each call gives tensors of the same dtypes, or None in the same places. Integers that vary must
    be declared ``do_not_specialize``, with a type, so that their values do not shape the kernel.
    """

    def __init__(
        self,
        kernel: JITFunction,
        grid: tuple[int, int],
        device: torch.device,
        fixed: Sequence[object],
        warps: int = 4,
    ) -> None:
        self._kernel, self._grid, self._device = kernel, (*grid, 1), device
        self._fixed, self._warps = tuple(fixed), warps
        self._direct: Callable[..., None] | None = None
        self._may_go_direct = device.type == "cuda"

    def __call__(self, tensors: Sequence[Tensor | None], *numbers: object) -> None:
        addresses = [None if x is None else x.data_ptr() for x in tensors]
        # The kernel that is kept was compiled for addresses that are multiples of 16.
        aligned = not any([address & 15 for address in addresses if address])
        if self._direct and aligned and torch.cuda.current_device() == self._device.index:
            try:
                return self._direct(*addresses, *numbers, *self._fixed)
            except TypeError:  # A Triton release that takes its arguments in another form.
                self._direct, self._may_go_direct = None, False
        with self._on_device():
            compiled = self._kernel[self._grid](
                *tensors, *numbers, *self._fixed, num_warps=self._warps
            )
            if aligned and self._may_go_direct:
                self._direct = compiled[self._grid]

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing may wait for a result."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
