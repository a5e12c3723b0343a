"""The rules that cut a layer into programs. Each gives a Tiling, or says why it cannot."""

from collections.abc import Callable
from typing import NamedTuple

from fastrnn.backends.cells import CELLS
from fastrnn.backends.triton.launch import Card, block, cdiv
from fastrnn.backends.triton.plan import Layer, Tiling

REGISTER_BYTES = 512  # what each thread can spare for weights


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
    """One program has all the units, and all the weights in its registers."""
    units = block(problem.size)
    warps = min(units // 8, 8)
    weights = problem.blocks * units * units * problem.itemsize
    if weights > REGISTER_BYTES * 32 * warps or (problem.scalar and units > 32):
        return "the recurrent weights do not fit in one program"
    return Tiling(16, units, warps, units, hold=True, stepwise=False)


def held(problem: Problem) -> Tiling | str:
    """A cooperative grid, whose programs each keep a slice of the weights on chip."""
    card, chunk = problem.card, min(256 // problem.itemsize, block(problem.size))
    depth = cdiv(problem.size, chunk) * chunk
    if problem.scalar or problem.size <= 16:
        return "holding slices needs tensor cores and more than 16 units"
    # Sixteen sequences keep the weights in registers, where each warp has eight units.
    if problem.blocks * depth * 8 * problem.itemsize <= REGISTER_BYTES * 32:
        return _fitting(problem, Tiling(16, 32, 4, chunk, hold=True, stepwise=False))
    for units in (16, 32):
        weights = problem.blocks * depth * units * problem.itemsize
        room = card.shared_bytes - 2 * 64 * chunk * problem.itemsize
        if card.wide_dot and weights <= room and problem.programs(64, units) <= card.processors:
            return Tiling(64, units, units // 4, chunk, hold=True, stepwise=False)
    return "the recurrent weights do not fit on chip"


def _streaming(problem: Problem, stepwise: bool) -> Tiling:
    """The smallest tiles that give each processor at most one program, or else the largest."""
    shapes = [(16, 16, 2), (16, 32, 4), (32, 32, 4), (64, 32, 8)]
    if problem.scalar or problem.layer.layer_norm:
        shapes.pop()
    fits = (shape for shape in shapes if problem.programs(*shape[:2]) <= problem.card.processors)
    chunk = min(16 if problem.scalar else 128 // problem.itemsize, block(problem.size))
    return Tiling(*next(fits, shapes[-1]), chunk, hold=False, stepwise=stepwise)


def _fitting(problem: Problem, tiling: Tiling) -> Tiling | str:
    if cdiv(problem.size, tiling.units) > problem.card.processors:
        return "the layer has more slices than the card has processors"
    return tiling


def streamed(problem: Problem) -> Tiling | str:
    """A cooperative grid that reads the weights from L2 at each step."""
    return _fitting(problem, _streaming(problem, stepwise=False))


def stepwise(problem: Problem) -> Tiling | str:
    """A launch for each step, or for each of its exchanges. It takes any size."""
    return _streaming(problem, stepwise=True)


Rule = Callable[[Problem], Tiling | str]
RULES: list[Rule] = [resident, held, streamed, stepwise]
