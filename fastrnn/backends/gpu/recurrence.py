"""The part of a recurrent layer that is a few large GEMMs, around a back end's scan over time."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrnn._torch_compat import copy_all
from fastrnn.backends.gpu.gemm import matmul
from fastrnn.backends.gpu.tensors import dense, upload
from fastrnn.backends.reference import real_steps
from fastrnn.calls import Recurrence, Tensors, Weights
from fastrnn.calls.stack import SLOTS
from fastrnn.cells.registry import Cell

# Gathering the real rows for the GEMMs pays if the input is this wide, and this much is padding.
GATHER_WIDTH, GATHER_PADDING = 256, 0.25


class Scan:
    """What both passes of a scan read. All is dense and on the device.

    Step t of sequence b is row `offsets[t] + b`, or `t * batch + b` without offsets.
    A back end that `prepares` has a launch of its own before the scan, which casts the matrices.
    """

    stacked: Tensor | None = None  # for that launch to fill with the directions' W_ih
    d_biases: tuple[Any, ...] = (None,) * 4  # for the scan to fill: b_ih's and b_hh's, by direction

    def __init__(self, call: Recurrence, prepares: bool = False) -> None:
        x, lengths, offsets = call.x, call.lengths, None
        self.call, self.problem = call, call.fields or call.problem()  # the fields of a Problem
        self.tf32: bool = self.problem[4]
        self.real = None  # the rows that the GEMMs take, if not all
        if call.batch_sizes is not None:
            sizes = np.array(call.batch_sizes.tolist(), np.int64)
            ends = (-sizes).searchsorted(-np.arange(call.batch))
            gap = call.batch % 2  # keeps the offsets aligned to 16 bytes
            both = np.concatenate([ends, ends[:gap], sizes.cumsum() - sizes])
            uploaded = upload(torch.from_numpy(both), x.device)
            lengths, offsets = uploaded[: call.batch], uploaded[call.batch + gap :]
        elif lengths is not None:
            if lengths.is_cpu and call.input_size >= GATHER_WIDTH:
                rows = np.flatnonzero(np.arange(call.steps)[:, None] < np.array(lengths.tolist()))
                if 0 < len(rows) <= (1 - GATHER_PADDING) * call.rows:
                    self.real = upload(torch.from_numpy(rows), x.device)
            lengths = upload(lengths, x.device)
        # The lengths are int64, given for packed input too, and may be out of range.
        self.tensors = lengths, offsets, call.resets, call.input_mask, call.zone_mask
        if lengths is not None or call.options:
            self.tensors = tuple(dense(*self.tensors))
        self.lengths, self.offsets, _, self.input_mask, _ = self.tensors
        self._take_weights(x, call.weights, prepares)

    def _take_weights(self, x: Tensor, given: Sequence[Weights], prepares: bool) -> None:
        """The matrices get one dtype, and so do the vectors: x's, or float32."""
        self.vector_dtype = x.dtype
        for w in given if x.dtype != torch.float32 else ():
            for t in w[2:]:
                if t is not None and t.dtype == torch.float32 and t.dim() == 1:
                    self.vector_dtype = t.dtype
        first = given[0].w_ih  # stacked over the directions, if it is copied anyway
        matrix_dtype = first.dtype if prepares else x.dtype
        stack = None if first.dtype == matrix_dtype else x.new_empty(len(given), *first.shape)
        self.weights, self.w_ih, copies, sources = [], [], [], []
        for d, w in enumerate(given):
            own: list[Any] = list(w)
            for i, t in enumerate(w):
                if t is None:
                    continue
                dtype = matrix_dtype if t.dim() == 2 else self.vector_dtype
                if i == 0 and stack is not None:
                    own[i] = stack[d]
                elif t.dtype != dtype or (
                    (i or prepares) and (t.data_ptr() % 16 or not t.is_contiguous())
                ):
                    own[i] = x.new_empty(t.shape, dtype=dtype)
                else:
                    continue
                copies.append(own[i])
                sources.append(t)
            self.weights.append(Weights(*own) if copies else w)
            self.w_ih.append(own[0])
        if copies:
            copy_all(copies, sources)
        if stack is not None:
            self.w_ih = [stack.flatten(0, 1)]

    def stack_w_ih(self) -> None:
        rows, columns = self.w_ih[0].shape
        self.stacked = self.call.x.new_empty(len(self.w_ih) * rows, columns)
        self.w_ih = [self.stacked]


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
    # With layer norm or vectors. float32 (directions, batch, ...), given as zeros: each sequence's
    # sums, as `vector_sizes` lists them.
    d_vectors: Tensor | None


