"""The Manhattan head for all pairs. csrc/cpu/all_pairs.h explains its tables of exponentials."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from fastrnn.backends.gpu.catalog import Kernel
from fastrnn.backends.gpu.tensors import dense
from fastrnn.backends.gpu.triton import launch
from fastrnn.backends.gpu.triton.arithmetic import read, zeros
from fastrnn.calls import AllPairs, Tensors

TILE, FEATURES, OTHERS = 64, 128, 16
LARGEST = 40  # the value up to which the tables neither overflow nor underflow


@triton.jit(do_not_specialize=["rows", "columns"])
def all_pairs(
    xs: tensor,
    ys: tensor,
    small: tensor,
    weight: tensor,
    bias: tensor,
    logits: tensor,
    rows: tensor,
    columns: tensor,
    DIM: constexpr,
    TILE: constexpr,
) -> None:
    """A program owns a tile. Each table is (DIM, 3, whole tiles): a value v, e^v and e^-v."""
    across = tl.cdiv(columns, TILE)
    i = tl.program_id(0) // across * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(0) % across * TILE + tl.arange(0, TILE)[None, :]
    x, y, x_part, y_part = xs + i, ys + j, tl.cdiv(rows, TILE) * TILE, across * TILE
    total = zeros(TILE, TILE) + tl.load(bias)
    if tl.load(small):
        for feature in range(DIM):
            up = tl.minimum(tl.load(x + x_part), tl.load(y + y_part))
            down = tl.minimum(tl.load(x + 2 * x_part), tl.load(y + 2 * y_part))
            total += tl.load(weight + feature) * up * down
            x, y = x + 3 * x_part, y + 3 * y_part
    else:
        for feature in range(DIM):
            total += tl.load(weight + feature) * tl.exp(-tl.abs(tl.load(x) - tl.load(y)))
            x, y = x + 3 * x_part, y + 3 * y_part
    tl.store(logits + i.to(tl.int64) * columns + j, total, (i < rows) & (j < columns))


@triton.jit(do_not_specialize=["count"])
def all_pairs_grad(
    own: tensor,
    others: tensor,
    weight: tensor,
    d_logits: tensor,
    d_own: tensor,
    shares: tensor,
    count: tensor,
    DIM: constexpr,
    OTHERS: constexpr,
    FEATURES: constexpr,
) -> None:
    """A program owns a tile of one row's features. `shares` gets its part of d_weight."""
    tiles = tl.cdiv(DIM, FEATURES)
    a = (tl.program_id(0) // tiles).to(tl.int64)
    feature = tl.program_id(0) % tiles * FEATURES + tl.arange(0, FEATURES)[None, :]
    at, real = a * DIM + feature, feature < DIM
    value, total, slope = read(own + at, real), zeros(OTHERS, FEATURES), zeros(OTHERS, FEATURES)
    for start in range(0, count, OTHERS):
        b = start + tl.arange(0, OTHERS)[:, None].to(tl.int64)
        gap = value - read(others + b * DIM + feature, (b < count) & real)
        part = read(d_logits + a * count + b, b < count) * tl.exp(-tl.abs(gap))
        total += part
        slope += part * ((gap < 0).to(tl.float32) - (gap > 0).to(tl.float32))
    tl.store(shares + at, tl.sum(total, 0, keep_dims=True), real)
    tl.store(d_own + at, tl.sum(slope, 0, keep_dims=True) * read(weight + feature, real), real)


def _table(rows: Tensor) -> Tensor:
    values = F.pad(rows.float(), (0, 0, 0, -len(rows) % TILE)).T
    return torch.stack([values, values.exp(), values.neg().exp()], 1).contiguous()


def _forward(call: AllPairs, outputs: Tensors) -> None:
    small = (torch.maximum(call.x.abs().max(), call.y.abs().max()) <= LARGEST).int()
    inputs = _table(call.x), _table(call.y), small, *dense(call.weight.float(), call.bias.float())
    place = launch.cdiv(call.batch, TILE) * launch.cdiv(call.steps, TILE), call.x.get_device()
    launch.launch(all_pairs, *place, *inputs, outputs[0], call.batch, call.steps, call.dim, TILE)


def _backward(call: AllPairs, _: Tensor | None, d_outputs: Tensors, d_inputs: Tensors) -> None:
    table = call.x.new_zeros(call.batch, call.steps) if d_outputs[0] is None else d_outputs[0]
    x, y, weight = dense(call.x, call.y, call.weight.float())
    for own, others, d_logits, grad in ((y, x, table.T, d_inputs[1]), (x, y, table, d_inputs[0])):
        grad = torch.empty_like(own) if grad is None else grad
        shares = own.new_empty(own.shape, dtype=torch.float32)
        place = len(own) * launch.cdiv(call.dim, FEATURES), own.get_device()
        tensors = own, others, weight, *dense(d_logits), grad, shares
        launch.launch(all_pairs_grad, *place, *tensors, len(others), call.dim, OTHERS, FEATURES)
    for grad, parts in ((d_inputs[2], shares), (d_inputs[3], table.flatten())):
        if grad is not None:
            grad.copy_(parts.sum(0, dtype=torch.float32))


KERNEL = Kernel("triton", "tiled", "all_pairs", launch.one_binary, _forward, _backward)
