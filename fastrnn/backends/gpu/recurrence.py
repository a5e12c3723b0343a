"""The part of a recurrent layer that is a few large GEMMs, around a back end's scan over time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn.backends.calls import Recurrence, Tensors, Weights
from fastrnn.backends.gpu.tensors import dense, matmul, upload
from fastrnn.backends.reference import real_steps


class Scan(NamedTuple):
    """What both passes of a scan read. All is contiguous and on the device.

    Step t of sequence b is row `offsets[t] + b`, or `t * batch + b` without offsets.
    """

    call: Recurrence  # for its sizes, flags and layout only
    lengths: Tensor | None  # int64 (batch,), given for packed input too; may be out of range
    offsets: Tensor | None  # int64 (steps,), for packed input, which has no padding rows
    resets: Tensor | None
    input_mask: Tensor | None
    zone_mask: Tensor | None
    weights: list[Weights]  # the matrices in x's dtype; the vectors in that or all in float32


class Forward(NamedTuple):
    """The scan fills the last five, padding included, except that of `saved`."""

    projected: Tensor  # (rows, directions, gates * hidden): W_ih x, with no bias or norm
    h0: Tensor | None
    c0: Tensor | None
    out: Tensor | None
    h_n: Tensor
    c_n: Tensor | None
    cells: Tensor | None
    saved: Tensor | None


class Backward(NamedTuple):
    """The scan fills d_h0 and all after it, with zeros in the padding rows."""

    saved: Tensor
    d_out: Tensor | None
    d_h_n: Tensor | None
    d_c_n: Tensor | None
    d_cells: Tensor | None
    d_h0: Tensor | None
    d_c0: Tensor | None
    d_projected: Tensor  # (rows, directions, gates * hidden): the gradient of W_ih x
    d_recurrent: Tensor  # that of the products with W_hh; the same tensor where they are equal
    link: Tensor | None  # (rows, directions, hidden): what the link's GEMM, or W_hr, multiplied
    d_new_h: Tensor | None  # (rows, directions, width): the gradient of the product with W_hr
    # With layer norm only. float32 (directions, batch, 4 * gates * hidden + 2 * hidden), given as
    # zeros: each sequence's sums for b_ih, b_hh, gain_ih, gain_hh, gain_c and bias_c.
    d_vectors: Tensor | None


def _scan(call: Recurrence) -> Scan:
    device, dtype = call.x.device, call.x.dtype
    lengths, offsets = call.lengths, None
    if call.batch_sizes is not None:
        sizes = call.batch_sizes
        lengths = torch.searchsorted(-sizes, -torch.arange(call.batch, device="cpu"))
        both = upload(torch.cat([lengths, sizes.cumsum(0) - sizes]), device)
        lengths, offsets = both.split([call.batch, call.steps])
    elif lengths is not None:
        lengths = upload(lengths, device)
    kinds = {t.dtype for w in call.weights for t in w if t is not None and t.dim() == 1}
    vector_dtype = torch.float32 if torch.float32 in kinds else dtype
    weights = [
        Weights(*(t if t is None else dense(t, dtype if t.dim() == 2 else vector_dtype) for t in w))  # type: ignore[arg-type]
        for w in call.weights
    ]
    masks = map(dense, (call.resets, call.input_mask, call.zone_mask))
    return Scan(call, lengths, offsets, *masks, weights)  # type: ignore[call-arg, arg-type]


def forward(kernel: Callable[[Scan, Forward], None], call: Recurrence, outputs: Tensors) -> None:
    scan = _scan(call)
    x = call.x.reshape(call.rows, call.input_size)
    projected = x.new_empty(call.rows, call.directions, call.cell.gates * call.hidden)
    for d, w in enumerate(scan.weights):
        matmul(x, w.w_ih.T, projected[:, d])
    kernel(scan, Forward(projected, dense(call.h0), dense(call.c0), *outputs))  # type: ignore[arg-type]


def backward(
    kernel: Callable[[Scan, Backward], None],
    call: Recurrence,
    saved: Tensor,
    d_outputs: Tensors,
    d_inputs: Tensors,
) -> None:
    scan, cell, hidden = _scan(call), call.cell, call.hidden
    gate_rows, direct_rows = cell.gates * hidden, cell.direct_gates * hidden
    d_x, d_h0, d_c0 = d_inputs[:3]

    def per_row(size: int) -> Tensor:
        return saved.new_empty(call.rows, call.directions, size)

    d_projected = per_row(gate_rows)
    d_recurrent = d_projected if cell.additive and not call.layer_norm else per_row(gate_rows)
    link = per_row(hidden) if call.projected or direct_rows < gate_rows else None
    d_new_h = per_row(call.width) if call.projected else None
    sums, d_vectors = [gate_rows] * 4 + [hidden] * 2, None
    if call.layer_norm:
        d_vectors = saved.new_zeros(call.directions, call.batch, sum(sums), dtype=torch.float32)
    given = saved.contiguous(), *map(dense, d_outputs)
    kernel(scan, Backward(*given, d_h0, d_c0, d_projected, d_recurrent, link, d_new_h, d_vectors))  # type: ignore[arg-type, call-arg]

    x = call.x.reshape(call.rows, call.input_size)
    h = saved[:, :, call.layout.h : call.layout.u]
    if scan.lengths is not None and scan.offsets is None:  # 0 * NaN in the padding would be NaN
        real = real_steps(scan.lengths, call.steps, x.device).T.reshape(-1, 1)
        x, h = x.where(real, 0), h.where(real, 0)
    if scan.input_mask is not None:
        h = h * scan.input_mask[:, _sequence_of_row(scan)]
    for d, (w, grads) in enumerate(
        zip(scan.weights, call.by_direction(d_inputs[call.first_weight :]), strict=True)
    ):
        dx, dr = d_projected[:, d], d_recurrent[:, d]
        if d_x is not None:
            d_x.view_as(x).addmm_(dx, w.w_ih, beta=d)
        matmul(dx.T, x, grads.w_ih)
        if grads.w_hh is not None:
            matmul(dr[:, :direct_rows].T, h[d], grads.w_hh[:direct_rows])
            if link is not None and direct_rows < gate_rows:
                matmul(dr[:, direct_rows:].T, link[:, d], grads.w_hh[direct_rows:])
        if link is not None and d_new_h is not None:
            matmul(d_new_h[:, d].T, link[:, d], grads.w_hr)
        vectors = (grads.b_ih, grads.b_hh, grads.gain_ih, grads.gain_hh, grads.gain_c, grads.bias_c)
        parts = (dx, dr) if d_vectors is None else d_vectors[d].split(sums, 1)
        for grad, part in zip(vectors, parts, strict=False):
            if grad is not None:
                grad.copy_(part.sum(0, dtype=torch.float32))


def _sequence_of_row(scan: Scan) -> Tensor:
    rows = torch.arange(scan.call.rows, device=scan.call.x.device)
    if scan.offsets is None:
        return rows % scan.call.batch
    return rows - scan.offsets[torch.searchsorted(scan.offsets, rows, right=True) - 1]
