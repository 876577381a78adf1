# mypy: allow-untyped-defs
"""The Triton kernel that fills the pool of a ``store_once`` column."""

import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels.gpu._language import helper, kernel, pointer, some


@helper
def _differ(one, other, words, WORD: tl.constexpr, BLOCK: tl.constexpr):
    unlike = tl.zeros((BLOCK,), tl.int1)
    for begin in range(0, words, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        x = tl.load(pointer(one, WORD) + at, mask=at < words, other=0)
        unlike |= x != tl.load(pointer(other, WORD) + at, mask=at < words, other=0)
    return some(unlike)


@helper
def _copy(source, target, words, WORD: tl.constexpr, BLOCK: tl.constexpr):
    for begin in range(0, words, BLOCK):
        at = begin + tl.arange(0, BLOCK)
        x = tl.load(pointer(source, WORD) + at, mask=at < words)
        tl.store(pointer(target, WORD) + at, x, mask=at < words)


@kernel
def keep(
    rows: Int, lanes: Int, row: Int, steps: Int, follows: Int, parity: Int,
    source: Int, time_stride: Int, lane_stride: Int, column: Int, size: Int,
    slots, entries: Int, capacity: Int, counter, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each block puts one step's next entry into the pool, unless the following step has it.

    Time -1 is the row before the write, whose entries wait in half ``parity`` of the front.
    """
    block = tl.program_id(0).to(tl.int64)
    time, lane = block // lanes - follows, block % lanes
    nexts = source + time * time_stride + lane * lane_stride
    nexts = tl.where(time < 0, entries + (parity * lanes + lane) * size, nexts)
    wide = ((nexts | column | entries | size) & 7) == 0
    kept, place = time == steps - 1, (1 - parity) * lanes + lane
    if time < steps - 1:
        following = column + ((row + time + 1) % rows * lanes + lane) * size
        if wide:
            kept = _differ(nexts, following, size // 8, tl.int64, BLOCK)
        else:
            kept = _differ(nexts, following, size, tl.uint8, BLOCK)
        number = tl.zeros_like(time)
        if kept:
            number = tl.atomic_add(counter, 1) + 1
        tl.store(slots + (row + rows + time) % rows * lanes + lane, number)
        place = 2 * lanes + (number - 1) % capacity
    if kept & wide:
        _copy(nexts, entries + place * size, size // 8, tl.int64, BLOCK)
    elif kept:
        _copy(nexts, entries + place * size, size, tl.uint8, BLOCK)
