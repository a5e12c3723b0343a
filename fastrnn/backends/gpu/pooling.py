"""The GEMMs of attention pooling, around a back end's kernel for all the rest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn.backends.gpu.gemm import matmul
from fastrnn.backends.gpu.tensors import dense, upload
from fastrnn.backends.reference import real_steps
from fastrnn.calls import Pooling, Problem, Tensors


class Forward(NamedTuple):
    """All is dense, on the device and in x's dtype, unless it says otherwise."""

    x: Tensor
    lengths: Tensor | None  # int64; may be out of range
    shift: Tensor  # float32
    vector: Tensor  # float32
    saved: Tensor  # comes holding weight x; leaves as the call's `saved`, with a zero padding
    pooled: Tensor
    weights: Tensor


class Backward(NamedTuple):
    """The kernel fills the last three, with zeros in the padding."""

    x: Tensor
    lengths: Tensor | None
    vector: Tensor  # float32
    saved: Tensor
    d_pooled: Tensor | None
    d_weights: Tensor | None
    d_x: Tensor  # only what comes through the weighted sum
    d_hidden: Tensor  # (batch, steps, units): the gradient of weight x
    d_sums: Tensor  # float32 (2, batch, units): each row's gradient of shift, then of vector


def _inputs(call: Pooling) -> list[Any]:
    lengths = None if call.lengths is None else upload(call.lengths, call.x.device)
    return dense(call.x, lengths, call.vector.float())


def forward(kernel: Callable[[Forward], None], call: Pooling, outputs: Tensors) -> None:
    (pooled, weights, saved), (x, lengths, vector) = outputs, _inputs(call)
    rows = call.batch * call.steps
    if saved is None:
        saved = x.new_empty(rows * (call.units + 1))
    hidden = saved[: rows * call.units].view(rows, call.units)
    matmul(x.view(rows, call.dim), call.weight.to(x.dtype).T, hidden, Problem(*call.problem()).tf32)
    (shift,) = dense(call.shift.float().expand(call.batch, -1))
    kernel(Forward(x, lengths, shift, vector, saved, pooled, weights))  # type: ignore[arg-type]


def backward(
    kernel: Callable[[Backward], None],
    call: Pooling,
    saved: Any,
    d_outputs: Tensors,
    d_inputs: Tensors,
) -> None:
    d_x, _, d_weight, d_shift, d_vector = d_inputs
    (x, lengths, vector), tf32 = _inputs(call), Problem(*call.problem()).tf32
    saved, d_pooled, d_weights = dense(saved, *d_outputs)
    job = Backward(
        x,
        lengths,
        vector,
        saved,
        d_pooled,
        d_weights,
        torch.empty_like(x) if d_x is None else d_x,
        x.new_empty(call.batch, call.steps, call.units),
        x.new_empty(2, call.batch, call.units, dtype=torch.float32),
    )
    kernel(job)
    d_hidden = job.d_hidden.view(-1, call.units)
    if d_x is not None:
        matmul(d_hidden, call.weight.to(x.dtype), d_x.view(-1, call.dim), tf32, add=True)
    if d_weight is not None:
        if lengths is not None:  # 0 * NaN in the padding would be NaN
            x = x.where(real_steps(lengths, call.steps, x.device).unsqueeze(2), 0)
        matmul(d_hidden.T, x.view(-1, call.dim), d_weight, tf32)
    if d_shift is not None:
        d_shift.copy_(job.d_sums[0].sum_to_size(d_shift.shape))
    if d_vector is not None:
        d_vector.copy_(job.d_sums[1].sum(0))
