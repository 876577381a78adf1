# mypy: allow-untyped-defs
"""The Triton kernels that store new priorities."""

import triton.language as tl
from triton.language import int64 as Int

from torchrl_traj.kernels import _priorities
from torchrl_traj.kernels.gpu._language import helper, kernel, pointer, some, thread_numbers, truth
from torchrl_traj.kernels.gpu._priority_kernels import for_new_steps, slot_of, step_of
from torchrl_traj.kernels.gpu._ring import GpuRing, ahead, is_held, usable_behind

MOST_PRIORITY = tl.constexpr(_priorities.MOST_PRIORITY)


@kernel
def fill_new(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, priorities, greatest, unfilled: Int, BLOCK: tl.constexpr,
):  # fmt: skip
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    step = unfilled * lanes + thread_numbers(BLOCK)
    value = for_new_steps(greatest) + tl.zeros((BLOCK,), tl.float32)
    tl.store(priorities + slot_of(ring, step), value, mask=step < size)


@helper
def _new_priority(errors, width, eps, i, inside):
    """That of each row of errors, and whether all of them are finite."""
    value, finite = tl.zeros(i.shape, tl.float32), inside
    for k in range(width):
        error = tl.load(errors + i * width + k, mask=inside, other=0)
        candidate = tl.abs(error) + tl.full((), eps, tl.float32)
        value, finite = tl.maximum(value, candidate), finite & (candidate <= MOST_PRIORITY)
    return value, finite


@kernel
def clear_slots(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, first_serial: Int, steps, paired: Int, wanted: Int, strays, greatest,
    errors, count: Int, width: Int, eps: tl.float64, priorities, log, log_size: Int, start: Int,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Finds and logs the slots of an update, and clears them and the ``greatest``.

    Each block notes in ``strays`` whether one of its ``paired`` places lies outside the ring.
    """
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    i = thread_numbers(BLOCK)
    inside = i < count
    if paired != 0:
        row = tl.load(steps + 2 * i, mask=inside, other=0)
        lane = tl.load(steps + 2 * i + 1, mask=inside, other=0)
        outside = (row < 0) | (row >= rows) | (lane < 0) | (lane >= lanes)
        step = tl.where(outside, -1, step_of(ring, lane * rows + row))
        tl.store(strays + tl.program_id(0), some(outside).to(tl.uint8))
    else:
        step = tl.load(steps + i, mask=inside, other=0) - first_serial
    is_wanted = tl.load(pointer(wanted, tl.uint8) + i, mask=inside & truth(wanted != 0), other=1)
    _value, finite = _new_priority(errors, width, eps, i, inside)
    taken = finite & is_held(ring, step) & (is_wanted != 0)
    slot = tl.where(taken, slot_of(ring, step), rows * lanes)
    tl.store(log + (start + i) % log_size, slot, mask=inside)
    tl.store(priorities + slot, tl.zeros((BLOCK,), tl.float32), mask=taken)
    tl.store(greatest, 0.0)


@helper
def _raise_to(target, value, wanted):
    """An atomic maximum of float32 that are not negative, and so sort as their bits."""
    bits = target.to(tl.pointer_type(tl.int32))
    tl.atomic_max(bits, value.to(tl.int32, bitcast=True), mask=wanted, sem="relaxed")


@kernel
def raise_slots(
    cells: Int, errors, count: Int, width: Int, eps: tl.float64, priorities,
    log, log_size: Int, start: Int, BLOCK: tl.constexpr,
):  # fmt: skip
    """Gives each logged slot the greatest of its new priorities."""
    i = thread_numbers(BLOCK)
    slot = tl.load(log + (start + i) % log_size, mask=i < count, other=cells)
    value, _finite = _new_priority(errors, width, eps, i, slot < cells)
    _raise_to(priorities + slot, value, slot < cells)


@kernel
def raise_greatest(
    ages, memory, marks, chain, rows: Int, lanes: Int, oldest: Int, size: Int, reach: Int,
    horizon: Int, needed: Int, priorities, greatest, BLOCK: tl.constexpr,
):  # fmt: skip
    """Raises ``greatest`` to the priority of each step that has the ``needed`` neighbours."""
    ring = GpuRing(ages, memory, marks, chain, rows, lanes, oldest, size, reach, horizon)
    step = thread_numbers(BLOCK)
    behind = usable_behind(ring, step, needed)
    counts = (behind >= 0) & (behind + ahead(ring, step, needed) >= needed)
    value = tl.load(priorities + slot_of(ring, step), mask=counts, other=0)
    _raise_to(greatest, tl.max(value), None)
