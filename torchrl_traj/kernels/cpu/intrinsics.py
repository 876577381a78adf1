"""Building blocks that Numba lacks: access to tensors by address, and a scan in a vector register.

Passing addresses saves each call the cost of wrapping every tensor in a NumPy array. The functions
marked ``@intrinsic`` emit LLVM code. A kernel calls them without their first argument.
"""

from __future__ import annotations

import functools
import inspect
import warnings
import zlib
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar

import numba
import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder as Builder
from llvmlite.ir import Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.types import Type

from torchrl_traj.kernels.operands import FIRST_FACTOR, INCREMENT, SECOND_FACTOR

WIDTH = 8  # the number of elements in one vector of the scan
# Pass one of these zeros to ``read``, to say which type it is to read.
BYTE, INT32, INT64 = np.uint8(0), np.int32(0), np.int64(0)
FLOAT32, FLOAT64 = np.float32(0), np.float64(0)
# Numba's cache notices changes only to the file that defines a kernel, but kernels also contain
# code from these files. So their checksum becomes part of each kernel's name.
_SHARED = ("intrinsics.py", "held.py", "../operands.py", "../jobs.py")
_SHARED_CODE = zlib.crc32(b"".join((Path(__file__).parent / name).read_bytes() for name in _SHARED))

Record = TypeVar("Record", bound=NamedTuple)
Values = tuple[Value, ...]
Intrinsic = tuple[Signature, Callable[..., Value]]

# These decorate functions that only compiled code calls. ``inline`` also forces inlining.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = numba.njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


def kernel(function: Callable[..., object]) -> Dispatcher:
    """Decorates a function that Python calls. It is compiled at first use, and releases the GIL.

    The compiled code is cached on disk, if some folder for that can be written.
    """
    function.__qualname__ += f"_{_SHARED_CODE:x}"  # Numba names the cache's files after this.
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written.
        _warn_of_no_cache()
        return numba.njit(nogil=True, error_model="numpy")(function)


@functools.cache
def _warn_of_no_cache() -> None:
    warnings.warn(
        "Numba found no writable folder for its cache, so each process will spend several seconds "
        "compiling torchrl_traj's kernels. Set NUMBA_CACHE_DIR to a writable folder.",
        stacklevel=1,
    )


def compiled(function: Dispatcher, **examples: object) -> Callable[..., int]:
    """Returns a kernel compiled for the types of the arguments named in ``examples``.

    All other arguments are integers or addresses. Calling the result skips Numba's check of each
    argument's type, so a plain tuple may be passed for a named one.
    """
    names = inspect.signature(function.py_func).parameters
    return function.compile(tuple(numba.typeof(examples.get(name, 0)) for name in names))


def blank(kind: type[Record]) -> Record:
    """Returns a named tuple of zeros, as an example argument for ``compiled``."""
    return kind._make([0] * len(kind._fields))


def table(records: Iterable[Iterable[int]]) -> array[int]:
    """Packs records of integers end to end into an int64 array, for ``record`` to read."""
    return array("q", [field for fields in records for field in fields])


def address(numbers: array[int]) -> int:
    start, _ = numbers.buffer_info()
    return start


def _element(builder: Builder, start: Value, index: Value, element_type: ir.Type) -> Value:
    return builder.gep(builder.inttoptr(start, element_type.as_pointer()), [index])


@intrinsic
def read(typing: object, source: Type, index: Type, absent: Type) -> Intrinsic:
    """Returns ``source[index]``, where ``source`` is the address of an array of ``absent``'s type.

    If ``source`` is a float, it returns that constant in the same type. If ``source`` is None, it
    returns ``absent``.
    """

    def build(context: BaseContext, builder: Builder, signature: Signature, args: Values) -> Value:
        if isinstance(source, types.NoneType):
            return args[2]
        if isinstance(source, types.Float):
            return context.cast(builder, args[0], source, absent)
        return builder.load(_element(builder, args[0], args[1], args[2].type))

    return absent(source, types.intp, absent), build


@intrinsic
def record(typing: object, kind: Type, source: Type, index: Type) -> Intrinsic:
    """Returns record ``index`` of the ``table`` at an address, as the named tuple ``kind``."""
    fields = types.NamedUniTuple(types.int64, len(kind.instance_class._fields), kind.instance_class)

    def build(context: BaseContext, builder: Builder, signature: Signature, args: Values) -> Value:
        return builder.load(_element(builder, args[1], args[2], context.get_value_type(fields)))

    return fields(kind, types.intp, types.intp), build


