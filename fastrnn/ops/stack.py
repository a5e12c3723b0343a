"""A stack of recurrent layers on its route, with the random masks that go with it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrnn import _torch_compat as compat
from fastrnn import ops
from fastrnn.backends import stock
from fastrnn.backends.gpu.catalog import KernelError
from fastrnn.calls import Recurrence, Stack, Tensors, Weights
from fastrnn.cells.registry import CELLS
from fastrnn.ops import dispatch, export, log
from fastrnn.ops.dispatch import Route
from fastrnn.ops.gradients import differentiate
from fastrnn.ops.masks import bernoulli, dropout_mask


def run(stack: Stack, route: Route | None = None) -> Sequence[Any]:
    """Return the output, h_n, c_n and the last layer's cell states, or None for those it lacks."""
    x: Any = stack.x
    h0, c0, last = stack.h0, stack.c0, len(stack.weights) - 1
    h_n: list[Any] = []
    c_n: list[Any] = []
    for layer, weights in enumerate(stack.weights):
        if layer and stack.dropout:
            x = F.dropout(x, stack.dropout)
        masks: Sequence[Any] = None, None
        if stack.training and (stack.weight_dropout or stack.recurrent_dropout or stack.zoneout):
            weights, *masks = _draw(stack, weights, x)
        if last:
            rows = slice(layer * len(weights), (layer + 1) * len(weights))
            h0 = None if stack.h0 is None else stack.h0[rows]
            c0 = None if stack.c0 is None else stack.c0[rows]
        sequence: Any = x, h0, c0, stack.lengths, stack.batch_sizes, stack.resets, *masks
        form = stack.cell, stack.batch, stack.zoneout, stack.cell_states and layer == last
        call = Recurrence(*sequence, *form, weights)  # type: ignore[call-arg]
        if route is None:
            route = dispatch.route(x, call, stack)
            if route.backend == dispatch.UNCOMPILED:
                return _uncompiled(stack)
            if route.backend in ("torch", "onnx") and (whole := _whole(stack, call, route)):
                return (*whole, None, None)[:4]
        if route.backend == "torch":
            x, h, c, cells = (*_on_torch(call.as_stack(stack.expects_backward)), None, None)[:4]
        else:
            try:
                x, h, c, cells = ops.recurrence.run(call, route)
            except KernelError as error:
                dispatch.drop(route, error)
                return run(stack)
        h_n.append(h)
        c_n.append(c)
    cell_state = call.cell.extra_states
    if last:
        h, c = torch.cat(h_n), torch.cat(c_n) if cell_state else None
    return x, h, c if cell_state else None, cells if stack.cell_states else None


_uncompiled = compat.not_compiled(run)


def _whole(stack: Stack, first: Recurrence, route: Route) -> Tensors | None:
    """Hand torch the whole stack, or return None if it must take a layer at a time.

    That is so with masks. cuDNN would draw its own, which no recomputation could draw again.
    """
    if route.backend == "onnx" or compat.is_tracing():
        export.refuse_options(stack, first, route.backend == "onnx")
        if route.backend == "onnx":
            return export.onnx_nodes(stack)
    else:
        first.check()
        if log.open_records:
            log.note("forward", route, first)
    masked = stack.dropout or stack.weight_dropout
    if stack.lengths is not None:
        return stock.packed(stack, (lambda s: run(s, route)[:3]) if masked else _on_torch)
    return None if masked else _on_torch(stack)


def _on_torch(stack: Stack) -> Tensors:
    outputs: Any = stock.layers(stack)
    if not outputs[0].requires_grad or compat.is_tracing():
        return outputs
    return _with_second_route(stack, len(outputs), *outputs, *stack.tensors())


class _SecondRoute(torch.autograd.Function):
    """Passes results and gradients through, but for a backward pass that cuDNN does not have."""

    @staticmethod
    def forward(ctx: Any, stack: Stack, count: int, *tensors: Any) -> Tensors:
        ctx.cell, ctx.batch, ctx.direct = stack.cell, stack.batch, stack.expects_backward
        ctx.layers, ctx.directions = len(stack.weights), len(stack.weights[0])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(stack.batch_sizes, *tensors[count:])
        return tuple(map(Tensor.detach, tensors[:count]))

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Tensors:
        needs, formulas = (
            ctx.needs_input_grad[2 + len(d_outputs) :],
            compat.needs_formulas(d_outputs),
        )
        if ctx.direct and not formulas:
            return None, None, *d_outputs, *[None] * len(needs)
        batch_sizes, *inputs = ctx.saved_tensors

        def again(tensors: list[Any]) -> Tensors:
            stack = Stack.of(ctx.cell, tensors, ctx.layers, ctx.directions, ctx.batch, batch_sizes)
            return run(stack, dispatch.REFERENCE) if formulas else stock.layers(stack)

        return None, None, *[None] * len(d_outputs), *differentiate(again, inputs, needs, d_outputs)


_with_second_route = compat.quick_apply(_SecondRoute)


def _draw(stack: Stack, weights: Sequence[Weights], x: Tensor) -> tuple[Any, ...]:
    """Return the weights, the input mask and the zone mask."""
    cell, width = CELLS[stack.cell], weights[0].w_hh.shape[1]
    input_mask = zone_mask = None
    if stack.weight_dropout:
        weights = [
            Weights(w[0], w.w_hh * dropout_mask(w.w_hh.shape, stack.weight_dropout, w.w_hh), *w[2:])
            for w in weights
        ]
    if stack.recurrent_dropout:
        input_mask = dropout_mask((len(weights), stack.batch, width), stack.recurrent_dropout, x)
    if stack.zoneout:
        units = width + weights[0].w_ih.shape[0] // cell.gates * cell.extra_states
        zone_mask = bernoulli((len(weights), *x.shape[:-1], units), stack.zoneout, x.device)
    return weights, input_mask, zone_mask