def vector_sizes(cell: Cell, hidden: int, layer_norm: bool) -> list[int]:
    """For b_ih, b_hh, gain_ih, gain_hh, gain_c and bias_c."""
    gates = [cell.gates * hidden * layer_norm, cell.recurrent_gates * hidden * layer_norm]
    return [*gates, *gates, max(cell.vectors, 1) * hidden, hidden]


# Each skips a call in Python, on a path where those are most of the time.
make_forward: Any = partial(tuple.__new__, Forward)
make_backward: Any = partial(tuple.__new__, Backward)


def forward(
    kernel: Callable[[Scan, Forward], Any],
    call: Recurrence,
    outputs: Tensors,
    prepares: bool = False,
) -> None:
    """A kernel that `prepares` is called before the projection, and returns its own second half."""
    scan, x = Scan(call, prepares), call.x.reshape(call.rows, call.input_size)
    real, shape = scan.real, (call.directions, call.cell.gates * call.hidden)
    projected = (x.new_empty if real is None else x.new_zeros)(call.rows, *shape)
    states = (None, None) if call.h0 is call.c0 is None else dense(call.h0, call.c0)
    job = make_forward((projected, *states, *outputs))
    if prepares and (call.directions == 2 or scan.w_ih[0].dtype != x.dtype):
        scan.stack_w_ih()
    run = kernel(scan, job) if prepares else partial(kernel, scan, job)
    rows = projected
    if real is not None:
        x, rows = x.index_select(0, real), x.new_empty(real.shape[0], *shape)
    for w, block in zip(scan.w_ih, rows.flatten(1).chunk(len(scan.w_ih), 1), strict=True):
        matmul(x, w.T, block, scan.tf32)
    if real is not None:
        projected.index_copy_(0, real, rows)
    run()


def backward(
    kernel: Callable[[Scan, Backward], Any],
    call: Recurrence,
    saved: Any,
    d_outputs: Tensors,
    d_inputs: Tensors,
    prepares: bool = False,
    sums_biases: bool = False,
) -> None:
    scan, cell = Scan(call, prepares), call.cell
    stacks = call.directions == 2 or scan.w_ih[0].dtype != saved.dtype
    if prepares and stacks and d_inputs[0] is not None:
        scan.stack_w_ih()
    gate_rows, lead, new = cell.gates * call.hidden, (call.rows, call.directions), saved.new_empty
    d_projected = new(*lead, gate_rows)
    recurrent_rows = cell.recurrent_gates * call.hidden
    d_recurrent = (
        d_projected if cell.additive and not call.layer_norm else new(*lead, recurrent_rows)
    )
    linked = cell.direct_gates < cell.recurrent_gates
    link = new(*lead, call.hidden) if call.projected or linked else None
    d_new_h = new(*lead, call.width) if call.projected else None
    d_vectors = None
    if call.layer_norm or cell.vectors:
        size = sum(vector_sizes(cell, call.hidden, call.layer_norm))
        d_vectors = saved.new_zeros(call.directions, call.batch, size, dtype=torch.float32)
    results = *d_inputs[1:3], d_projected, d_recurrent, link, d_new_h, d_vectors
    job = make_backward((*dense(saved, *d_outputs), *results))
    grads = [*d_inputs[call.first_weight :], *[None] * SLOTS]
    by_direction = [grads[:SLOTS], grads[SLOTS : 2 * SLOTS]][: call.directions]
    biases = *grads[2:4], *grads[SLOTS + 2 : SLOTS + 4]
    for grad in biases:
        sums_biases &= grad is None or grad.dtype == scan.vector_dtype
    if sums_biases:
        scan.d_biases = biases
    kernel(scan, job)
    _matrix_grads(scan, job, d_inputs[0], by_direction)
    if not sums_biases:
        _vector_grads(call, job, by_direction)