@intrinsic
def write(typing: object, target: Type, index: Type, value: Type) -> Intrinsic:
    """Sets ``target[index] = value``, or does nothing if ``target`` is None.

    ``target`` is the address of an array of ``value``'s type.
    """

    def build(context: BaseContext, builder: Builder, signature: Signature, args: Values) -> Value:
        if not isinstance(target, types.NoneType):
            builder.store(args[2], _element(builder, args[0], args[1], args[2].type))
        return context.get_dummy_value()

    return types.none(target, types.intp, value), build


@intrinsic
def prefetch(typing: object, source: Type, offset: Type) -> Intrinsic:
    """Starts to load the cache line ``offset`` bytes from an address. A bad address is harmless."""

    def build(context: BaseContext, builder: Builder, signature: Signature, args: Values) -> Value:
        if isinstance(source, types.Integer):
            pointer = _element(builder, args[0], args[1], cgutils.int8_t)
            kind = ir.FunctionType(ir.VoidType(), [pointer.type] + [cgutils.int32_t] * 3)
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            # These ask for a read (0), into all levels of cache (3), of data and not code (1).
            builder.call(function, [pointer, *map(cgutils.int32_t, (0, 3, 1))])
        return context.get_dummy_value()

    return types.none(source, types.intp), build


@intrinsic
def move(typing: object, target: Type, source: Type, size: Type) -> Intrinsic:
    """Copies ``size`` bytes between two addresses."""

    def build(context: BaseContext, builder: Builder, signature: Signature, args: Values) -> Value:
        pointers = [builder.inttoptr(start, cgutils.voidptr_t) for start in args[:2]]
        cgutils.raw_memcpy(builder, *pointers, args[2], 1)
        return context.get_dummy_value()

    return types.none(types.intp, types.intp, types.intp), build


@intrinsic
def clear(typing: object, target: Type, size: Type) -> Intrinsic:
    """Sets ``size`` bytes at an address to 0."""

    def build(context: BaseContext, builder: Builder, signature: Signature, args: Values) -> Value:
        cgutils.memset(builder, builder.inttoptr(args[0], cgutils.voidptr_t), args[1], 0)
        return context.get_dummy_value()

    return types.none(types.intp, types.intp), build


@inline
def random_bits(seed: int, counter: int) -> int:
    """Returns 63 random bits for a seed and a counter, by SplitMix64."""
    z = np.uint64(seed) + np.uint64(counter) * np.uint64(INCREMENT)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(FIRST_FACTOR)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(SECOND_FACTOR)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]


@inline
def copy_entry(target: int, source: int, size: int) -> None:
    """Copies ``size`` bytes. The most common sizes are copied inline, without calling memcpy."""
    if size == 1:
        move(target, source, 1)
    elif size == 4:
        move(target, source, 4)
    elif size == 8:
        move(target, source, 8)
    elif 16 <= size <= 128:
        for offset in range(0, size - 16, 16):
            move(target + offset, source + offset, 16)
        move(target + size - 16, source + size - 16, 16)
    else:
        move(target, source, size)


@intrinsic
def opaque(typing: object, index: Type) -> Intrinsic:
    """Returns ``index`` unchanged, but hides from the optimizer how it was computed.

    LLVM checks once for a whole nest of loops that its arrays do not overlap, and does not use
    vector instructions if the outer loop runs backwards, as ours do. Hiding the index makes it
    check each inner loop on its own.
    """

    def build(context: BaseContext, builder: Builder, signature: Signature, args: Values) -> Value:
        return builder.asm(ir.FunctionType(args[0].type, [args[0].type]), "", "=r,0", args, False)

    return types.intp(types.intp), build


# The scan of a vector has one doubling step for each of these. In each group of ``2 * half``
# elements, the first half adds in the result of the second half.
_HALVES = (1, 2, 4)
_ALL_LINKED = (1 << WIDTH) - 1
# Multiplying 8 bytes of 0 or 1 by this gathers them, as bits, in the highest byte.
_BYTES_TO_BITS = 0x0102040810204080


def _following(element: int, half: int) -> int:
    """Returns the first element after the group of ``half`` elements that ``element`` is in."""
    return element // half * half + half


