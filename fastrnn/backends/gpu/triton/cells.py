"""Each cell's arithmetic on float32 tiles, as in csrc/cells, whose cell.h explains the terms.

    gate(x, r, c) -> keep
    inner(keep, h) -> u
    output(keep, u, h) -> h
    output_grad(keep, u, h, grad) -> du, the part of dx that it knows, dh
    inner_grad(keep, h, du, that part) -> dx, dr, dh, dc

x, r, keep, dx and dr are tuples of tiles. The two dh are added.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import tensor

from fastrnn.backends.gpu.triton.arithmetic import sigmoid, tanh


class Arithmetic(NamedTuple):
    gate: Any
    inner: Any
    output: Any
    output_grad: Any
    inner_grad: Any


@triton.jit
def lstm_gate(x: tl.tuple, r: tl.tuple, c: tensor) -> tl.tuple:
    return sigmoid(x[0] + r[0]), sigmoid(x[1] + r[1]), tanh(x[2] + r[2]), sigmoid(x[3] + r[3]), c


@triton.jit
def lstm_inner(keep: tl.tuple, h: tensor) -> tensor:
    i, f, g, o, c = keep
    return f * c + i * g


@triton.jit
def lstm_output(keep: tl.tuple, u: tensor, h: tensor) -> tensor:
    return keep[3] * tanh(u)


@triton.jit
def lstm_output_grad(keep: tl.tuple, u: tensor, h: tensor, grad: tensor) -> tl.tuple:
    o, squashed = keep[3], tanh(u)
    return grad * o * (1 - squashed * squashed), (grad * squashed * o * (1 - o),), 0.0


@triton.jit
def lstm_inner_grad(keep: tl.tuple, h: tensor, du: tensor, part: tl.tuple) -> tl.tuple:
    i, f, g, o, c = keep
    dx = (du * g * i * (1 - i), du * c * f * (1 - f), du * i * (1 - g * g), part[0])
    return dx, dx, 0.0, du * f


@triton.jit
def cho_gate(x: tl.tuple, r: tl.tuple, c: tensor) -> tl.tuple:
    return sigmoid(x[0] + r[0]), sigmoid(x[1] + r[1]), x[2]


@triton.jit
def gru_gate(x: tl.tuple, r: tl.tuple, c: tensor) -> tl.tuple:
    return cho_gate(x, r, c) + (r[2],)


@triton.jit
def cho_inner(keep: tl.tuple, h: tensor) -> tensor:
    return keep[0] * h


@triton.jit
def gru_inner(keep: tl.tuple, h: tensor) -> tensor:
    return keep[0] * keep[3]


@triton.jit
def gru_output(keep: tl.tuple, u: tensor, h: tensor) -> tensor:
    n = tanh(keep[2] + u)
    return n + keep[1] * (h - n)


@triton.jit
def gru_output_grad(keep: tl.tuple, u: tensor, h: tensor, grad: tensor) -> tl.tuple:
    z, n = keep[1], tanh(keep[2] + u)
    dn = grad * (1 - z) * (1 - n * n)
    return dn, (grad * (h - n) * z * (1 - z), dn), grad * z


@triton.jit
def cho_inner_grad(keep: tl.tuple, h: tensor, du: tensor, part: tl.tuple) -> tl.tuple:
    r = keep[0]
    d_reset = du * h * r * (1 - r)
    return (d_reset, part[0], part[1]), (d_reset, part[0]), du * r, 0.0


@triton.jit
def gru_inner_grad(keep: tl.tuple, h: tensor, du: tensor, part: tl.tuple) -> tl.tuple:
    r = keep[0]
    d_reset = du * keep[3] * r * (1 - r)
    return (d_reset, part[0], part[1]), (d_reset, part[0], du * r), 0.0, 0.0


@triton.jit
def rnn_gate(x: tl.tuple, r: tl.tuple, c: tensor) -> tl.tuple:
    return (x[0] + r[0],)


@triton.jit
def rnn_inner(keep: tl.tuple, h: tensor) -> tensor:
    return keep[0]


@triton.jit
def rnn_inner_grad(keep: tl.tuple, h: tensor, du: tensor, part: tl.tuple) -> tl.tuple:
    return (du,), (du,), 0.0, 0.0


@triton.jit
def tanh_output(keep: tl.tuple, u: tensor, h: tensor) -> tensor:
    return tanh(u)


@triton.jit
def tanh_output_grad(keep: tl.tuple, u: tensor, h: tensor, grad: tensor) -> tl.tuple:
    squashed = tanh(u)
    return grad * (1 - squashed * squashed), (), 0.0


@triton.jit
def relu_output(keep: tl.tuple, u: tensor, h: tensor) -> tensor:
    return tl.where(u <= 0, 0.0, u)


@triton.jit
def relu_output_grad(keep: tl.tuple, u: tensor, h: tensor, grad: tensor) -> tl.tuple:
    return tl.where(u <= 0, 0.0, grad), (), 0.0


ARITHMETIC = {
    "lstm": Arithmetic(lstm_gate, lstm_inner, lstm_output, lstm_output_grad, lstm_inner_grad),
    "gru": Arithmetic(gru_gate, gru_inner, gru_output, gru_output_grad, gru_inner_grad),
    "cho_gru": Arithmetic(cho_gate, cho_inner, gru_output, gru_output_grad, cho_inner_grad),
    "rnn_tanh": Arithmetic(rnn_gate, rnn_inner, tanh_output, tanh_output_grad, rnn_inner_grad),
    "rnn_relu": Arithmetic(rnn_gate, rnn_inner, relu_output, relu_output_grad, rnn_inner_grad),
}
