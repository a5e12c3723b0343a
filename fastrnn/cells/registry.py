"""What the rest of the package knows of a cell, by its key: a built-in's name, or a program."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from fastrnn.cells import built_in
from fastrnn.cells.graph import ordered
from fastrnn.cells.parts import Parts, cut
from fastrnn.cells.program import Sizes, parse
from fastrnn.cells.trace import trace

NORM_EPSILON = 1e-5


class Cell(NamedTuple):
    """csrc/cells/cell.h explains the terms."""

    name: str
    step: Callable[..., Any]  # (x, r, state, v, link) -> the new state
    gates: int
    recurrent_gates: int
    direct_gates: int
    norm_split: int
    keeps: int
    extra_states: int = 0  # beside h; calls hold them side by side, as `c`
    vectors: int = 0
    additive: bool = True
    norms_state: bool = False  # whether layer norm is its link
    projects: bool = False  # whether it may have a W_hr: it sees h only through W_hh
    traced: bool = False  # whether it is a user's


# `keeps` and `additive` follow from the steps. They are written out so that a CPU never traces one.
BUILT_IN = {
    cell.name: cell
    for cell in [
        Cell("lstm", built_in.lstm, 4, 4, 4, 4, 5, extra_states=1, norms_state=True, projects=True),
        Cell("gru", built_in.gru, 3, 3, 3, 2, 4, additive=False),
        Cell("cho_gru", built_in.gru, 3, 3, 2, 2, 3),
        Cell("rnn_tanh", built_in.rnn_tanh, 1, 1, 1, 1, 1),
        Cell("rnn_relu", built_in.rnn_relu, 1, 1, 1, 1, 1),
    ]
}


@functools.cache
def parts(key: str) -> Parts:
    if key not in BUILT_IN:
        return cut(parse(key))
    cell = BUILT_IN[key]
    sizes = Sizes(cell.gates, cell.direct_gates, 1 + cell.extra_states, 0)
    return cut(trace(cell.step, key, sizes, linked=True))


class _Cells(dict[str, Cell]):
    def __missing__(self, key: str) -> Cell:
        program, own = parse(key), parts(key)
        gates, recurrent_gates, states, vectors = program.sizes
        self[key] = Cell(
            *(program.name, program.in_torch(), gates, recurrent_gates, recurrent_gates),
            *(max(gates, recurrent_gates), len(own.keep), states - 1, vectors),
            additive=own.dx == own.dr,
            projects=program.sizes.inputs()[2][0] not in ordered(program.states),
            traced=True,
        )
        return self[key]


CELLS = _Cells(BUILT_IN)
