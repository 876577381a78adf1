# mypy: allow-untyped-defs
"""The Triton kernels of the estimators. ``_recurrence`` gives the equations.

A thread takes four consecutive steps, a *quad*, and solves them in its registers. Only the quads
are scanned across threads. They lie newest first, so that scan runs forwards, while the steps of a
quad ascend, so that in aligned rows each quad is one vector load. A value of the four steps is a
tuple of four ``[LANES, QUADS]`` tiles.

Triton reads annotations as kernel types, so only constants and scalars carry one.
"""

import triton
import triton.language as tl

from torchrl_traj.kernels import _recurrence

RETURNS = tl.constexpr(_recurrence.RETURNS)
GAE = tl.constexpr(_recurrence.GAE)
VTRACE = tl.constexpr(_recurrence.VTRACE)
UNWEIGHTED = tl.constexpr(_recurrence.UNWEIGHTED)
RETRACE = tl.constexpr(_recurrence.RETRACE)
# The factor ``a`` of a step without a link. A factor of 0 would let NaN through.
CUT = tl.constexpr(float("-inf"))


@triton.jit
def _apply(a, b, later):
    return b + tl.where(a != CUT, a * later, 0.0)


@triton.jit
def _compose(later_a, later_b, a, b):
    """The map ``x -> b + a * x`` of some steps followed by later ones."""
    return tl.where((a != CUT) & (later_a != CUT), a * later_a, CUT), _apply(a, b, later_b)


@triton.jit
def _compose_both(later_a, later_b, unused_a, unused_b, a, b, after_a, after_b):
    """Composes the maps of a run of quads with its oldest quad, and without it."""
    a, b = _compose(later_a, later_b, a, b)
    after_a, after_b = _compose(later_a, later_b, after_a, after_b)
    return a, b, after_a, after_b


@triton.jit
def _pick(tile, wanted):
    return tl.sum(tl.where(wanted, tile, 0.0), 1, keep_dims=True)


@triton.jit
def _load(source, place, absent, ROWS: tl.constexpr):
    """An operand at the four steps. ``absent`` stands in for None."""
    at, hop, inside, row_at, row_inside = place
    if source is None:
        return absent, absent, absent, absent
    elif ROWS:
        row = tl.load(source + row_at, mask=row_inside, other=0)
        even, odd = tl.split(tl.reshape(row, (at.shape[0], at.shape[1], 2, 2)))
        x0, x2 = tl.split(even)
        x1, x3 = tl.split(odd)
        return x0, x1, x2, x3
    else:
        return (
            tl.load(source + at, mask=inside[0], other=0),
            tl.load(source + at + hop, mask=inside[1], other=0),
            tl.load(source + at + 2 * hop, mask=inside[2], other=0),
            tl.load(source + at + 3 * hop, mask=inside[3], other=0),
        )


@triton.jit
def _store(target, place, x, ROWS: tl.constexpr):
    at, hop, inside, row_at, row_inside = place
    if ROWS:
        row = tl.join(tl.join(x[0], x[2]), tl.join(x[1], x[3]))
        tl.store(target + row_at, tl.reshape(row, row_at.shape), mask=row_inside)
    else:
        for j in tl.static_range(4):
            tl.store(target + at + j * hop, x[j], mask=inside[j])


@triton.jit
def _step(operands, real, caps, J: tl.constexpr, KIND: tl.constexpr, WEIGHTED: tl.constexpr):
    """Step J of each quad: (a, b), then the (target, value, decay, weight) that results need."""
    reward, value, next_value, done, terminated, rho, gamma, lmbda = operands
    dtype = caps[0].dtype
    ended = terminated[J] != 0
    link = real[J] & real[J + 1] & ~ended & (done[J] == 0)
    unused = ended
    if KIND == RETURNS:
        unused = ended | link
    decay, baseline = gamma[J].to(dtype), value[J].to(dtype)
    target = reward[J].to(dtype) + decay * tl.where(unused, 0.0, next_value[J].to(dtype))
    decay = tl.where(link, decay * lmbda[J].to(dtype), CUT)
    a, b, weight = decay, target - baseline, rho[J].to(dtype)
    if WEIGHTED:
        a = tl.where(link, a * tl.where(weight > caps[1], caps[1], weight), CUT)
        weight = tl.where(weight > caps[0], caps[0], weight)
        b = b * weight
        if KIND == RETURNS:
            b = b + baseline
    return a, tl.where(real[J], b, 0.0), (target, baseline, decay, weight)