def _matrix_grads(scan: Scan, job: Backward, d_x: Tensor | None, grads: list[list[Any]]) -> None:
    call, w_ih, real, tf32, padding = scan.call, scan.w_ih, scan.real, scan.tf32, None
    d_projected, d_recurrent, link = job.d_projected, job.d_recurrent, job.link
    if real is not None:
        d_projected, link = d_projected[real], link if link is None else link[real]
        d_recurrent = d_projected if job.d_recurrent is job.d_projected else d_recurrent[real]
    elif call.lengths is not None and scan.lengths is not None:
        padding = ~real_steps(scan.lengths, call.steps, call.x.device).T.reshape(-1, 1)

    def real_rows(rows: Tensor) -> Tensor:  # 0 * NaN in the padding would be NaN
        return rows[..., real, :] if padding is None else rows.masked_fill(padding, 0)

    if d_x is not None:
        d_x = d_x.view(call.rows, call.input_size)
        total = d_x if real is None else d_x.new_empty(real.shape[0], call.input_size)
        for i, block in enumerate(d_projected.flatten(1).chunk(len(w_ih), 1)):
            matmul(block, w_ih[i], total, tf32, add=i > 0)
        if real is not None:
            d_x.zero_().index_copy_(0, real, total)
    if grads[0][0] is not None or grads[-1][0] is not None:
        x = call.x.reshape(call.rows, call.input_size)
        x = x if call.lengths is None else real_rows(x)
        if grads[1:] and (both := _joint(grads[0][0], grads[1][0])) is not None:
            matmul(d_projected.flatten(1).T, x, both.flatten(0, 1), tf32)
        else:
            for d, (d_w_ih, *_) in enumerate(grads):
                matmul(d_projected[:, d].T, x, d_w_ih, tf32)
        del x
    direct_rows = call.cell.direct_gates * call.hidden
    # A deep sum into a small matrix wants splitting, which a batched GEMM may not do.
    batches = grads[1:] and call.rows <= max(1024, direct_rows * call.width // 128)
    both = _joint(grads[0][1], grads[1][1]) if batches else None
    if direct_rows and (grads[0][1] is not None or grads[-1][1] is not None):
        # Each has the direction first.
        h, dr = job.saved[..., call.layout[0] : call.layout[1]], d_recurrent.permute(1, 2, 0)
        if scan.input_mask is not None:
            h = h * scan.input_mask[:, _sequence_of_row(scan)]
        h = h if call.lengths is None else real_rows(h)
        targets: Any = [(slice(None), both)]
        if both is None:
            targets = enumerate(map(itemgetter(1), grads))
        for d, d_w_hh in targets:
            if d_w_hh is not None and direct_rows < dr.shape[1] and link is not None:
                linked = np.s_[..., direct_rows:, :]
                matmul(dr[d][linked], link.transpose(0, 1)[d], d_w_hh[linked], tf32)
            if d_w_hh is not None:
                matmul(dr[d, :direct_rows], h[d], d_w_hh[..., :direct_rows, :], tf32)
    if job.link is not None and job.d_new_h is not None:
        for d, own in enumerate(grads):
            matmul(job.d_new_h[:, d].T, job.link[:, d], own[4], tf32)


def _joint(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return the tensor whose halves these gradients are, if they were allocated so."""
    if first is None or second is None or first._base is not second._base:
        return None
    return first._base


def _vector_grads(call: Recurrence, job: Backward, grads: list[list[Any]]) -> None:
    targets, sources, sums = list[Tensor](), list[Tensor](), list[Tensor]()
    for d, own in enumerate(grads):
        for i, target in enumerate(own[2:4] + own[5:]):  # as d_vectors orders them
            if target is None:
                continue
            if not sums and job.d_vectors is not None:
                sizes = vector_sizes(call.cell, call.hidden, call.layer_norm)
                sums = list(job.d_vectors.sum(1).split_with_sizes(sizes, 1))
            if not (targets or call.layer_norm):
                sums[:2] = [job.d_projected.sum(0, dtype=torch.float32)] * 2
                if job.d_recurrent is not job.d_projected:
                    sums[1] = job.d_recurrent.sum(0, dtype=torch.float32)
            targets.append(target)
            sources.append(sums[i][d])
    if targets:
        copy_all(targets, sources)


def _sequence_of_row(scan: Scan) -> Tensor:
    rows = torch.arange(scan.call.rows, device=scan.call.x.device)
    if scan.offsets is None:
        return rows % scan.call.batch
    return rows - scan.offsets[torch.searchsorted(scan.offsets, rows, right=True) - 1]
