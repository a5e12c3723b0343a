"""The cells: their constants, and their arithmetic in plain torch.

csrc/cells/cell.h explains the terms. The arithmetic is forward only, so that autograd checks the
kernels' hand-written backward passes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Gates = Sequence[Tensor]
Link = Callable[[Tensor], Tensor]
# (x, r, h, c, link) -> (h, c); a cell with one state passes c through
Step = Callable[[Gates, Gates, Tensor, Tensor, Link], tuple[Tensor, Tensor]]

NORM_EPSILON = 1e-5


class Cell(NamedTuple):
    step: Step
    gates: int
    direct_gates: int
    norm_split: int
    keeps: int
    cell_state: bool = False
    additive: bool = True


def _lstm(x: Gates, r: Gates, h: Tensor, c: Tensor, link: Link) -> tuple[Tensor, Tensor]:
    i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * link(c).tanh(), c


def _gru(x: Gates, r: Gates, h: Tensor, c: Tensor, link: Link) -> tuple[Tensor, Tensor]:
    reset, update = (x[0] + r[0]).sigmoid(), (x[1] + r[1]).sigmoid()
    n = (x[2] + (reset * r[2] if len(r) == 3 else link(reset * h))).tanh()
    return n + update * (h - n), c


def _rnn(activation: Callable[[Tensor], Tensor]) -> Step:
    return lambda x, r, h, c, link: (activation(x[0] + r[0]), c)


CELLS = {
    "lstm": Cell(_lstm, gates=4, direct_gates=4, norm_split=4, keeps=5, cell_state=True),
    "gru": Cell(_gru, gates=3, direct_gates=3, norm_split=2, keeps=4, additive=False),
    "cho_gru": Cell(_gru, gates=3, direct_gates=2, norm_split=2, keeps=3),
    "rnn_tanh": Cell(_rnn(torch.tanh), gates=1, direct_gates=1, norm_split=1, keeps=1),
    "rnn_relu": Cell(_rnn(torch.relu), gates=1, direct_gates=1, norm_split=1, keeps=1),
}
