"""The instructions that work on registers alone. Each takes and gives one number a thread."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import Unsupported

Array = np.ndarray[Any, Any]
Function = Callable[..., Array]

TYPES = {f"{k}{n}": np.dtype(f"{c}{n // 8}") for k, c in zip("bus", "uui") for n in (8, 16, 32, 64)}
TYPES |= {f"f{n}": np.dtype(f"f{n // 8}") for n in (16, 32, 64)}
TYPES |= {"pred": np.dtype(bool), "bf16": TYPES["u16"]}


def _divide(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~b, (a - np.fmod(a, b)) // b)


def _fma(a: Array, b: Array, c: Array) -> Array:
    return (a.astype(np.float64 if a.itemsize == 4 else np.longdouble) * b + c).astype(a.dtype)


def _wide(a: Array, b: Array) -> Array:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b


def _permute(a: Array, b: Array, selector: Array) -> Array:
    both, result = a | b.astype(np.uint64) << 32, np.zeros_like(a)
    for place in range(4):
        nibble = selector >> 4 * place
        byte = (both >> 8 * (nibble & 7) & 255).astype(a.dtype)
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _truncate(a: Array) -> Array:
    """PTX saturates, where NumPy's result is undefined. NaN becomes the least integer."""
    least, most = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    inside = np.where(abs(a) < 2.0**63, a, 0).astype(np.int64)
    return np.where(abs(a) < 2.0**63, inside, np.where(a > 0, most, least))


def _count(a: Array, shift: Array) -> Array:
    return np.minimum(shift, 64).astype(a.dtype)


_INTEGER, _FLOAT, _BITS = r"\.[su](16|32|64)", r"\.f(32|64)", r"\.(b16|b32|b64|pred)"
_NUMBER = rf"({_INTEGER}|(\.rn)?{_FLOAT})"
_ANY = rf"({_NUMBER}|{_BITS})"
# A pattern, its function, and its sources: t of the instruction's type, w twice as wide, u32, pred.
_OPERATIONS: list[tuple[str, Function, str]] = [
    (f"mov{_ANY}", lambda a: a, "t"),
    (f"add{_NUMBER}", np.add, "tt"),
    (f"sub{_NUMBER}", np.subtract, "tt"),
    (f"neg{_NUMBER}", np.negative, "t"),
    (f"min{_NUMBER}", np.fmin, "tt"),
    (f"max{_NUMBER}", np.fmax, "tt"),
    (rf"mul(\.lo{_INTEGER}|{_FLOAT})", np.multiply, "tt"),
    (r"mul\.wide\.[su](16|32)", _wide, "tt"),
    (r"mul\.hi\.[su]32", lambda a, b: (_wide(a, b) >> 32).astype(a.dtype), "tt"),
    (rf"mad\.lo{_INTEGER}", lambda a, b, c: a * b + c, "ttt"),
    (r"mad\.wide\.[su]32", lambda a, b, c: _wide(a, b) + c, "ttw"),
    (rf"fma\.rn{_FLOAT}", _fma, "ttt"),
    (f"div{_INTEGER}", _divide, "tt"),
    (f"rem{_INTEGER}", lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)), "tt"),
    (r"div\.rn\.f64", np.divide, "tt"),
    (r"rcp\.approx\.ftz\.f64", lambda a: (1 / a).view(np.uint64) >> 32 << 32, "t"),
    (r"ex2\.approx\.f32", np.exp2, "t"),
    (r"abs\.ftz\.f32", lambda a: np.where(abs(a) < 2.0**-126, 0, abs(a)), "t"),
    (f"and{_BITS}", np.bitwise_and, "tt"),
    (f"or{_BITS}", np.bitwise_or, "tt"),
    (f"xor{_BITS}", np.bitwise_xor, "tt"),
    (f"not{_BITS}", np.invert, "t"),
    (f"shl{_BITS}", lambda a, n: a << _count(a, n), "tu"),
    (f"shr{_INTEGER}", lambda a, n: a >> _count(a, n), "tu"),
    (r"bfe\.u(32|64)", lambda a, at, n: a >> at & (1 << _count(a, n)) - 1, "tuu"),
    (r"bfe\.s32", lambda a, at, n: a << _count(a, 32 - at - n) >> _count(a, 32 - n), "tuu"),
    (r"popc\.b(32|64)", lambda a: np.bitwise_count(a).astype(np.uint32), "t"),
    (r"prmt\.b32", _permute, "ttt"),
    (f"selp{_ANY}", lambda a, b, p: np.where(p, a, b), "ttp"),
    (rf"setp\.eq{_ANY}", np.equal, "tt"),
    (rf"setp\.ne{_ANY}", lambda a, b: (a < b) | (a > b), "tt"),
    (rf"setp\.lt{_NUMBER}", np.less, "tt"),
    (rf"setp\.le{_NUMBER}", np.less_equal, "tt"),
    (rf"setp\.gt{_NUMBER}", np.greater, "tt"),
    (rf"setp\.ge{_NUMBER}", np.greater_equal, "tt"),
    (rf"setp\.neu{_FLOAT}", np.not_equal, "tt"),
    (rf"setp\.geu{_FLOAT}", lambda a, b: ~(a < b), "tt"),
    (r"cvt\.rzi\.s64\.f64", _truncate, "t"),
    (r"cvt\.f32\.bf16", lambda a: a.astype(np.uint32) << 16, "t"),
]
_CONVERSION = r"cvt(\.[su]\d+\.[su]\d+|(\.rn)?\.f(32|64)\.[fsu]\d+)"


def operation(opcode: str) -> tuple[Function, list[np.dtype[Any]]]:
    """The function of an opcode, and the types of its sources."""
    parts = opcode.split(".")
    if re.fullmatch(_CONVERSION, opcode):
        return lambda a: a.astype(TYPES[parts[-2]]), [TYPES[parts[-1]]]
    for pattern, function, sources in _OPERATIONS:
        if re.fullmatch(pattern, opcode):
            names = {"t": parts[-1], "w": parts[-1][0] + "64", "u": "u32", "p": "pred"}
            return function, [TYPES[names[source]] for source in sources]
    raise Unsupported(opcode)