@triton.jit
def _results(step, real, later, KIND: tl.constexpr):
    """A step's x and its two results, given x at the next step."""
    target, baseline, decay, weight = step[2]
    x = _apply(step[0], step[1], later)
    first = x
    if KIND >= VTRACE:
        first = _apply(decay, target, later)
        if KIND == VTRACE:
            first = weight * (first - baseline)
        elif KIND == UNWEIGHTED:
            first -= baseline
    return x, tl.where(real, first, 0.0), tl.where(real, x + baseline, 0.0)


@triton.jit(do_not_specialize=["lanes", "steps", "inner", "tiles_per_chunk"])
def scan(
    reward, value, next_value, done, terminated, rho, mask, gamma, lmbda, first, second, summaries,
    fixed_gamma: tl.float64, fixed_lmbda: tl.float64, rho_max: tl.float64, c_max: tl.float64,
    lanes, steps, inner, tiles_per_chunk,
    KIND: tl.constexpr, LAYOUT: tl.constexpr, ALIGNED: tl.constexpr, WIDE: tl.constexpr,
    LANES: tl.constexpr, QUADS: tl.constexpr, LOOPS: tl.constexpr,
    SUMMARIZE: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    """Each block solves one chunk of time for a few lanes, a tile at a time, newest tile first.

    LAYOUT is "rows" for ``[lanes, steps]``, "columns" for ``[steps, lanes]``, or "mixed" for
    ``[outer, steps, inner]``. ALIGNED says that the innermost size is a multiple of 4, and WIDE
    that offsets need 64 bits. With several chunks the kernel runs twice: first to SUMMARIZE each
    chunk as one map, then to start each chunk from the maps of the newer ones.
    """
    ROWS: tl.constexpr = LAYOUT == "rows"
    zero = tl.zeros((LANES, QUADS), first.dtype.element_ty)
    caps = tl.full((), rho_max, zero.dtype), tl.full((), c_max, zero.dtype)
    block, chunk = tl.program_id(0), tl.program_id(1)
    if WIDE:
        block, steps, inner = block.to(tl.int64), steps.to(tl.int64), inner.to(tl.int64)
    # Rounding changes no value here. It shows the compiler the alignment.
    if ALIGNED and ROWS:
        steps = steps // 4 * 4
    elif ALIGNED:
        lanes, inner = lanes // 4 * 4, inner // 4 * 4
    lane = block * LANES + tl.arange(0, LANES)[:, None]
    in_lanes = lane < lanes
    if LAYOUT == "rows":
        origin, hop = lane * steps, 1
    elif LAYOUT == "columns":
        origin, hop = lane, inner
    else:
        origin, hop = lane // inner * (steps * inner) + lane % inner, inner
    quad = tl.arange(0, QUADS)[None, :]
    # The steps of a tile as a row is loaded: quads descend, and the steps of each ascend.
    order = tl.arange(0, 4 * QUADS) ^ (4 * QUADS - 4)
    order = tl.max_contiguous(tl.multiple_of(order, 4), 4)[None, :]

    carry = tl.zeros((LANES, 1), zero.dtype)
    carry_a = carry + 1
    if CHUNKS > 1:
        newer = tl.arange(0, CHUNKS)[None, :]
        slot = summaries + (lane * tl.num_programs(1) + newer) * 2
        known = in_lanes & (newer < chunk)
        maps = tl.load(slot, mask=known, other=0), tl.load(slot + 1, mask=known, other=0)
        carry = _pick(tl.associative_scan(maps, 1, _compose)[1], newer == chunk - 1)

    for tile in range(tiles_per_chunk if LOOPS else 1):
        start = ((tl.num_programs(1) - chunk) * tiles_per_chunk - 1 - tile) * (4 * QUADS)
        t = start + (QUADS - 1 - quad) * 4
        inside = (
            in_lanes & (t < steps),
            in_lanes & (t + 1 < steps),
            in_lanes & (t + 2 < steps),
            in_lanes & (t + 3 < steps),
        )
        at = origin + t * hop
        place = at, hop, inside, origin + (start + order), in_lanes & (start + order < steps)
        operands = (
            _load(reward, place, zero, ROWS),
            _load(value, place, zero, ROWS),
            _load(next_value, place, zero, ROWS),
            _load(done, place, zero, ROWS),
            _load(terminated, place, zero, ROWS),
            _load(rho, place, zero, ROWS),
            _load(gamma, place, zero + tl.full((), fixed_gamma, zero.dtype), ROWS),
            _load(lmbda, place, zero + tl.full((), fixed_lmbda, zero.dtype), ROWS),
        )
        # Only returns must know whether the step after a quad is masked: for the other kinds, its
        # x of 0 has the effect of a missing link.
        beyond = in_lanes & (t + 4 < steps)
        if mask is not None and KIND == RETURNS:
            beyond = tl.load(mask + at + 4 * hop, mask=beyond, other=0) != 0
        real = inside[0], inside[1], inside[2], inside[3], beyond
        if mask is not None:
            flags = _load(mask, place, zero, ROWS)
            real = flags[0] != 0, flags[1] != 0, flags[2] != 0, flags[3] != 0, beyond

        s0 = _step(operands, real, caps, 0, KIND, rho is not None)
        s1 = _step(operands, real, caps, 1, KIND, rho is not None)
        s2 = _step(operands, real, caps, 2, KIND, rho is not None)
        s3 = _step(operands, real, caps, 3, KIND, rho is not None)
        a, b = _compose(s3[0], s3[1], s2[0], s2[1])
        a, b = _compose(a, b, s1[0], s1[1])
        a, b = _compose(a, b, s0[0], s0[1])
        a, b, after_a, after_b = tl.associative_scan((a, b, zero + 1, zero), 1, _compose_both)
        if SUMMARIZE:
            oldest = quad == QUADS - 1
            carry_a, carry = _compose(carry_a, carry, _pick(a, oldest), _pick(b, oldest))
        else:
            r3 = _results(s3, real[3], _apply(after_a, after_b, carry), KIND)
            r2 = _results(s2, real[2], r3[0], KIND)
            r1 = _results(s1, real[1], r2[0], KIND)
            r0 = _results(s0, real[0], r1[0], KIND)
            _store(first, place, (r0[1], r1[1], r2[1], r3[1]), ROWS)
            if second is not None:
                _store(second, place, (r0[2], r1[2], r2[2], r3[2]), ROWS)
            if LOOPS:
                carry = _pick(r0[0], quad == QUADS - 1)

    if SUMMARIZE:
        own = summaries + (lane * tl.num_programs(1) + chunk) * 2
        tl.store(own, carry_a, mask=in_lanes)
        tl.store(own + 1, carry, mask=in_lanes)


@triton.jit
def ratio(target, behavior, result, limit: tl.float64, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    bound = tl.full((BLOCK,), limit, result.dtype.element_ty)
    x = tl.load(target + at, mask=inside, other=0).to(bound.dtype)
    x -= tl.load(behavior + at, mask=inside, other=0).to(bound.dtype)
    x = tl.where(x > bound, bound, tl.where(x < -bound, -bound, x))
    tl.store(result + at, tl.exp(x), mask=inside)
