"""The shortcut for a plain cell's step with gradients, on the CPU; see csrc/cpu/direct.h."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from fastrnn import _torch_compat as compat
from fastrnn import ops
from fastrnn.backends.bytecode import handle
from fastrnn.backends.native import load
from fastrnn.calls import Recurrence, Tensors
from fastrnn.calls.recurrence import saved_layout
from fastrnn.calls.stack import parameter_slots, place_weights
from fastrnn.cells.registry import CELLS
from fastrnn.ops import dispatch, log
from fastrnn.ops.precision import CASTABLE, carried

_ROUTE = dispatch.ON_CPU[dispatch.AUTO]


@cache
def _form(cell: str, rows: int, bias: bool) -> tuple[Any, ...]:
    hidden = rows // CELLS[cell].gates
    return handle(cell), saved_layout(CELLS[cell], hidden, hidden, False), bias


def train(cell: str, x: Tensor, hx: Any, weights: list[Any], bias: bool) -> Any:
    """Return the new state, or None if the call must go the usual way."""
    w_ih, second = weights[0], weights[len(weights) > 1]
    if not (w_ih.requires_grad and second.requires_grad and x.dim() == w_ih.dim() == 2):
        return None
    h, c = hx if type(hx) is tuple and len(hx) == 2 else (hx, None)
    autocast = torch.is_autocast_enabled("cpu")
    if autocast:  # in float32, on copies of what torch's casts would copy
        if (
            not (h is None or (type(h) is Tensor and h.dtype in CASTABLE))
            or x.dtype not in CASTABLE
        ):
            return None
        if any(getattr(t, "dtype", None) != torch.float32 for t in carried(cell, x, h, c)):
            return None
        x, h = x.to(torch.float32, copy=True), h if h is None else h.to(torch.float32, copy=True)
        hx = h if c is None else (h, c)
    form = _form(cell, w_ih.shape[0], bias)
    result = load("cpu").step_forward(*form, torch.get_num_threads(), x, hx, weights)
    if result is None:
        return None
    if log.open_records:
        log.note("forward", _ROUTE, None)
    state = _apply((cell, form), result, x, h, c, *weights)
    return (
        state.to(torch.get_autocast_dtype("cpu")) if autocast and cell.startswith("rnn") else state
    )


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: Any, result: Any, *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.cell, ctx.form = kind
        ctx.save_for_backward(result[1], *inputs)
        return result[0]

    @staticmethod
    @compat.never_compiled
    def backward(ctx: Any, *seeds: Any) -> Tensors:
        (saved, x, h, c, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        if not (compat.needs_formulas(seeds) or compat.dispatch_modes() or compat.profiling()):
            threads = torch.get_num_threads()
            grads = load("cpu").step_backward(*ctx.form, threads, x, weights, saved, seeds, needs)
            if grads is not None:
                if log.open_records:
                    log.note("backward", _ROUTE, None)
                return None, None, *grads
        cell = CELLS[ctx.cell]
        slots = parameter_slots(cell, ctx.form[2], False)
        own = place_weights(slots, weights, len(weights[0]) // cell.gates)
        call = Recurrence(x, h, c, *[None] * 5, ctx.cell, len(x), 0.0, False, [own])  # type: ignore[arg-type, call-arg]
        places = 0, 1, 2, *(call.first_weight + slot for slot in slots)
        wanted = [i in places and needs[2 + places.index(i)] for i in range(len(call.args))]
        d_outputs = (None, *seeds, None, None)[: call.results]
        grads = ops.recurrence.gradients(_ROUTE, list(call.args), saved, d_outputs, wanted)
        pairs = zip((grads[i] for i in places), (x, h, c, *weights), strict=True)
        return None, None, *(g if g is None else g.reshape(given.shape) for g, given in pairs)


_apply = compat.quick_apply(_Step)
