"""The rules that cut a layer into programs. Each gives a Tiling, or says why it cannot."""

from collections.abc import Callable
from typing import NamedTuple

from fastrnn.backends.gpu.triton.launch import Card, block, cdiv
from fastrnn.backends.gpu.triton.plan import Layer, Tiling
from fastrnn.cells import CELLS

SHAPES = [(16, 16, 2), (16, 32, 4), (32, 32, 4), (64, 32, 8)]  # sequences, units, warps


class Problem(NamedTuple):
    layer: Layer
    itemsize: int
    batch: int  # rounded up to a power of two
    card: Card

    @property
    def size(self) -> int:
        return max(self.layer.hidden, self.layer.width)

    @property
    def blocks(self) -> int:
        """How many matrices of at most (size, size) a step multiplies by."""
        return CELLS[self.layer.cell].gates + self.layer.projected

    @property
    def scalar(self) -> bool:
        """Whether the dots run without tensor cores, and so need far more registers."""
        return self.itemsize == 4 and self.layer.precision == "ieee"

    def programs(self, sequences: int, units: int) -> int:
        return cdiv(self.batch, sequences) * self.layer.directions * cdiv(self.size, units)


def resident(problem: Problem) -> Tiling | str:
    """One program has all the units, and all the weights in its shared memory."""
    units, cell = block(problem.size), CELLS[problem.layer.cell]
    # Tiles of 16 sequences: the products' left sides, and what backward reads a step ahead.
    tiles = cell.keeps + 3 + (2 * cell.gates + 2) * problem.layer.layer_norm
    needed = (problem.blocks * units + 16 * tiles) * units * problem.itemsize
    if needed > problem.card.shared_bytes - 1024 or units > (32 if problem.scalar else 128):
        return "the recurrent weights do not fit in one program"
    return Tiling(16, units, min(units // 8, 8), units, hold=True, stepwise=False)


def held(problem: Problem) -> Tiling | str:
    """A cooperative grid, whose programs each keep a slice of the weights in shared memory."""
    if problem.scalar or problem.size <= 16:
        return "holding slices needs tensor cores and more than 16 units"
    card, chunk = problem.card, min(128 // problem.itemsize, block(problem.size))
    depth = cdiv(problem.size, chunk) * chunk
    for waves in (1, 2):
        for sequences, units, warps in SHAPES[:2]:  # taller tiles spill in the unrolled product
            needed = (problem.blocks * depth * units + 4 * sequences * chunk) * problem.itemsize
            at_once = card.processors - card.processors % cdiv(problem.size, units)
            fits = problem.programs(sequences, units) <= waves * at_once
            if fits and needed <= card.shared_bytes - 1024:
                return Tiling(sequences, units, warps, chunk, hold=True, stepwise=False)
    return "the recurrent weights do not fit on chip"


def _streaming(problem: Problem, stepwise: bool) -> Tiling:
    """The smallest tiles that give each processor at most one program, or else the largest."""
    shapes = SHAPES[:-1] if problem.scalar or problem.layer.layer_norm else SHAPES
    fits = (shape for shape in shapes if problem.programs(*shape[:2]) <= problem.card.processors)
    shape = next(fits, shapes[-1])
    chunk_bytes = 64 if problem.scalar or shape == SHAPES[-1] else 128  # more would spill
    chunk = min(chunk_bytes // problem.itemsize, block(problem.size))
    return Tiling(*shape, chunk, hold=False, stepwise=stepwise)


def streamed(problem: Problem) -> Tiling | str:
    """A cooperative grid that reads the weights from L2 at each step."""
    tiling = _streaming(problem, stepwise=False)
    if cdiv(problem.size, tiling.units) > problem.card.processors:
        return "the layer has more slices than the card has processors"
    return tiling


def wide(problem: Problem) -> Tiling | str:
    """The largest streamed tile on its side: more reads of the weights, but fewer of the state."""
    tiling = _streaming(problem, stepwise=False)
    if tiling[:3] != SHAPES[-1] or not 1 < cdiv(problem.size, 64) <= problem.card.processors:
        return "wide tiles are for layers that fill the card"
    return tiling._replace(sequences=32, units=64, chunk=16)


def stepwise(problem: Problem) -> Tiling | str:
    """A launch for each step, or for each of its exchanges. It takes any size."""
    return _streaming(problem, stepwise=True)


Rule = Callable[[Problem], Tiling | str]
RULES: list[Rule] = [resident, held, streamed, wide, stepwise]
