"""Which calls are alike: those that one check vouches for, and those that one timing serves."""

from typing import Any

import torch

from fastrnn.backends.gpu.tensors import matmul_tf32, rnn_tf32
from fastrnn.calls import Call, Manhattan, Pooling, Recurrence


def rounded(size: int) -> int:
    """Up to a power of two, so that ragged training has a handful of shape classes."""
    return 1 << (size - 1).bit_length()


def arguments(call: Call) -> list[Any]:
    """The op's arguments, from which the call can be made again."""
    if isinstance(call, Pooling):
        return [call.x, call.lengths, call.weight, call.shift, call.vector]
    if isinstance(call, Manhattan):
        return [call.x, call.y, call.weight, call.bias]
    assert isinstance(call, Recurrence)
    return [
        *(call.x, call.h0, call.c0, call.lengths, call.batch_sizes),
        *(call.resets, call.input_mask, call.zone_mask),
        *(call.cell_name, call.batch, call.zoneout, call.cell_states),
        *(tensor for weights in call.weights for tensor in weights),
    ]


def layer(call: Call) -> tuple[object, ...]:
    """What the two passes of a call are sure to agree on."""
    if isinstance(call, Recurrence):
        options = call.directions, call.projected, call.layer_norm
        return call.name, call.x.dtype, call.cell_name, call.hidden, call.width, *options
    if isinstance(call, Pooling):
        return call.name, call.x.dtype, call.dim, call.units
    return call.name, call.x.dtype, call.x.shape[-1], call.x.dim()


def kind(call: Call) -> tuple[object, ...]:
    """The layer, and whatever else sends a call down other paths of a kernel."""
    facts = *layer(call), call.lengths is not None
    if not isinstance(call, Recurrence):
        return facts
    tf32 = call.x.dtype == torch.float32 and (rnn_tf32(), matmul_tf32())
    masks = call.resets is not None, call.input_mask is not None, call.zone_mask is not None
    form = call.single_step, call.batch_sizes is not None, call.batch > 16
    return *facts, tf32, *masks, *form, call.cell_states, call.weights[0].w_hh.dtype
