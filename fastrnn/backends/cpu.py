"""The C++ SIMD kernels. Each job lists the fields of a struct in csrc/cpu/jobs.h, in order."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from fastrnn.backends.bytecode import handle
from fastrnn.backends.native import Pointers, load
from fastrnn.calls import AllPairs, Call, Manhattan, Pooling, Recurrence, Tensors
from fastrnn.calls.frozen import NARROW
from fastrnn.calls.stack import SLOTS

with contextlib.suppress(ImportError):
    load("cpu")  # now, so that it hears of any fork

_NO_WEIGHTS = [0] * SLOTS
_NO_LAYOUT = [0] * 7


def _header(call: Call) -> tuple[int, ...]:
    return call.x.dtype.itemsize, call.bfloat16, 0, torch.get_num_threads(), call.steps, call.batch


def _recurrence(call: Recurrence, saves: bool, pointers: Pointers) -> tuple[float, ...]:
    weights: Any = call.weights
    ahead = weights[0].addresses if call.frozen else pointers.dense(*weights[0])
    reverse = _NO_WEIGHTS
    if call.directions == 2:
        reverse = weights[1].addresses if call.frozen else pointers.dense(*weights[1])
    return (
        *_header(call),
        handle(call.cell_name),
        call.rows,
        call.input_size,
        call.hidden,
        call.width,
        call.directions,
        float(call.zoneout),
        *(call.layout if saves else _NO_LAYOUT),
        *pointers.rows(call.x),
        *pointers.dense(
            call.lengths, call.batch_sizes, call.resets, call.input_mask, call.zone_mask
        ),
        *ahead,
        *reverse,
    )


def recurrence_forward(call: Recurrence, outputs: Tensors) -> None:
    pointers = Pointers()
    first: Any = call.weights[0]
    call.bfloat16 |= call.frozen
    job = _recurrence(call, outputs[-1] is not None, pointers)
    storage = first.format if call.frozen else NARROW.get(first.w_hh.dtype, 0)
    load("cpu").recurrence_forward((*job, *pointers.dense(call.h0, call.c0, *outputs), storage))


def recurrence_backward(
    call: Recurrence, saved: Tensor, d_outputs: Tensors, d_inputs: Tensors
) -> None:
    pointers = Pointers()
    d_out, d_h_n, d_c_n, d_cells = d_outputs
    d_weights = pointers.dense(*d_inputs[call.first_weight :])
    load("cpu").recurrence_backward(
        (
            *_recurrence(call, True, pointers),
            *pointers.rows(d_out),
            *pointers.dense(saved, d_h_n, d_c_n, d_cells, *d_inputs[:3]),
            *d_weights,
            *[0] * (2 * SLOTS - len(d_weights)),
        )
    )


def _pooling(call: Pooling, pointers: Pointers) -> tuple[int, ...]:
    return (
        *_header(call),
        call.dim,
        call.units,
        *pointers.rows(call.x),
        call.units if call.shift.dim() == 2 else 0,
        *pointers.dense(call.lengths, call.weight, call.shift, call.vector),
    )


def pooling_forward(call: Pooling, outputs: Tensors) -> None:
    pointers = Pointers()
    load("cpu").pooling_forward((*_pooling(call, pointers), *pointers.dense(*outputs)))


def pooling_backward(call: Pooling, saved: Tensor, d_outputs: Tensors, d_inputs: Tensors) -> None:
    pointers = Pointers()
    gradients = pointers.dense(saved, *d_outputs, d_inputs[0], *d_inputs[2:])
    load("cpu").pooling_backward((*_pooling(call, pointers), *gradients))


def _manhattan(call: Manhattan | AllPairs, pointers: Pointers) -> tuple[int, ...]:
    return (
        *_header(call),
        call.dim,
        call.x.dim() == 3,
        *pointers.rows(call.x),
        *pointers.rows(call.y),
        *pointers.dense(call.weight, call.bias),
    )


def manhattan_forward(call: Manhattan | AllPairs, outputs: Tensors) -> None:
    pointers = Pointers()
    job = *_manhattan(call, pointers), *pointers.dense(outputs[0])
    getattr(load("cpu"), f"{call.name}_forward")(job)


def manhattan_backward(
    call: Manhattan | AllPairs, saved: None, d_outputs: Tensors, d_inputs: Tensors
) -> None:
    pointers = Pointers()
    job = *_manhattan(call, pointers), *pointers.dense(*d_outputs, *d_inputs)
    getattr(load("cpu"), f"{call.name}_backward")(job)


all_pairs_forward, all_pairs_backward = manhattan_forward, manhattan_backward
