# Triton has no lists, so tuples grow in loops.
# mypy: disable-error-code="assignment"
"""The backward time loop, for every cell and tiling.

The left side of each product is a result that the weight gradients need anyway, so programs read
each other's slices from there.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fastrnn.backends.gpu.triton import tile as tiles
from fastrnn.backends.gpu.triton.arithmetic import when, zeros
from fastrnn.backends.gpu.triton.exchange import hold, meet, product
from fastrnn.backends.gpu.triton.norm import grouped, normalise_grad
from fastrnn.backends.gpu.triton.tile import Tile, add, load, multiply, store, vector, where


@triton.jit
def _add_to_vector(P: constexpr, tile: Tile, sums: tensor, mask: tensor, grads: tl.tuple) -> None:
    """Each sum has one owner, so its order is fixed; an atomic just saves waiting for a load."""
    for i in tl.static_range(len(grads)):
        pointers = sums + i * P.hidden + tile.unit
        tl.atomic_add(pointers, grads[i], mask & (tile.unit < P.hidden), sem="relaxed")


@triton.jit
def _affine_grad(
    P: constexpr,
    tile: Tile,
    bias_sums: tensor,
    gain_sums: tensor,
    mask: tensor,
    grads: tl.tuple,
    hats: tl.tuple,
    gains: tl.tuple,
) -> tl.tuple:
    _add_to_vector(P, tile, bias_sums, mask, grads)
    _add_to_vector(P, tile, gain_sums, mask, multiply(grads, hats))
    return multiply(grads, gains)


@triton.jit
def _clear(P: constexpr, tile: Tile, job: tl.tuple, row: tensor, APART: constexpr) -> None:
    """Write the results of a step that is padding for the whole tile."""
    zero = (zeros(P.sequences, P.units),)
    gates = tiles.repeated(zero[0], P.cell.gates)
    tiles.store_step(P, tile, job.d_projected, row, tile.inside, P.hidden, gates)
    if APART:
        recurrent = tiles.repeated(zero[0], P.cell.recurrent_gates)
        tiles.store_step(P, tile, job.d_recurrent, row, tile.inside, P.hidden, recurrent)
    tiles.store_step(P, tile, job.link, row, tile.inside, P.hidden, zero)
    tiles.store_step(P, tile, job.d_new_h, row, tile.inside, P.width, zero)


@triton.jit(do_not_specialize=["steps", "batch", "rows", "group", "begin", "end", "passes_left"])
def scan_backward(
    P: constexpr,
    job: tl.tuple,
    shared: tl.tuple,
    w: tl.tuple,
    w_reverse: tl.tuple,
    zoneout: tensor,
    steps: tensor,
    batch: tensor,
    rows: tensor,
    group: tensor,
    begin: tensor,
    end: tensor,
    passes_left: tensor,
) -> None:
    """Undo steps [begin, end), counted from each direction's last, for groups from `group` on."""
    H: constexpr = P.hidden
    GATES: constexpr = P.cell.gates
    G: constexpr = P.gate_rows
    R: constexpr = P.recurrent_rows
    OTHERS: constexpr = P.cell.extra_states
    APART: constexpr = P.layer_norm or not P.cell.additive
    DIRECT: constexpr = P.direct
    LINK: constexpr = P.link
    PROJECTION: constexpr = P.projection
    tile = tiles.place(P, shared, steps, batch, group)
    if R:
        direct = hold(P, DIRECT, tile, w.w_hh, w_reverse.w_hh)
    gain_ih = vector(P, tile, w.gain_ih, w_reverse.gain_ih, GATES)
    gain_hh = vector(P, tile, w.gain_hh, w_reverse.gain_hh, P.cell.recurrent_gates)
    v = vector(P, tile, w.gain_c, w_reverse.gain_c, P.cell.vectors)
    d_v = tiles.repeated(zeros(P.sequences, P.units), P.cell.vectors)
    if P.link_gemm:
        link = hold(P, LINK, tile, w.w_hh, w_reverse.w_hh)
        link_gain = (gain_hh[GATES - 1],)
    elif P.link_norm:
        link_gain = vector(P, tile, w.gain_c, w_reverse.gain_c, 1)
    if P.projected:
        projection = hold(P, PROJECTION, tile, w.w_hr, w_reverse.w_hr)
    if job.d_vectors is not None:
        sums = job.d_vectors + tile.state * P.sums.size
        if P.link_gemm:
            link_bias_sums = sums + P.sums.b_hh + P.direct_rows
            link_gain_sums = sums + P.sums.gain_hh + P.direct_rows
        else:
            link_bias_sums, link_gain_sums = sums + P.sums.bias_c, sums + P.sums.gain_c
    mask = 1.0
    if shared.input_mask is not None:
        mask = tiles.load_states(P, tile, shared.input_mask, P.width, 1)[0]
    dh = tiles.load_states(P, tile, job.d_h_n, P.width, 1)[0]
    dc = tiles.load_states(P, tile, job.d_c_n, H, OTHERS)
    dh, dc = tiles.resume(P, tile, shared, dh, dc, begin)

    for i in tl.range(begin, tl.minimum(end, tile.longest), num_stages=P.stages):
        t = tl.where(tile.d == 0, tile.longest - 1 - i, i)
        row, live = tiles.row_at(tile, shared, t, batch), t < tile.length
        own_row, slot = tile.d.to(tl.int64) * rows + row, row * P.directions + tile.d
        present, counts = tiles.present(tile, shared, live), when(passes_left == 0, live)
        saved = job.saved + own_row * P.saved.size
        keep = load(tile, saved, live, H, P.cell.keeps)
        h = load(tile, saved + P.saved.h, live, P.width, 1)[0]
        inner = P.arithmetic.inner(keep, h, v)
        u = inner
        if P.link_gemm or P.link_norm:
            u = load(tile, saved + P.saved.u, live, H, 1)[0]

        grad, grad_c = dh, dc
        if job.d_out is not None:
            grad += load(tile, job.d_out + slot * P.width, live, P.width, 1)[0]
        if job.d_cells is not None:
            grad_c = add(grad_c, load(tile, job.d_cells + slot * (OTHERS * H), live, H, OTHERS))
        old_dh = 0.0
        if P.zoneout:
            of_h, of_c = tiles.old_shares(P, tile, shared, own_row, live, zoneout)
            old_dh, old_dc = of_h * grad, multiply(of_c, grad_c)
            grad, grad_c = (1 - of_h) * grad, tiles.mix(of_c, tiles.repeated(0.0, OTHERS), grad_c)
        if P.projected:
            left, at = where(live, (grad,)), job.d_new_h + slot * P.width
            store(tile, at, present, P.width, left)
            unprojected = where(live, (P.arithmetic.output(keep, u, h),))
            store(tile, job.link + slot * H, present, H, unprojected)
            meet(P, tile, shared)
            grad = product(P, PROJECTION, tile, projection, left, at, live)[0]
        du, part, output_dh = P.arithmetic.output_grad(keep, u, h, grad)

        if P.link_norm:
            hat = load(tile, saved + P.link_hat, live, H, 1)
            d_hat = _affine_grad(
                P, tile, link_bias_sums, link_gain_sums, counts, (du,), hat, link_gain
            )
            du = normalise_grad(P, tile, shared, (d_hat,), (hat,), saved, live, P.groups)[0]
        if P.link_gemm:
            left, at = where(live, (du,)), job.d_recurrent + slot * R + P.direct_rows
            store(tile, at, present, H, left)
            store(tile, job.link + slot * H, present, H, where(live, (inner * mask,)))
            meet(P, tile, shared)
            du = product(P, LINK, tile, link, left, at, live)[0] * mask
        dx, dr, inner_dh, new_dc, dv = P.arithmetic.inner_grad(keep, h, v, du, grad_c, part)
        d_v = add(d_v, where(counts, dv))

        if P.layer_norm:
            x_hat = load(tile, saved + P.saved.x_hat, live, H, GATES)
            r_hat = load(tile, saved + P.saved.r_hat, live, H, P.cell.direct_gates)
            dx = _affine_grad(P, tile, sums, sums + P.sums.gain_ih, counts, dx, x_hat, gain_ih)
            dr = _affine_grad(
                P, tile, sums + P.sums.b_hh, sums + P.sums.gain_hh, counts, dr, r_hat, gain_hh
            )
            grads, hats = grouped(P, dx) + grouped(P, dr), grouped(P, x_hat) + grouped(P, r_hat)
            both = normalise_grad(P, tile, shared, grads, hats, saved, live, 0)
            dx, dr = both[:GATES], both[GATES:]
        store(tile, job.d_projected + slot * G, present, H, where(live, dx))
        at = job.d_recurrent + slot * R
        if APART:
            store(tile, at, present, H, where(live, dr))
        old_dh += meet(P, tile, shared)
        if R:
            old_dh += product(P, DIRECT, tile, direct, dr, at, counts)[0] * mask

        if P.zoneout:
            new_dc = add(new_dc, old_dc)
        dh, dc = tl.where(live, old_dh + output_dh + inner_dh, dh), tiles.select(live, new_dc, dc)
        if shared.resets is not None:
            reset = tiles.reset_at(tile, shared, t, batch)
            dh, dc = tl.where(reset, 0.0, dh), where(~reset, dc)

    if P.cell.vectors:
        _add_to_vector(P, tile, sums + P.sums.gain_c, tile.inside, d_v)
    tiles.suspend(P, tile, shared, dh, dc, passes_left == 0)
    if (end == steps) & (passes_left == 0):
        tiles.store_states(tile, job.d_h0, P.width, (dh,))
        tiles.store_states(tile, job.d_c0, H, dc)
        if shared.offsets is None and shared.lengths is not None:
            for late in range(tile.longest, steps):
                _clear(P, tile, job, tiles.row_at(tile, shared, late, batch), APART)
