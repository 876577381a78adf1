# mypy: allow-untyped-defs, disable-error-code="assignment"
"""What all the kernels on rings are written with.

Those that serve any columns take addresses as 64-bit integers, so that they are compiled once.
"""

import inspect

import triton
import triton.language as tl


def helper(function, **options):
    """``triton.jit``, with a key in Triton's disk cache that is the same in every program.

    Triton 3.6 hashes a function otherwise if one that it calls has been hashed before.
    """
    jitted = triton.jit(function, **options)
    getattr(jitted, "cache_key", None)  # The interpreter's functions have none.
    return jitted


def kernel(function):
    """``triton.jit``, for a kernel whose compilation depends on no number and no alignment."""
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
