"""The scan over time, in each of the designs that plan.py lays out."""

import struct

import torch
from torch import Tensor

from fastrnn.backends.gpu.cuda import device
from fastrnn.backends.gpu.cuda.plan import Kind, Plan, Shape, make_plan
from fastrnn.backends.gpu.recurrence import Backward, Forward, Scan
from fastrnn.backends.gpu.tensors import rnn_tf32
from fastrnn.backends.native import Pointers
from fastrnn.calls import Recurrence

_NO_WEIGHTS = (0,) * 8


def _exact(call: Recurrence) -> bool:
    """Whether float32 may not be rounded to TF32."""
    return call.x.dtype == torch.float32 and not rnn_tf32()


def _plan(kind: Kind, call: Recurrence, backward: bool) -> Plan | str:
    card = device.card(call.x.device)
    if isinstance(card, str):
        return card
    shape = Shape(
        call.cell,
        call.hidden,
        call.width,
        call.batch,
        call.directions,
        call.x.element_size(),
        _exact(call),
        call.projected,
        call.layer_norm,
        call.steps == 1,
    )
    return make_plan(kind, shape, card, backward)


def refuses(kind: Kind, call: Recurrence) -> str | None:
    if call.rows >= 2**31:
        return "the CUDA kernels count steps times batch in 32 bits"
    reasons = device.refuses_device(call), _plan(kind, call, False), _plan(kind, call, True)
    return next((reason for reason in reasons if isinstance(reason, str)), None)


def _aligned(tensor: Tensor | None) -> Tensor | None:
    """Threads move 16 bytes at once, and a view that the user made may start anywhere."""
    return tensor.clone() if tensor is not None and tensor.data_ptr() % 16 else tensor


def _launch(kernel: str, plan: Plan | str, scan: Scan, job: Forward | Backward) -> None:
    if isinstance(plan, str):
        raise RuntimeError(f"this CUDA design cannot run the call: {plan}")
    call, cell, pointers = scan.call, scan.call.cell, Pointers()
    tensors = [scan.input_mask, scan.zone_mask, *job]
    if plan.split.vector > 1:
        tensors = [_aligned(tensor) for tensor in tensors]  # results are fresh, so never copied
    input_mask, zone_mask, *buffers = pointers.dense(*tensors)
    weights, wide = [], False
    for w in scan.weights:
        vectors = w.b_ih, w.b_hh, w.gain_ih, w.gain_hh, w.gain_c, w.bias_c
        wide = wide or any(t is not None and t.dtype == torch.float32 for t in vectors)
        weights += pointers.dense(w.w_hh, w.w_hr, *vectors)
    workspace = call.x.new_empty(plan.workspace, dtype=torch.uint8)
    device.launch(
        kernel,
        call.x,
        _exact(call),
        wide,
        device.module.CELLS[call.cell_name],
        cell.gates,
        cell.direct_gates,
        cell.norm_split,
        cell.keeps,
        cell.cell_state,
        call.steps,
        call.batch,
        call.rows,
        call.directions,
        call.hidden,
        call.width,
        *call.layout,
        int.from_bytes(struct.pack("<f", call.zoneout), "little"),
        *pointers.dense(scan.lengths, scan.offsets, scan.resets),
        input_mask,
        zone_mask,
        *weights,
        *_NO_WEIGHTS * (2 - call.directions),
        *plan.fields,
        *pointers.dense(workspace),
        *buffers,
    )


def forward(kind: Kind, scan: Scan, job: Forward) -> None:
    _launch("scan_forward", _plan(kind, scan.call, False), scan, job)


def backward(kind: Kind, scan: Scan, job: Backward) -> None:
    _launch("scan_backward", _plan(kind, scan.call, True), scan, job)
