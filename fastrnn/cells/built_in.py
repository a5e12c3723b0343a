"""The steps of LSTM, GRU and RNN. scripts/generate_cells.py makes their C++.

They have one more argument than a user's: `link`, the kernel's work across units. In an LSTM that
is the cell state's layer norm, if it has one, and in Cho's GRU the last block of W_hh.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrnn.cells.definition import Tensors

Link = Callable[[Tensor], Tensor]


def lstm(x: Tensors, r: Tensors, state: Tensors, v: Tensors, link: Link) -> Any:
    i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * link(c).tanh(), c


def gru(x: Tensors, r: Tensors, state: Tensors, v: Tensors, link: Link) -> Any:
    reset, update = (x[0] + r[0]).sigmoid(), (x[1] + r[1]).sigmoid()
    n = (x[2] + (reset * r[2] if len(r) == 3 else link(reset * state[0]))).tanh()
    return (n + update * (state[0] - n),)


def rnn_tanh(x: Tensors, r: Tensors, state: Tensors, v: Tensors, link: Link) -> Any:
    return (torch.tanh(x[0] + r[0]),)


def rnn_relu(x: Tensors, r: Tensors, state: Tensors, v: Tensors, link: Link) -> Any:
    return (torch.relu(x[0] + r[0]),)
