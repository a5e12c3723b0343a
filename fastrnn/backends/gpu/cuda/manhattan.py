"""The Manhattan head's kernels."""

import torch
from torch import Tensor

from fastrnn.backends.gpu.cuda import device
from fastrnn.backends.native import Pointers
from fastrnn.calls import Manhattan, Tensors


def _launch(kernel: str, call: Manhattan, *tensors: Tensor | None) -> None:
    pointers = Pointers()
    device.launch(
        kernel,
        call.x,
        call.batch,
        call.steps,
        call.dim,
        call.weight.dtype == torch.float32,
        call.bias.dtype == torch.float32,
        *pointers.dense(call.x, call.y, call.weight, call.bias, *tensors),
    )


def forward(call: Manhattan, outputs: Tensors) -> None:
    _launch("manhattan_forward", call, outputs[0])


def backward(call: Manhattan, saved: Tensor | None, d_outputs: Tensors, d_inputs: Tensors) -> None:
    terms = None
    if d_inputs[2] is not None or d_inputs[3] is not None:
        terms = call.x.new_empty(call.batch, call.dim, dtype=torch.float32)
    _launch("manhattan_backward", call, d_outputs[0], *d_inputs, terms)
