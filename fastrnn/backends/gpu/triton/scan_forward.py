"""The forward time loop, for every cell and tiling. The state stays in float32 registers."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fastrnn.backends.gpu.triton import tile as tiles
from fastrnn.backends.gpu.triton.arithmetic import when
from fastrnn.backends.gpu.triton.exchange import hold, meet, product
from fastrnn.backends.gpu.triton.norm import grouped, normalise
from fastrnn.backends.gpu.triton.tile import Shared, Tile, add, multiply, store, vector


class Mail(NamedTuple):
    """The left sides of products, where the units are split. All are (directions, batch, ...)."""

    first: tensor  # h0 times the input mask
    even: tensor  # h times the input mask, before an even step
    odd: tensor
    link: tensor  # what the link's GEMM, or W_hr, multiplies


@triton.jit
def _second_product(
    P: constexpr,
    M: constexpr,
    tile: Tile,
    shared: Shared,
    mail: Mail,
    held: tl.tuple,
    value: tensor,
    live: tensor,
) -> tensor:
    rows = mail.link + tile.state * P.hidden
    if not P.whole:
        store(tile, rows, live, P.hidden, (value,))
        meet(P, tile, shared)
    return product(P, M, tile, held, (value,), rows, live)[0]


@triton.jit
def _save_norm(
    P: constexpr,
    tile: Tile,
    saved: tensor,
    live: tensor,
    hats: tl.tuple,
    scales: tl.tuple,
    AT: constexpr,
    FIRST: constexpr,
) -> None:
    store(tile, saved + AT, live, P.hidden, hats)
    for g in tl.static_range(len(scales)):
        tl.store(saved + P.saved.scales + FIRST + g, scales[g], when(tile.part == 0, live))


@triton.jit(do_not_specialize=["steps", "batch", "rows", "group", "begin", "end", "passes_left"])
def scan_forward(
    P: constexpr,
    job: tl.tuple,
    shared: tl.tuple,
    mail: tl.tuple,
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
    """Run steps [begin, end), counted in each direction's own order, for groups from `group` on."""
    H: constexpr = P.hidden
    GATES: constexpr = P.cell.gates
    RECURRENT: constexpr = P.cell.recurrent_gates
    OTHERS: constexpr = P.cell.extra_states
    DIRECT: constexpr = P.direct
    LINK: constexpr = P.link
    PROJECTION: constexpr = P.projection
    tile = tiles.place(P, shared, steps, batch, group)
    if P.recurrent_rows:
        direct = hold(P, DIRECT, tile, w.w_hh, w_reverse.w_hh)
    b_ih = vector(P, tile, w.b_ih, w_reverse.b_ih, GATES)
    b_hh = vector(P, tile, w.b_hh, w_reverse.b_hh, RECURRENT)
    gain_ih = vector(P, tile, w.gain_ih, w_reverse.gain_ih, GATES)
    gain_hh = vector(P, tile, w.gain_hh, w_reverse.gain_hh, RECURRENT)
    v = vector(P, tile, w.gain_c, w_reverse.gain_c, P.cell.vectors)
    if P.link_gemm:
        link = hold(P, LINK, tile, w.w_hh, w_reverse.w_hh)
        link_gain, link_bias = gain_hh[GATES - 1], b_hh[GATES - 1]
    elif P.link_norm:
        link_gain = vector(P, tile, w.gain_c, w_reverse.gain_c, 1)[0]
        link_bias = vector(P, tile, w.bias_c, w_reverse.bias_c, 1)[0]
    if P.projected:
        projection = hold(P, PROJECTION, tile, w.w_hr, w_reverse.w_hr)
    mask = 1.0
    if shared.input_mask is not None:
        mask = tiles.load_states(P, tile, shared.input_mask, P.width, 1)[0]
    h = tiles.load_states(P, tile, job.h0, P.width, 1)[0]
    c = tiles.load_states(P, tile, job.c0, H, OTHERS)
    poison = tiles.repeated(tile.poison, OTHERS)
    h, c = tiles.resume(P, tile, shared, h, c, begin)

    for i in tl.range(begin, tl.minimum(end, tile.longest), num_stages=P.stages):
        t = tl.where(tile.d == 0, i, tile.longest - 1 - i)
        row, live = tiles.row_at(tile, shared, t, batch), t < tile.length
        own_row = tile.d.to(tl.int64) * rows + row
        x = job.projected + (row * P.directions + tile.d) * P.gate_rows
        x = tiles.load(tile, x, live, H, GATES)
        feeds = live
        if shared.resets is not None:
            reset = tiles.reset_at(tile, shared, t, batch)
            h, c, feeds = tl.where(reset, 0.0, h), tiles.where(~reset, c), feeds & ~reset

        r = ()
        if P.recurrent_rows:
            source = tl.where(i == 0, mail.first, tl.where(i % 2 == 0, mail.even, mail.odd))
            r = product(P, DIRECT, tile, direct, (h * mask,), source + tile.state * P.width, feeds)
        if job.saved is not None:
            saved = job.saved + own_row * P.saved.size
        if P.layer_norm:
            hats, scales = normalise(P, tile, shared, grouped(P, x) + grouped(P, r), 0)
            if job.saved is not None:
                _save_norm(P, tile, saved, live, hats, scales, P.saved.x_hat, 0)
            x, r = multiply(hats[:GATES], gain_ih), multiply(hats[GATES:], gain_hh)
        keep, new_c = P.arithmetic.gate(add(x, b_ih), add(r, b_hh), h, c, v)
        u = P.arithmetic.inner(keep, h, v)

        if P.link_gemm:
            u = _second_product(P, LINK, tile, shared, mail, link, u * mask, live)
        if P.link_norm:
            hats, scales = normalise(P, tile, shared, ((u,),), P.groups)
            if job.saved is not None:
                _save_norm(P, tile, saved, live, hats, scales, P.link_hat, P.groups)
            u = hats[0] * link_gain
        if P.link_gemm or P.link_norm:
            u += link_bias
            if job.saved is not None:
                store(tile, saved + P.saved.u, live, H, (u,))
        new_h = P.arithmetic.output(keep, u, h)
        if P.projected:
            new_h = _second_product(P, PROJECTION, tile, shared, mail, projection, new_h, live)

        if P.zoneout:
            of_h, of_c = tiles.old_shares(P, tile, shared, own_row, live, zoneout)
            new_h, new_c = of_h * h + (1 - of_h) * new_h, tiles.mix(of_c, c, new_c)
        if job.saved is not None:
            store(tile, saved, live, H, keep)
            store(tile, saved + P.saved.h, live, P.width, (h,))
        h, c = tl.where(live, new_h, h), tiles.select(live, new_c, c)
        if not P.whole:
            tiles.store_states(
                tile, tl.where(i % 2 == 0, mail.odd, mail.even), P.width, (h * mask,)
            )
            h += meet(P, tile, shared)
        present = tiles.present(tile, shared, live)
        out, cells = tl.where(live, h, 0.0), tiles.where(live, c)
        tiles.store_step(P, tile, job.out, row, present, P.width, (out + tile.poison,))
        tiles.store_step(P, tile, job.cells, row, present, H, add(cells, poison))

    tiles.suspend(P, tile, shared, h, c, passes_left == 0)
    if (end == steps) & (passes_left == 0):
        tiles.store_states(tile, job.h_n, P.width, (h + tile.poison,))
        tiles.store_states(tile, job.c_n, H, add(c, poison))
        if shared.offsets is None and shared.lengths is not None:
            padding = tl.zeros_like(h) + tile.poison
            of_cells = tiles.repeated(padding, OTHERS)
            for late in range(tile.longest, steps):
                late_row = tiles.row_at(tile, shared, late, batch)
                tiles.store_step(P, tile, job.out, late_row, tile.inside, P.width, (padding,))
                tiles.store_step(P, tile, job.cells, late_row, tile.inside, H, of_cells)
