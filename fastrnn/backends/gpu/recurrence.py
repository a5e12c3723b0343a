"""The part of a recurrent layer that is a few large GEMMs, around a back end's scan over time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrnn.backends.gpu.gemm import rnn_matmul
from fastrnn.backends.gpu.tensors import dense, upload
from fastrnn.backends.reference import real_steps
from fastrnn.calls import Recurrence, Tensors, Weights

# Gathering the real rows for the GEMMs pays if the input is this wide, and this much is padding.
GATHER_WIDTH, GATHER_PADDING = 256, 0.25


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


def _places(call: Recurrence) -> tuple[Tensor | None, Tensor | None]:
    """Return a Scan's lengths and offsets."""
    if call.batch_sizes is None:
        return None if call.lengths is None else upload(call.lengths, call.x.device), None
    sizes = np.array(call.batch_sizes.tolist(), np.int64)
    lengths = np.searchsorted(-sizes, -np.arange(call.batch))
    gap = call.batch % 2  # keeps the offsets aligned to 16 bytes
    both = np.concatenate([lengths, lengths[:gap], sizes.cumsum() - sizes])
    uploaded = upload(torch.from_numpy(both), call.x.device)
    return uploaded[: call.batch], uploaded[call.batch + gap :]


def _weights(call: Recurrence) -> tuple[list[Weights], list[Tensor]]:
    """Return a Scan's weights, and W_ih: stacked over the directions if it is copied anyway."""
    x = call.x
    kinds = {t.dtype for w in call.weights for t in w if t is not None and t.dim() == 1}
    vector_dtype = torch.float32 if torch.float32 in kinds else x.dtype
    copies: list[Tensor] = []
    sources: list[Tensor] = []

    def ready(t: Tensor | None, into: Tensor | None = None) -> Tensor | None:
        if t is None:
            return None
        dtype = x.dtype if t.dim() == 2 else vector_dtype
        if into is None and t.dtype == dtype and t.is_contiguous():
            return t
        if t.dim() == 1:
            return dense(t, dtype)
        copies.append(x.new_empty(t.shape) if into is None else into)
        sources.append(t)
        return copies[-1]

    first = call.weights[0].w_ih
    stack = None if first.dtype == x.dtype else x.new_empty(call.directions, *first.shape)
    weights = [
        Weights._make([ready(w.w_ih, None if stack is None else stack[d]), *map(ready, w[1:])])
        for d, w in enumerate(call.weights)
    ]
    if copies:
        torch._foreach_copy_(copies, sources)  # one launch
    return weights, [w.w_ih for w in weights] if stack is None else [stack.flatten(0, 1)]


def _scan(call: Recurrence) -> tuple[Scan, list[Tensor]]:
    weights, w_ih = _weights(call)
    masks = dense(call.resets), dense(call.input_mask), dense(call.zone_mask)
    return Scan(call, *_places(call), *masks, weights), w_ih


def _gathered_rows(call: Recurrence) -> Tensor | None:
    """Return the real rows, if the host knows them and the GEMMs should take only those."""
    if call.lengths is None or not call.lengths.is_cpu or call.input_size < GATHER_WIDTH:
        return None
    rows = np.flatnonzero(np.arange(call.steps)[:, None] < np.array(call.lengths.tolist()))
    if not 0 < len(rows) <= (1 - GATHER_PADDING) * call.rows:
        return None
    return upload(torch.from_numpy(rows), call.x.device)


def _blocks(per_row: Tensor, count: int) -> tuple[Tensor, ...]:
    """Cut (rows, ...) into `count` matrices side by side."""
    matrix = per_row.flatten(1)
    return (matrix,) if count == 1 else matrix.chunk(count, 1)


def _project(call: Recurrence, w_ih: list[Tensor]) -> Tensor:
    x, real = call.x.reshape(call.rows, call.input_size), _gathered_rows(call)
    shape = call.directions, call.cell.gates * call.hidden
    if real is not None:
        x = x.index_select(0, real)
    projected = x.new_empty(x.shape[0], *shape)
    for w, block in zip(w_ih, _blocks(projected, len(w_ih)), strict=True):
        rnn_matmul(x, w.T, block)
    if real is None:
        return projected
    return x.new_zeros(call.rows, *shape).index_copy_(0, real, projected)


def forward(kernel: Callable[[Scan, Forward], None], call: Recurrence, outputs: Tensors) -> None:
    scan, w_ih = _scan(call)
    kernel(scan, Forward(_project(call, w_ih), dense(call.h0), dense(call.c0), *outputs))  # type: ignore[arg-type]


