"""Cells that are ready for `fastrnn.Recurrent`. Pickles name the functions that start them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrnn.cells.definition import Tensors, cell


def _start_slstm(parameters: dict[str, Tensor]) -> None:
    forget = parameters["bias_ih"][1]  # these start open
    forget.copy_(torch.linspace(3, 6, len(forget)))


def _start_indrnn(parameters: dict[str, Tensor]) -> None:
    parameters["vectors"].uniform_(0, 1)


@cell(gates=4, states=4, init=_start_slstm)
def slstm(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Any:
    """The stabilised sLSTM (Beck et al., 2024). Gates: i, f, z, o. States: h, c, n, m."""
    _, c, n, m = state
    log_i, log_f = x[0] + r[0], m + F.logsigmoid(x[1] + r[1])
    m = torch.where(n == 0, log_i, torch.maximum(log_i, log_f))
    i, f = torch.exp(log_i - m), torch.exp((log_f - m).clamp(max=0))
    c, n = f * c + i * torch.tanh(x[2] + r[2]), f * n + i
    return torch.sigmoid(x[3] + r[3]) * (c / n), c, n, m


@cell(gates=1, recurrent_gates=0, vectors=1, init=_start_indrnn)
def indrnn(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Any:
    """The independently recurrent cell (Li et al., 2018), with a ReLU."""
    return torch.relu(x[0] + v[0] * state[0])


@cell(gates=2)
def ligru(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Any:
    """The light GRU (Ravanelli et al., 2018), without batch norm. Gates: update, candidate."""
    z = torch.sigmoid(x[0] + r[0])
    return torch.lerp(torch.relu(x[1] + r[1]), state[0], z)


@cell(gates=2, recurrent_gates=0)
def mingru(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Any:
    """The minimal GRU (Feng et al., 2024). Gates: update, candidate."""
    return torch.lerp(state[0], x[1], torch.sigmoid(x[0]))


@cell(gates=4, states=2, vectors=3)
def peephole_lstm(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Any:
    """The LSTM with peepholes (Gers and Schmidhuber, 2000). Gates: i, f, g, o. Vectors: i, f, o."""
    _, c = state
    i = torch.sigmoid(x[0] + r[0] + v[0] * c)
    f = torch.sigmoid(x[1] + r[1] + v[1] * c)
    c = f * c + i * torch.tanh(x[2] + r[2])
    return torch.sigmoid(x[3] + r[3] + v[2] * c) * torch.tanh(c), c
