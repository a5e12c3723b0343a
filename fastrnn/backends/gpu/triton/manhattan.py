"""The Manhattan head. Backward recomputes the distances, so nothing is saved."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from fastrnn.backends.gpu.catalog import Kernel
from fastrnn.backends.gpu.tensors import dense
from fastrnn.backends.gpu.triton import launch
from fastrnn.backends.gpu.triton.arithmetic import read
from fastrnn.calls import Manhattan, Tensors

TILE = 2048  # elements
_kernel = triton.jit(do_not_specialize=["steps", "y_steps"])  # the second is 0 if there is no y


@triton.jit
def _difference(
    x: tensor,
    y: tensor,
    b: tensor,
    t: tensor,
    feature: tensor,
    steps: tensor,
    y_steps: tensor,
    DIM: constexpr,
) -> tl.tuple:
    at, mask = (b * steps + t) * DIM + feature, (t < steps) & (feature < DIM)
    return read(x + at, mask) - read(y + at, mask & (t < y_steps)), at, mask


@triton.jit
def _similarity(
    x: tensor,
    y: tensor,
    b: tensor,
    feature: tensor,
    steps: tensor,
    y_steps: tensor,
    DIM: constexpr,
    STEPS: constexpr,
) -> tensor:
    total = tl.zeros((STEPS, feature.shape[1]), tl.float32)
    for start in range(0, steps, STEPS):
        t = start + tl.arange(0, STEPS)[:, None]
        total += tl.abs(_difference(x, y, b, t, feature, steps, y_steps, DIM)[0])
    return tl.exp(-tl.sum(total, 0, keep_dims=True))


@_kernel
def head(
    x: tensor,
    y: tensor,
    weight: tensor,
    bias: tensor,
    logits: tensor,
    steps: tensor,
    y_steps: tensor,
    DIM: constexpr,
    STEPS: constexpr,
    FEATURES: constexpr,
) -> None:
    """A program owns one pair."""
    b = tl.program_id(0).to(tl.int64)
    total = tl.zeros((1, FEATURES), tl.float32)
    for start in range(0, DIM, FEATURES):
        feature = start + tl.arange(0, FEATURES)[None, :]
        similarity = _similarity(x, y, b, feature, steps, y_steps, DIM, STEPS)
        total += similarity * read(weight + feature, feature < DIM)
    tl.store(logits + b, tl.sum(total) + tl.load(bias).to(tl.float32))


@_kernel
def head_grad(
    x: tensor,
    y: tensor,
    weight: tensor,
    d_logits: tensor,
    d_x: tensor,
    d_y: tensor,
    shares: tensor,
    steps: tensor,
    y_steps: tensor,
    DIM: constexpr,
    STEPS: constexpr,
    FEATURES: constexpr,
) -> None:
    """A program owns a tile of one pair's features. `shares` gets its part of d_weight."""
    tiles = tl.cdiv(DIM, FEATURES)
    b = (tl.program_id(0) // tiles).to(tl.int64)
    feature = tl.program_id(0) % tiles * FEATURES + tl.arange(0, FEATURES)[None, :]
    share = _similarity(x, y, b, feature, steps, y_steps, DIM, STEPS) * tl.load(d_logits + b).to(
        tl.float32
    )
    tl.store(shares + b * DIM + feature, share, feature < DIM)
    slope = share * read(weight + feature, feature < DIM)
    for start in range(0, steps, STEPS):
        t = start + tl.arange(0, STEPS)[:, None]
        difference, at, mask = _difference(x, y, b, t, feature, steps, y_steps, DIM)
        grad = slope * ((difference > 0).to(tl.float32) - (difference < 0).to(tl.float32))
        tl.store(d_x + at, -grad, mask)
        tl.store(d_y + at, grad, mask)


def _inputs(call: Manhattan) -> list[Tensor]:
    dtype = torch.promote_types(call.weight.dtype, call.bias.dtype)
    x, y = dense(call.x, call.y)
    return dense(x, x if y is None else y, call.weight.to(dtype), call.bias.to(dtype))


def _sizes(call: Manhattan) -> tuple[int, ...]:
    steps = 1 if call.x.dim() == 2 else 8
    y_steps = 0 if call.y is None else call.steps
    return call.steps, y_steps, call.dim, steps, launch.block(call.dim, high=TILE // steps)


def _forward(call: Manhattan, outputs: Tensors) -> None:
    launch.launch(head, call.batch, call.x.get_device(), *_inputs(call), outputs[0], *_sizes(call))


def _backward(call: Manhattan, _: Tensor | None, d_outputs: Tensors, d_inputs: Tensors) -> None:
    d_x, d_y, d_weight, d_bias = d_inputs
    # Scratch memory and zeros in the place of what is missing keep this to one binary.
    d_x, d_y = (call.x.new_empty(call.x.shape) if grad is None else grad for grad in (d_x, d_y))
    (d_logits,) = dense(call.x.new_zeros(call.batch) if d_outputs[0] is None else d_outputs[0])
    shares, sizes = call.x.new_empty(call.batch, call.dim, dtype=torch.float32), _sizes(call)
    place = call.batch * launch.cdiv(call.dim, sizes[-1]), call.x.get_device()
    launch.launch(head_grad, *place, *_inputs(call)[:3], d_logits, d_x, d_y, shares, *sizes)
    for grad, parts in ((d_weight, shares), (d_bias, d_logits)):
        if grad is not None and grad.dtype == torch.float32:
            torch.sum(parts, 0, dtype=torch.float32, out=grad)
        elif grad is not None:
            grad.copy_(parts.sum(0, dtype=torch.float32))


KERNEL = Kernel("triton", "tiled", "manhattan", launch.one_binary, _forward, _backward)
