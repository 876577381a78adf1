# mypy: allow-untyped-defs, disable-error-code="assignment"
"""Decorators and small functions for writing the Triton kernels, and a fast way to launch them.

A kernel that serves arbitrary columns takes their addresses as 64-bit integers, so that it is
compiled once for all dtypes. No other file uses undocumented parts of Triton.
"""

import inspect
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import JITFunction
from triton.compiler import CompiledKernel


def helper(function, **options):
    """Applies ``triton.jit``, and makes the function's disk cache key the same in every program.

    In Triton 3.6, a function's hash depends on whether a function that it calls has been hashed
    before. Hashing each function as soon as it is defined fixes that order.
    """
    jitted = triton.jit(function, **options)
    getattr(jitted, "cache_key", None)  # The interpreter's functions have none.
    return jitted


def kernel(function):
    """Applies ``triton.jit``, so that no argument's value or alignment causes a recompilation.

    This covers the parameters with lower-case names. Those in upper case are compile-time
    constants.
    """
    if any(isinstance(kind, str) for kind in function.__annotations__.values()):
        raise TypeError(
            f"The annotations of the kernel {function.__name__} are strings. Triton would ignore "
            "them, and treat a small address as a 32-bit integer. Remove the import of "
            "annotations from __future__ in its file."
        )
    varying = [name for name in inspect.signature(function).parameters if name.islower()]
    return helper(function, do_not_specialize=varying)


@helper
def pointer(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@helper
def thread_numbers(BLOCK: tl.constexpr):
    """Returns the positions in the whole grid of this block's ``BLOCK`` threads, as int64."""
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@helper
def fields(table, index, COUNT: tl.constexpr):
    """Loads record ``index`` from a table with ``COUNT`` integers per record, as a tuple."""
    found = ()
    for field in tl.static_range(COUNT):
        found += (tl.load(table + index * COUNT + field),)
    return found


@helper
def some(flags):
    """Returns whether any of the flags is True."""
    return tl.max(flags.to(tl.int32)) != 0


@helper
def truth(comparison):
    """Returns a comparison of scalars as a bool that is safe to combine with a vector.

    Without this, Triton's interpreter would broadcast the comparison as an integer.
    """
    return tl.where(comparison, True, False)


class Launch:
    """Launches one kernel, with little overhead after the first call.

    An ordinary launch inspects every argument to find the compiled kernel, which takes longer than
    most of our kernels run. This class does that once, and then calls the compiled kernel directly.

    So every call must pass tensors of the same dtypes, and None in the same positions. An integer
    that varies must be declared ``do_not_specialize``, with a type, so that its value does not
    affect the compilation.

    Args:
        kernel: the Triton kernel. The parameters that vary between calls must come first.
        device: where the kernel runs.
        aligned: whether the kernel is compiled to rely on tensors that are aligned to 16 bytes. A
            call with an unaligned tensor then takes the ordinary launch.
        fixed: the values of the kernel's remaining parameters, by name.
    """

    def __init__(
        self, kernel: JITFunction, device: torch.device, aligned: bool = False, **fixed: object
    ) -> None:
        self._kernel, self._device, self._aligned = kernel, device, aligned
        self._fixed = [fixed[name] for name in kernel.arg_names if name in fixed]
        self._compiled: CompiledKernel | None = None
        self._may_go_direct = device.type == "cuda"

    def __call__(self, grid: tuple[int, int], *arguments: Tensor | float | None) -> None:
        fits = not self._aligned or all(
            [x.data_ptr() % 16 == 0 for x in arguments if isinstance(x, Tensor)]
        )
        compiled, index = self._compiled, self._device.index
        if compiled is not None and fits and torch._C._cuda_getDevice() == index:
            bare = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
            try:
                stream = torch._C._cuda_getCurrentRawStream(index)
                setup = stream, compiled.function, compiled.packed_metadata, None, None, None
                return compiled.run(*grid, 1, *setup, *bare, *self._fixed)
            except (TypeError, AttributeError):  # This Triton release has other internals.
                self._compiled, self._may_go_direct = None, False
        with self._on_device():  # Triton 3.9 warns unless enable_fp_fusion is given.
            compiled = self._kernel[grid](*arguments, *self._fixed, enable_fp_fusion=True)
        if fits and self._may_go_direct:
            self._compiled = compiled

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


THREADS = 128  # threads per block, which is Triton's default of four warps


def grid_for(count: int, per_block: int = THREADS) -> tuple[int, int]:
    """Returns a grid with enough blocks for ``count`` items."""
    return -(-count // per_block), 1


def table(records: Iterable[Iterable[int]], device: torch.device) -> Tensor:
    """Copies records of integers to ``device``, end to end, for a kernel to read.

    The copy is complete when this returns, so a kernel on any stream may use it.
    """
    numbers = [field for record in records for field in record]
    return torch.tensor(numbers or [0], dtype=torch.int64, device=device)
