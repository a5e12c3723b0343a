# Triton has no lists, so tuples grow in loops.
# mypy: disable-error-code="assignment"
"""Layer norm inside a scan. A group is a tuple of tiles that are normalised together.

FIRST is the index of the first group among the step's norms.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fastrnn.backends.gpu.triton.exchange import meet
from fastrnn.backends.gpu.triton.tile import Shared, Tile, multiply
from fastrnn.cells.registry import NORM_EPSILON

EPSILON = constexpr(NORM_EPSILON)


@triton.jit
def grouped(P: constexpr, gates: tl.tuple) -> tl.tuple:
    if len(gates) > P.cell.norm_split:
        groups = (gates[: P.cell.norm_split], gates[P.cell.norm_split :])
    elif len(gates) > 0:
        groups = (gates,)
    else:
        groups = ()
    return groups


@triton.jit
def _row_sum(P: constexpr, tile: Tile, group: tl.tuple) -> tensor:
    total = group[0]
    for i in tl.static_range(1, len(group)):
        total += group[i]
    return tl.sum(tl.where(tile.unit < P.hidden, total, 0.0), 1, keep_dims=True)


@triton.jit
def _share(P: constexpr, tile: Tile, shared: Shared, sums: tl.tuple, FIRST: constexpr) -> tl.tuple:
    """Turn this program's (sequences, 1) sums into everyone's, as (sequences, slices)."""
    if not P.whole:
        rows = shared.moments + (tile.state * (P.groups + 1) + FIRST) * (2 * P.slices)
        for i in tl.static_range(len(sums)):
            tl.store(rows + i * P.slices + tile.part, sums[i], tile.inside)
        meet(P, tile, shared)
        part = tl.arange(0, P.slice_block)[None, :]
        mask, parts = tile.inside & (part < P.slices), ()
        for i in tl.static_range(len(sums)):
            parts += (tl.load(rows + i * P.slices + part, mask, 0, cache_modifier=".cg"),)
        sums = parts
    return sums


@triton.jit
def _units_in(P: constexpr, part: tensor) -> tensor:
    return tl.minimum(tl.maximum(P.hidden - part * P.units, 0), P.units).to(tl.float32)


@triton.jit
def _centred(group: tl.tuple, mean: tensor, scale: tensor) -> tl.tuple:
    values = ()
    for i in tl.static_range(len(group)):
        values += ((group[i] - mean) * scale,)
    return values


@triton.jit
def normalise(
    P: constexpr, tile: Tile, shared: Shared, groups: tl.tuple, FIRST: constexpr
) -> tl.tuple:
    """Return all the normalised tiles in one tuple, and each group's 1 / deviation."""
    sums = ()
    for g in tl.static_range(len(groups)):  # about each slice's own mean, so that nothing cancels
        mean = _row_sum(P, tile, groups[g]) / tl.maximum(_units_in(P, tile.part), 1.0)
        mean /= len(groups[g])
        centred = _centred(groups[g], mean, 1.0)
        sums += (mean, _row_sum(P, tile, multiply(centred, centred)))
    sums = _share(P, tile, shared, sums, FIRST)
    weight = _units_in(P, tl.arange(0, P.slice_block)[None, :]) / P.hidden
    hats, scales = (), ()
    for g in tl.static_range(len(groups)):
        mean = tl.sum(sums[2 * g] * weight, 1, keep_dims=True)
        apart = sums[2 * g] - mean
        variance = sums[2 * g + 1] / (P.hidden * len(groups[g])) + apart * apart * weight
        scale = tl.rsqrt(tl.sum(variance, 1, keep_dims=True) + EPSILON)
        hats += _centred(groups[g], mean, scale)
        scales += (scale,)
    return hats, scales


@triton.jit
def normalise_grad(
    P: constexpr,
    tile: Tile,
    shared: Shared,
    grads: tl.tuple,
    hats: tl.tuple,
    saved: tensor,
    live: tensor,
    FIRST: constexpr,
) -> tl.tuple:
    """Take the groups of normalised values and of their gradients; return one tuple of tiles."""
    sums = ()
    for g in tl.static_range(len(grads)):
        sums += (_row_sum(P, tile, grads[g]), _row_sum(P, tile, multiply(grads[g], hats[g])))
    sums = _share(P, tile, shared, sums, FIRST)
    results = ()
    for g in tl.static_range(len(grads)):
        scale = tl.load(saved + P.saved.scales + FIRST + g, live, 0).to(tl.float32)
        mean = tl.sum(sums[2 * g], 1, keep_dims=True) / (P.hidden * len(grads[g]))
        along = tl.sum(sums[2 * g + 1], 1, keep_dims=True) / (P.hidden * len(grads[g]))
        for i in tl.static_range(len(grads[g])):
            results += ((grads[g][i] - mean - hats[g][i] * along) * scale,)
    return results
