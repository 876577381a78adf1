"""What Numba lacks: access to tensors by address, and a scan inside a vector register.

Addresses spare each call the cost of wrapping every tensor in an array.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WIDTH = 8


def _element(builder: Any, address: Any, index: Any, element_type: Any) -> Any:
    return builder.gep(builder.inttoptr(address, element_type.as_pointer()), [index])


@intrinsic
def read(typing: Any, source: Any, index: Any, absent: Any) -> Any:
    """``source[index]`` of an address, a constant itself, or ``absent`` for None; in its type."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(source, types.NoneType):
            return args[2]
        if isinstance(source, types.Float):
            return context.cast(builder, args[0], source, absent)
        return builder.load(_element(builder, args[0], args[1], args[2].type))

    return absent(source, types.intp, absent), build


@intrinsic
def write(typing: Any, target: Any, index: Any, value: Any) -> Any:
    """``target[index] = value`` for an address; nothing for None."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not isinstance(target, types.NoneType):
            builder.store(args[2], _element(builder, args[0], args[1], args[2].type))
        return context.get_dummy_value()

    return types.none(target, types.intp, value), build


@intrinsic
def prefetch(typing: Any, source: Any, offset: Any) -> Any:
    """Asks for the cache line ``offset`` bytes from an address. It cannot fault."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(source, types.Integer):
            pointer = _element(builder, args[0], args[1], cgutils.int8_t)
            kind = ir.FunctionType(ir.VoidType(), [pointer.type] + [cgutils.int32_t] * 3)
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            builder.call(function, [pointer, *map(cgutils.int32_t, (0, 3, 1))])  # read, keep, data
        return context.get_dummy_value()

    return types.none(source, types.intp), build


@intrinsic
def opaque(typing: Any, index: Any) -> Any:
    """``index``, with its origin hidden from the optimizer.

    LLVM checks once for a whole loop nest that its arrays do not overlap, and takes the scalar path
    if the outer loop walks backwards, as ours do. This makes it check each inner loop on its own.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.asm(ir.FunctionType(args[0].type, [args[0].type]), "", "=r,0", args, False)

    return types.intp(types.intp), build


@intrinsic
def scan_vectors(typing: Any, a: Any, x: Any, links: Any, start: Any, stop: Any, carry: Any) -> Any:
    """Runs ``x[i] += a[i] * x[i + 1] if links[i]`` backwards over vectors ``start:stop``.

    Three doubling steps solve a vector on its own, so only one multiply-add per vector waits for
    the vector after it. ``carry`` is x just past the end. Returns the first x.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        numbers = ir.VectorType(args[5].type, WIDTH)
        bits = ir.VectorType(ir.IntType(carry.bitwidth), WIDTH)
        flags = ir.VectorType(ir.IntType(8), WIDTH)

        def vector(position: int, index: Any, kind: Any) -> Any:
            array = context.make_array(signature.args[position])(context, builder, args[position])
            return builder.gep(builder.bitcast(array.data, kind.as_pointer()), [index])

        def pick(source: Any, slots: list[int]) -> Any:
            order = ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), slots)
            return builder.shuffle_vector(source, source, order)

        def flow(total: Any, factor: Any, later: Any, keep: Any) -> Any:
            product = builder.bitcast(builder.fmul(factor, later), bits)
            return builder.fadd(total, builder.bitcast(builder.and_(product, keep), numbers))

        first = builder.insert_element(ir.Constant(numbers, None), args[5], cgutils.int32_t(0))
        carried = cgutils.alloca_once_value(builder, pick(first, [0] * WIDTH))
        with cgutils.for_range(builder, builder.sub(args[4], args[3])) as loop:
            index = builder.sub(builder.sub(args[4], loop.index), args[3].type(1))
            factor = builder.load(vector(0, index, numbers), align=1)
            total = builder.load(vector(1, index, numbers), align=1)
            keep = builder.neg(builder.zext(builder.load(vector(2, index, flags), align=1), bits))
            for half in (1, 2, 4):
                # In each group of 2 * half slots, the first half takes in the second's first slot.
                slots = [
                    slot // half * half + half if not slot & half else slot for slot in range(WIDTH)
                ]
                takes = ir.Constant(
                    ir.VectorType(ir.IntType(1), WIDTH), [not slot & half for slot in range(WIDTH)]
                )
                total, factor, keep = [
                    builder.select(takes, merged, alone)
                    for merged, alone in (
                        (flow(total, factor, pick(total, slots), keep), total),
                        (builder.fmul(factor, pick(factor, slots)), factor),
                        (builder.and_(keep, pick(keep, slots)), keep),
                    )
                ]
            total = flow(total, factor, builder.load(carried), keep)
            builder.store(total, vector(1, index, numbers), align=1)
            builder.store(pick(total, [0] * WIDTH), carried)
        return builder.extract_element(builder.load(carried), cgutils.int32_t(0))

    return carry(a, x, links, types.intp, types.intp, carry), build
