# mypy: allow-untyped-defs, disable-error-code="assignment"
"""What the Triton kernels are written with, and how they are launched."""

import inspect
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import JITFunction
from triton.compiler import CompiledKernel

# What all the kernels on rings are written with.
#
# Those that serve any columns take addresses as 64-bit integers, so that they are compiled once.


def helper(function, **options):
    """``triton.jit``, with a key in Triton's disk cache that is the same in every program.

    Triton 3.6 hashes a function otherwise if one that it calls has been hashed before.
    """
    jitted = triton.jit(function, **options)
    getattr(jitted, "cache_key", None)  # The interpreter's functions have none.
    return jitted


def kernel(function):
    """``triton.jit``, for a kernel whose compilation depends on no number and no alignment."""
    if any(isinstance(kind, str) for kind in function.__annotations__.values()):
        raise TypeError(
            f"Triton would ignore the types of {function.__name__}, and take a small address for "
            "32 bits. Its file must not import annotations from __future__."
        )
    varying = [name for name in inspect.signature(function).parameters if name.islower()]
    return helper(function, do_not_specialize=varying)


@helper
def pointer(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@helper
def thread_numbers(BLOCK: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@helper
def fields(table, index, COUNT: tl.constexpr):
    """One of the records of ``COUNT`` integers in a table, to be unpacked into a named tuple."""
    found = ()
    for field in tl.static_range(COUNT):
        found += (tl.load(table + index * COUNT + field),)
    return found


@helper
def some(flags):
    return tl.max(flags.to(tl.int32)) != 0


@helper
def truth(comparison):
    """A comparison of scalars. Triton's interpreter would broadcast it bare as an integer."""
    return tl.where(comparison, True, False)


# Launching a compiled Triton kernel directly. No other file uses Triton's undocumented parts.
#
# An ordinary launch inspects every argument to find the compiled kernel, which takes longer than
# most of our kernels run. Here that is done once, for arguments of fixed types.


class Launch:
    """One kernel. Its parameters are those that vary, and then the ``fixed`` ones.

    Each call gives tensors of the same dtypes, or None in the same places. Integers that vary must
    be declared ``do_not_specialize``, with a type, so that their values do not shape the kernel.

    Args:
        aligned: the kernel is compiled to make use of tensors that start on 16 bytes.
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
            except (TypeError, AttributeError):  # A Triton release that is laid out otherwise.
                self._compiled, self._may_go_direct = None, False
        with self._on_device():  # Triton 3.9 warns unless it is told whether to fuse.
            compiled = self._kernel[grid](*arguments, *self._fixed, enable_fp_fusion=True)
        if fits and self._may_go_direct:
            self._compiled = compiled

    def _on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


THREADS = 128  # of a block: Triton's default of four warps


def grid_for(count: int, per_block: int = THREADS) -> tuple[int, int]:
    return -(-count // per_block), 1


def table(records: Iterable[Iterable[int]], device: torch.device) -> Tensor:
    """Records for a kernel to read. The copy is complete, for any stream, when this returns."""
    numbers = [field for record in records for field in record]
    return torch.tensor(numbers or [0], dtype=torch.int64, device=device)
