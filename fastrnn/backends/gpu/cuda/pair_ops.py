"""Attention pooling's kernels, between the GEMMs, and the Manhattan head's."""

import torch
from torch import Tensor

from fastrnn.backends.gpu.cuda import device
from fastrnn.backends.gpu.pooling import Backward, Forward
from fastrnn.backends.gpu.tensors import dense
from fastrnn.backends.native import Pointers
from fastrnn.calls import Manhattan, Tensors


def pooling(kernel: str, job: Forward | Backward) -> None:
    scores = job.x.new_empty(job.x.shape[:2], dtype=torch.float32)
    pointers = Pointers()
    device.launch(kernel, job.x, *job.x.shape, job.vector.shape[0], *pointers.dense(scores, *job))


def _launch(kernel: str, call: Manhattan, *tensors: Tensor | None) -> None:
    pointers, wide = Pointers(), [t.dtype == torch.float32 for t in (call.weight, call.bias)]
    inputs = dense(*call.args)  # other alignments would run other machine code
    addresses = pointers.dense(*inputs, *tensors)
    device.launch(kernel, call.x, call.batch, call.steps, call.dim, *wide, *addresses)


def head_forward(call: Manhattan, outputs: Tensors) -> None:
    _launch("manhattan_forward", call, outputs[0])


def head_backward(call: Manhattan, _: None, d_outputs: Tensors, d_inputs: Tensors) -> None:
    terms = None
    if d_inputs[2] is not None or d_inputs[3] is not None:
        terms = call.x.new_empty(call.batch, call.dim, dtype=torch.float32)
    _launch("manhattan_backward", call, d_outputs[0], *d_inputs, terms)
