# mypy: allow-untyped-defs
# ruff: noqa: SIM109
"""The Triton kernels. ``_problem`` gives the equations.

An operand is None or ``(pointer, time stride, *lane strides)``, read in place in its own dtype.
Triton reads annotations as kernel types, so only constants and float64 scalars carry one.
"""

import triton
import triton.language as tl

from torchrl_traj.functional import _problem

RETURNS = tl.constexpr(_problem.RETURNS)
GAE = tl.constexpr(_problem.GAE)
VTRACE = tl.constexpr(_problem.VTRACE)
RETRACE = tl.constexpr(_problem.RETRACE)


@triton.jit
def _address(view, sizes, lane, t):
    offset = t * view[1]
    rest = lane
    for axis in tl.static_range(len(sizes) - 1):
        offset = offset + (rest % sizes[axis]) * view[2 + axis]
        rest = rest // sizes[axis]
    return view[0] + (offset + rest * view[1 + len(sizes)])


@triton.jit
def _number(view, sizes, lane, t, inside, absent):
    """The operand at (lane, t) in the dtype of ``absent``, which stands in for None."""
    if view is None:
        return absent
    else:
        return tl.load(_address(view, sizes, lane, t), mask=inside, other=0).to(absent.dtype)


@triton.jit
def _flag(view, sizes, lane, t, inside):
    """The flag at (lane, t): False outside the data, and True inside it for None."""
    if view is None:
        return inside
    else:
        return tl.load(_address(view, sizes, lane, t), mask=inside, other=0) != 0


@triton.jit
def _step(
    reward, value, next_value, done, terminated, rho, mask, gamma, lmbda,
    sizes, lane, t, in_lanes, steps, constants, KIND: tl.constexpr,
):  # fmt: skip
    """Step t's (a, b, link, real), then its (target, value, decay, weight)."""
    inside = in_lanes & (t >= 0) & (t < steps)
    zero = tl.zeros(inside.shape, constants[0].dtype)
    real = _flag(mask, sizes, lane, t, inside)
    ended = _flag(terminated, sizes, lane, t, inside)
    goes_on = real & ~(ended | _flag(done, sizes, lane, t, inside))
    link = goes_on & _flag(mask, sizes, lane, t + 1, inside & (t + 1 < steps))

    decay = _number(gamma, sizes, lane, t, inside, zero + constants[0])
    unused = ended
    if KIND == RETURNS:
        unused = ended | link
    bootstrap = tl.where(unused, zero, _number(next_value, sizes, lane, t, inside, zero))
    target = _number(reward, sizes, lane, t, inside, zero) + decay * bootstrap
    baseline = _number(value, sizes, lane, t, inside, zero)
    decay = decay * _number(lmbda, sizes, lane, t, inside, zero + constants[1])
    a, b, weight = decay, target - baseline, zero + 1
    if rho is not None:
        ratio = _number(rho, sizes, lane, t, inside, zero)
        weight = tl.where(ratio > constants[2], constants[2], ratio)
        a = a * tl.where(ratio > constants[3], constants[3], ratio)
        b = b * weight
        if KIND == RETURNS:
            b = b + baseline
    return a, b, link, real, (target, baseline, decay, weight)


@triton.jit
def _emit(first, second, sizes, lane, t, inside, real, x, following, parts, KIND: tl.constexpr):
    target, baseline, decay, weight = parts
    result = x
    if KIND == RETRACE:
        result = target + decay * following
    if KIND == VTRACE:
        result = weight * (target + decay * following - baseline)
    tl.store(_address(first, sizes, lane, t), tl.where(real, result, 0.0), mask=inside)
    if KIND == GAE or KIND == VTRACE:
        tl.store(_address(second, sizes, lane, t), tl.where(real, x + baseline, 0.0), mask=inside)


@triton.jit
def _constants(first, gamma, lmbda, rho_max, c_max):
    dtype = first[0].dtype.element_ty
    return (
        tl.full((), gamma, dtype),
        tl.full((), lmbda, dtype),
        tl.full((), rho_max, dtype),
        tl.full((), c_max, dtype),
    )


@triton.jit
def _compose(later_a, later_b, later_link, a, b, link):
    """The affine map of a stretch of steps followed by a later stretch."""
    return a * later_a, b + tl.where(link != 0, a * later_b, 0.0), link & later_link


@triton.jit
def _column(tile, wanted):
    return tl.sum(tl.where(wanted, tile, 0), 1, keep_dims=True)


@triton.jit
def ratio(target, behavior, result, sizes, count, limit: tl.float64, LANES: tl.constexpr):
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    inside = lane < count
    bound = tl.full((LANES,), limit, result[0].dtype.element_ty)
    x = _number(target, sizes, lane, 0, inside, bound)
    x -= _number(behavior, sizes, lane, 0, inside, bound)
    x = tl.where(x > bound, bound, tl.where(x < -bound, -bound, x))
    tl.store(_address(result, sizes, lane, 0), tl.exp(x), mask=inside)


