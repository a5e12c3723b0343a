# Triton has no lists, so tuples grow in loops.
# mypy: disable-error-code="assignment"
"""The phases of a step that cross hidden units: products with a weight, and the barrier before.

Where the units are split, a program stores its slice, meets the others, and reads whole rows.
A stepwise scan has no barrier. It launches a step once for each of its exchanges: every pass
repeats the earlier ones and gets one exchange further, and only the final one changes the state.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fastrnn.backends.gpu.triton.arithmetic import dot, zeros
from fastrnn.backends.gpu.triton.tile import Shared, Tile, pick

BROKEN = constexpr(1 << 62)  # set in a counter by a program that gave up waiting
TOGETHER = constexpr(4)  # chunks of a held product's left side that share one trip to L2


@triton.jit
def meet(P: constexpr, tile: Tile, shared: Shared) -> tensor:
    """Wait for the group's stores. Return 0, or NaN once any of the group has waited in vain."""
    poison = 0.0
    if not P.whole:
        tl.debug_barrier()
    if P.cooperative:
        counter = shared.counters + tile.group
        seen = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") + 1
        target = tl.minimum(tl.cdiv(seen, P.slices) * P.slices, BROKEN)
        spins = 0
        while (seen < target) & (spins < P.spins):
            seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
            spins += 1
        if seen < target:
            tl.atomic_or(counter, BROKEN, sem="relaxed", scope="gpu")
        tl.debug_barrier()
        poison = tl.where((seen < target) | (seen >= BROKEN), float("nan"), 0.0)
    return poison


@triton.jit
def _chunk(P: constexpr, M: constexpr, tile: Tile, weight: tensor, j: tensor) -> tl.tuple:
    """Read chunk j as one (chunk, units) tile for each of the matrix's outs."""
    within = tl.arange(0, P.chunk)[:, None]
    k = j * M.pitch + within
    mask = (within < M.pitch) & (k < M.depth) & (tile.unit < M.columns)
    rows = weight + M.first + k.to(tl.int64) * M.depth_stride
    tiles = ()
    for out in tl.static_range(constexpr(M.outs)):
        column = (out * M.columns + tile.unit).to(tl.int64)
        tiles += (tl.load(rows + column * M.column_stride, mask, 0),)
    return tiles


@triton.jit
def hold(P: constexpr, M: constexpr, tile: Tile, ahead: tensor, reverse: tensor) -> tl.tuple:
    """Return this direction's weight, and then its chunks if they are to stay on chip."""
    weight = pick(tile, ahead, reverse)
    held = (weight,)
    if P.hold:
        for j in tl.static_range(constexpr(M.chunks)):
            held += (_chunk(P, M, tile, weight, j),)
    return held


@triton.jit
def _accumulate(P: constexpr, left: tensor, right: tl.tuple, totals: tl.tuple) -> tl.tuple:
    PRECISION: constexpr = P.precision
    sums = ()
    for out in tl.static_range(len(totals)):
        sums += (dot(left, right[out], totals[out], PRECISION),)
    return sums


@triton.jit
def _gather(P: constexpr, M: constexpr, rows: tensor, live: tensor, j: tensor) -> tensor:
    k = j * P.chunk + tl.arange(0, P.chunk)[None, :]
    return tl.load(rows + k, live & (k < M.depth), 0, cache_modifier=".cg")  # past L1


@triton.jit
def product(
    P: constexpr,
    M: constexpr,
    tile: Tile,
    held: tl.tuple,
    own: tl.tuple,
    rows: tensor,
    live: tensor,
) -> tl.tuple:
    """Multiply by a weight. The left side is `own` in a whole program, and else lies at `rows`."""
    totals = ()
    for _ in tl.static_range(constexpr(M.outs)):
        totals += (zeros(P.sequences, P.units),)
    if P.whole:
        for j in tl.static_range(constexpr(M.chunks)):
            left = tl.where(live & (tile.unit < M.pitch), own[j], 0.0)
            totals = _accumulate(P, left.to(held[0].dtype.element_ty), held[1 + j], totals)
    elif P.hold:
        for first in tl.static_range(0, constexpr(M.chunks), TOGETHER):
            lefts = ()
            for j in tl.static_range(first, min(first + TOGETHER, M.chunks)):
                lefts += (_gather(P, M, rows, live, j),)
            for j in tl.static_range(len(lefts)):
                totals = _accumulate(P, lefts[j], held[1 + first + j], totals)
    else:
        for j in range(M.chunks):
            right = _chunk(P, M, tile, held[0], j)
            totals = _accumulate(P, _gather(P, M, rows, live, j), right, totals)
    return totals