def _masks(bitwidth: int) -> bytes:
    """Returns a table of bit masks, for each pattern of a vector's links and each doubling step.

    A mask selects the elements that add in a later one at that step. A last mask selects those that
    are linked all the way to the next vector. Looking the masks up makes the whole estimator a
    seventh faster than computing them for each vector.
    """
    masks = np.zeros((_ALL_LINKED + 1, len(_HALVES) + 1, WIDTH), f"int{bitwidth}")
    for pattern, step, element in np.ndindex(masks.shape):
        half = (*_HALVES, WIDTH)[step]
        is_linked = all(pattern >> link & 1 for link in range(element, _following(element, half)))
        masks[pattern, step, element] = -1 if is_linked and not element & half else 0
    return masks.tobytes()


@intrinsic
def scan_vectors(
    typing: object, a: Type, x: Type, links: Type, start: Type, stop: Type, carry: Type
) -> Intrinsic:
    """Runs ``x[i] += a[i] * x[i + 1] if links[i]`` backwards over the vectors ``start:stop``.

    Three doubling steps solve each vector on its own, so only one multiply-add for each vector has
    to wait for the vector after it. ``carry`` is x just past the end, and the result is the first
    x. Both are float64, or a long sum would lose the digits of each small reward. Each byte of
    ``links`` must be 0 or 1.
    """

    def build(context: BaseContext, builder: Builder, signature: Signature, args: Values) -> Value:
        numbers = ir.VectorType(context.get_value_type(x.dtype), WIDTH)
        bits = ir.VectorType(ir.IntType(x.dtype.bitwidth), WIDTH)
        word = ir.IntType(8 * WIDTH)
        masks = context.insert_const_bytes(builder.module, _masks(x.dtype.bitwidth), "scan_masks")

        def vector(position: int, index: Value, kind: ir.Type) -> Value:
            found = context.make_array(signature.args[position])(context, builder, args[position])
            return builder.gep(builder.bitcast(found.data, kind.as_pointer()), [index])

        def pick(source: Value, elements: list[int]) -> Value:
            order = ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), elements)
            return builder.shuffle_vector(source, source, order)

        def flow(total: Value, factor: Value, later: Value, keep: Value) -> Value:
            product = builder.bitcast(builder.fmul(factor, later), bits)
            return builder.fadd(total, builder.bitcast(builder.and_(product, keep), numbers))

        def mask(pattern: Value, step: int) -> Value:
            index = builder.add(builder.mul(pattern, word(len(_HALVES) + 1)), word(step))
            return builder.load(
                builder.gep(builder.bitcast(masks, bits.as_pointer()), [index]), align=1
            )

        def oldest(source: Value) -> Value:
            return context.cast(builder, builder.extract_element(source, head), x.dtype, carry)

        head, carried = cgutils.int32_t(0), cgutils.alloca_once_value(builder, args[5])
        with cgutils.for_range(builder, builder.sub(args[4], args[3])) as loop:
            index = builder.sub(builder.sub(args[4], loop.index), args[3].type(1))
            factor = builder.load(vector(0, index, numbers), align=1)
            total = builder.load(vector(1, index, numbers), align=1)
            flags = builder.load(vector(2, index, word), align=1)
            pattern = builder.lshr(builder.mul(flags, word(_BYTES_TO_BITS)), word(7 * WIDTH))
            for step, half in enumerate(_HALVES):
                takes = [not element & half for element in range(WIDTH)]
                elements = [
                    _following(element, half) if takes[element] else element
                    for element in range(WIDTH)
                ]
                total = flow(total, factor, pick(total, elements), mask(pattern, step))
                which = ir.Constant(ir.VectorType(ir.IntType(1), WIDTH), takes)
                ones = ir.Constant(numbers, [1.0] * WIDTH)
                factor = builder.fmul(factor, builder.select(which, pick(factor, elements), ones))
            exact = builder.load(carried)
            later = context.cast(builder, exact, carry, x.dtype)
            later = pick(
                builder.insert_element(ir.Constant(numbers, None), later, head), [0] * WIDTH
            )
            builder.store(
                flow(total, factor, later, mask(pattern, len(_HALVES))),
                vector(1, index, numbers),
                align=1,
            )
            whole = builder.icmp_unsigned("==", pattern, word(_ALL_LINKED))
            passed = builder.select(whole, builder.fmul(oldest(factor), exact), exact.type(0))
            builder.store(builder.fadd(oldest(total), passed), carried)
        return builder.load(carried)

    return carry(a, x, links, types.intp, types.intp, carry), build