def backward(
    kernel: Callable[[Scan, Backward], None],
    call: Recurrence,
    saved: Tensor,
    d_outputs: Tensors,
    d_inputs: Tensors,
) -> None:
    (scan, w_ih), cell = _scan(call), call.cell
    gate_rows = cell.gates * call.hidden

    def per_row(size: int) -> Tensor:
        return saved.new_empty(call.rows, call.directions, size)

    d_projected = per_row(gate_rows)
    d_recurrent = d_projected if cell.additive and not call.layer_norm else per_row(gate_rows)
    link = per_row(call.hidden) if call.projected or cell.direct_gates < cell.gates else None
    d_new_h = per_row(call.width) if call.projected else None
    d_vectors = None
    if call.layer_norm:
        size = 4 * gate_rows + 2 * call.hidden
        d_vectors = saved.new_zeros(call.directions, call.batch, size, dtype=torch.float32)
    results = *d_inputs[1:3], d_projected, d_recurrent, link, d_new_h, d_vectors
    job = Backward._make([saved.contiguous(), *map(dense, d_outputs), *results])
    kernel(scan, job)
    grads = call.by_direction(d_inputs[call.first_weight :])
    _matrix_grads(scan, job, w_ih, d_inputs[0], grads)
    _vector_grads(call, job, grads)


def _matrix_grads(
    scan: Scan, job: Backward, w_ih: list[Tensor], d_x: Tensor | None, grads: list[Weights]
) -> None:
    call, real = scan.call, _gathered_rows(scan.call)
    direct_rows = call.cell.direct_gates * call.hidden
    padding = None
    if real is None and call.lengths is not None and scan.lengths is not None:
        padding = ~real_steps(scan.lengths, call.steps, call.x.device).T.reshape(-1, 1)

    def taken(rows: Tensor) -> Tensor:
        return rows if real is None else rows.index_select(0, real)

    def cleaned(rows: Tensor) -> Tensor:  # 0 * NaN in the padding would be NaN
        return taken(rows) if padding is None else rows.masked_fill(padding, 0)

    d_projected = taken(job.d_projected)
    d_recurrent = d_projected if job.d_recurrent is job.d_projected else taken(job.d_recurrent)
    if d_x is not None:
        d_x = d_x.view(call.rows, call.input_size)
        total = d_x if real is None else d_x.new_empty(len(real), call.input_size)
        for i, block in enumerate(_blocks(d_projected, len(w_ih))):
            rnn_matmul(block, w_ih[i], total, add=i > 0)
        if real is not None:
            d_x.zero_().index_copy_(0, real, total)
    if any(g.w_ih is not None for g in grads):
        x = cleaned(call.x.reshape(call.rows, call.input_size))
        for d, g in enumerate(grads):
            rnn_matmul(d_projected[:, d].T, x, g.w_ih)
        del x
    layout = call.layout
    for d, g in enumerate(grads):
        if g.w_hh is not None:
            h, dr = job.saved[d, :, layout.h : layout.u], d_recurrent[:, d].T
            if scan.input_mask is not None:
                h = h * scan.input_mask[d, _sequence_of_row(scan)]
            if direct_rows < len(dr) and job.link is not None:
                rnn_matmul(dr[:direct_rows], cleaned(h), g.w_hh[:direct_rows])
                rnn_matmul(dr[direct_rows:], taken(job.link[:, d]), g.w_hh[direct_rows:])
            else:
                rnn_matmul(dr, cleaned(h), g.w_hh)
        if job.link is not None and job.d_new_h is not None:
            rnn_matmul(job.d_new_h[:, d].T, job.link[:, d], g.w_hr)


def _vector_grads(call: Recurrence, job: Backward, grads: list[Weights]) -> None:
    wanted = [(g.b_ih, g.b_hh, g.gain_ih, g.gain_hh, g.gain_c, g.bias_c) for g in grads]
    places = [(d, i) for d, own in enumerate(wanted) for i, t in enumerate(own) if t is not None]
    if not places:
        return
    if job.d_vectors is not None:
        sizes = [call.cell.gates * call.hidden] * 4 + [call.hidden] * 2
        sums = list(job.d_vectors.sum(1, dtype=torch.float32).split(sizes, 1))
    else:
        sums = [job.d_projected.sum(0, dtype=torch.float32)] * 2
        if job.d_recurrent is not job.d_projected:
            sums[1] = job.d_recurrent.sum(0, dtype=torch.float32)
    torch._foreach_copy_([wanted[d][i] for d, i in places], [sums[i][d] for d, i in places])  # type: ignore[misc]


def _sequence_of_row(scan: Scan) -> Tensor:
    rows = torch.arange(scan.call.rows, device=scan.call.x.device)
    if scan.offsets is None:
        return rows % scan.call.batch
    return rows - scan.offsets[torch.searchsorted(scan.offsets, rows, right=True) - 1]
