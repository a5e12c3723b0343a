"""The rules that cut a layer into programs. Each gives a Tiling, or says why it cannot."""

from collections.abc import Callable
from typing import NamedTuple

from fastrnn.backends.gpu.catalog import Card
from fastrnn.backends.gpu.triton.exchange import TOGETHER
from fastrnn.backends.gpu.triton.launch import block, cdiv
from fastrnn.backends.gpu.triton.plan import Tiling, units_stand_alone
from fastrnn.calls import Problem
from fastrnn.cells.registry import CELLS

TILES = [(16, 16, 2), (16, 32, 4), (32, 32, 4), (64, 32, 8)]  # sequences, units, warps


class Shape(NamedTuple):
    layer: Problem
    batch: int  # rounded up to a power of two
    card: Card

    @property
    def size(self) -> int:
        return max(self.layer.hidden, self.layer.width)

    @property
    def blocks(self) -> int:
        """How many matrices of at most (size, size) a step multiplies by."""
        return CELLS[self.layer.cell].recurrent_gates + self.layer.projected

    @property
    def scalar(self) -> bool:
        """Whether the dots run without tensor cores, and so need far more registers."""
        return self.layer.dtype.itemsize == 4 and not self.layer.tf32

    def programs(self, sequences: int, units: int) -> int:
        return cdiv(self.batch, sequences) * self.layer.directions * cdiv(self.size, units)


def resident(shape: Shape) -> Tiling | str:
    """One program has all the units, and all the weights in its shared memory."""
    if units_stand_alone(shape.layer):  # then any slice of them will do
        return Tiling(16, 16, 4, 16, hold=True, stepwise=False)
    units, cell = block(shape.size), CELLS[shape.layer.cell]
    # Tiles of 16 sequences: the products' left sides, and what backward reads a step ahead.
    tiles = (
        max(cell.keeps, cell.gates)
        + 3
        + (cell.gates + cell.recurrent_gates + 2) * ("layer_norm" in shape.layer.options)
    )
    needed = (shape.blocks * units + 16 * tiles) * units * shape.layer.dtype.itemsize
    if needed > shape.card.shared_bytes - 1024 or units > (32 if shape.scalar else 128):
        return "the recurrent weights do not fit in one program"
    return Tiling(16, units, min(units // 8, 8), units, hold=True, stepwise=False)


def held(shape: Shape) -> Tiling | str:
    """A cooperative grid, whose programs each keep a slice of the weights in shared memory."""
    if shape.scalar or shape.size <= 16:
        return "holding slices needs tensor cores and more than 16 units"
    card, chunk = shape.card, min(128 // shape.layer.dtype.itemsize, block(shape.size))
    depth = cdiv(shape.size, chunk) * chunk
    for waves in (1, 2):
        for sequences, units, warps in TILES[:2]:  # taller tiles spill in the unrolled product
            needed = (
                shape.blocks * depth * units + TOGETHER.value * sequences * chunk
            ) * shape.layer.dtype.itemsize
            at_once = card.processors - card.processors % cdiv(shape.size, units)
            fits = shape.programs(sequences, units) <= waves * at_once
            if fits and needed <= card.shared_bytes - 1024:
                return Tiling(sequences, units, warps, chunk, hold=True, stepwise=False)
    return "the recurrent weights do not fit on chip"


def _streaming(shape: Shape, stepwise: bool) -> Tiling:
    """The smallest tiles that give each processor at most one program, or else the largest."""
    tiles = TILES[:-1] if shape.scalar or "layer_norm" in shape.layer.options else TILES
    fits = (tile for tile in tiles if shape.programs(*tile[:2]) <= shape.card.processors)
    tile = next(fits, tiles[-1])
    chunk_bytes = 64 if shape.scalar or tile == TILES[-1] else 128  # more would spill
    chunk = min(chunk_bytes // shape.layer.dtype.itemsize, block(shape.size))
    if tile == TILES[-1] and shape.card.capability != (9, 0):  # only Hopper's dots read in place
        chunk = 16
    return Tiling(*tile, chunk, hold=False, stepwise=stepwise)


def streamed(shape: Shape) -> Tiling | str:
    """A cooperative grid that reads the weights from L2 at each step."""
    tiling = _streaming(shape, stepwise=False)
    if cdiv(shape.size, tiling.units) > shape.card.processors:
        return "the layer has more slices than the card has processors"
    return tiling


def wide(shape: Shape) -> Tiling | str:
    """The largest streamed tile on its side: more reads of the weights, but fewer of the state."""
    tiling = _streaming(shape, stepwise=False)
    if tiling[:3] != TILES[-1] or not 1 < cdiv(shape.size, 64) <= shape.card.processors:
        return "wide tiles are for layers that fill the card"
    return tiling._replace(sequences=32, units=64, chunk=16)


def stepwise(shape: Shape) -> Tiling | str:
    """A launch for each step, or for each of its exchanges. It takes any size."""
    return _streaming(shape, stepwise=True)


Rule = Callable[[Shape], Tiling | str]
# Each rule, with its tier: every tiling that is tried has to be compiled.
RULES: dict[Rule, int] = {resident: 0, held: 1, streamed: 2, wide: 2, stepwise: 3}