@triton.jit(do_not_specialize=["count", "steps"])
def lanes(
    reward, value, next_value, done, terminated, rho, mask, gamma, lmbda, first, second,
    sizes, count, steps,
    fixed_gamma: tl.float64, fixed_lmbda: tl.float64, rho_max: tl.float64, c_max: tl.float64,
    KIND: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each thread walks one lane backwards."""
    constants = _constants(first, fixed_gamma, fixed_lmbda, rho_max, c_max)
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    inside = lane < count
    x = tl.zeros((LANES,), constants[0].dtype)
    for back in range(steps):
        t = tl.zeros((LANES,), tl.int64) + (steps - 1 - back)
        a, b, link, real, parts = _step(
            reward, value, next_value, done, terminated, rho, mask, gamma, lmbda,
            sizes, lane, t, inside, steps, constants, KIND,
        )  # fmt: skip
        following = tl.where(link, x, 0.0)
        x = b + a * following
        _emit(first, second, sizes, lane, t, inside, real, x, following, parts, KIND)


@triton.jit(do_not_specialize=["count", "steps", "tiles_per_chunk"])
def tiles(
    reward, value, next_value, done, terminated, rho, mask, gamma, lmbda, first, second,
    sizes, count, steps,
    fixed_gamma: tl.float64, fixed_lmbda: tl.float64, rho_max: tl.float64, c_max: tl.float64,
    summaries, tiles_per_chunk,
    KIND: tl.constexpr, LANES: tl.constexpr, STEPS: tl.constexpr,
    SUMMARIZE: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Each block scans one chunk of time for a few lanes, a tile at a time, newest step first.

    With several chunks it runs twice: first to SUMMARIZE each chunk as one affine map, then to
    compose the maps of the newer chunks into a carry and write the results. V-trace and Retrace
    need ``<x>`` itself, so they scan that, from the next step's coefficients.
    """
    constants = _constants(first, fixed_gamma, fixed_lmbda, rho_max, c_max)
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    in_lanes = lane < count
    chunk = tl.program_id(1)
    column = tl.arange(0, STEPS)[None, :]
    carry = tl.zeros((LANES, 1), constants[0].dtype)
    carry_a = carry + 1
    carry_link = tl.full((LANES, 1), 1, tl.int32)
    if CHUNKS > 1:
        newer = tl.arange(0, CHUNKS)[None, :]
        slot = summaries + (lane * tl.num_programs(1) + newer) * 3
        known = in_lanes & (newer < chunk)
        maps = (
            tl.load(slot, mask=known, other=0),
            tl.load(slot + 1, mask=known, other=0),
            tl.load(slot + 2, mask=known, other=0).to(tl.int32),
        )
        carry = _column(tl.associative_scan(maps, 1, _compose)[1], newer == chunk - 1)

    for tile in range(tiles_per_chunk):
        t = steps - 1 - (chunk.to(tl.int64) * tiles_per_chunk + tile) * STEPS - column
        a, b, link, real, parts = _step(
            reward, value, next_value, done, terminated, rho, mask, gamma, lmbda,
            sizes, lane, t, in_lanes, steps, constants, KIND,
        )  # fmt: skip
        scan_a, scan_b = a, b
        if KIND == VTRACE or KIND == RETRACE:
            ahead = _step(
                reward, value, next_value, done, terminated, rho, mask, gamma, lmbda,
                sizes, lane, t + 1, in_lanes, steps, constants, KIND,
            )  # fmt: skip
            scan_a, scan_b = ahead[0], tl.where(link, ahead[1], 0.0)
        scan_a, scan_b, joined = tl.associative_scan(
            (scan_a, scan_b, link.to(tl.int32)), 1, _compose
        )
        scanned = scan_b + tl.where(joined != 0, scan_a * carry, 0.0)
        oldest = column == STEPS - 1
        carry = _column(scanned, oldest)
        if SUMMARIZE:
            carry_a *= _column(scan_a, oldest)
            carry_link &= _column(joined, oldest)
        else:
            x = scanned
            if KIND == VTRACE or KIND == RETRACE:
                x = b + a * scanned
            _emit(first, second, sizes, lane, t, in_lanes & (t >= 0), real, x, scanned, parts, KIND)

    if SUMMARIZE:
        own = summaries + (lane * tl.num_programs(1) + chunk) * 3
        tl.store(own, carry_a, mask=in_lanes)
        tl.store(own + 1, carry, mask=in_lanes)
        tl.store(own + 2, carry_link.to(carry.dtype), mask=in_lanes)
