"""A stack on torch's own recurrent kernels: for tracing, for other devices, and as cuDNN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fastrnn.backends import selection
from fastrnn.backends.gradients import differentiate
from fastrnn.calls import Tensors, Weights
from fastrnn.cells import CELLS
from fastrnn.ops import stack as fused
from fastrnn.ops.stack import Stack


def lacks(stack: Stack) -> str | None:
    """Name an option of this call that torch's layers do not have, if there is one."""
    for option, used in (
        ("resets", stack.resets is not None),
        ("cell_states", stack.cell_states),
        ("layer_norm", stack.weights[0][0].gain_ih is not None),
        ("zoneout", stack.zoneout),
        ("recurrent_dropout", stack.training and stack.recurrent_dropout),
        ("weight_dropout", stack.training and stack.weight_dropout),
        ("reset_after=False", stack.cell == "cho_gru"),
    ):
        if used:
            return option
    return None


def initial_states(stack: Stack) -> list[Tensor]:
    cell, (gate_rows, width) = CELLS[stack.cell], stack.weights[0][0].w_hh.shape
    lead = len(stack.weights) * len(stack.weights[0]), stack.batch
    sizes = (width, gate_rows // cell.gates) if cell.cell_state else (width,)
    return [
        stack.x.new_zeros((*lead, size)) if state is None else state
        for state, size in zip((stack.h0, stack.c0), sizes, strict=False)
    ]


def run(stack: Stack) -> Tensors:
    """Return the output and the final states."""
    states, lengths = initial_states(stack), stack.lengths
    if lengths is None:
        return _kernel(stack, stack.x, stack.batch_sizes, states)
    empty = (lengths == 0).to(stack.x.device).unsqueeze(1)  # torch runs these for a step too
    x = stack.x.masked_fill(empty, 0)
    packed = pack_padded_sequence(x, lengths.clamp(min=1).cpu(), enforce_sorted=False)
    ordered = [state.index_select(1, packed.sorted_indices) for state in states]  # type: ignore[arg-type]
    data, *final = _kernel(stack, packed.data, packed.batch_sizes, ordered)
    out, _ = pad_packed_sequence(PackedSequence(data, *packed[1:]), total_length=stack.x.size(0))
    return out.masked_fill(empty, 0), *(
        first.where(empty, last.index_select(1, packed.unsorted_indices))  # type: ignore[arg-type]
        for first, last in zip(states, final, strict=True)
    )


def _kernel(
    stack: Stack, x: Tensor, batch_sizes: Tensor | None, states: Sequence[Tensor]
) -> Sequence[Tensor]:
    dropout = stack.dropout if stack.training else 0.0
    arguments = (
        states if len(states) == 2 else states[0],
        [t for layer in stack.weights for w in layer for t in w if t is not None],
        stack.weights[0][0].b_ih is not None,
        len(stack.weights),
        dropout,
        # cuDNN has no backward pass outside training mode
        stack.training or (torch.is_grad_enabled() and not torch.jit.is_tracing()),
        len(stack.weights[0]) == 2,
    )
    kernel = getattr(torch, stack.cell)
    if batch_sizes is None:
        return kernel(x, *arguments, False)
    return kernel(x, batch_sizes, *arguments)


def step(cell: str, tensors: Sequence[Any], weights: Weights) -> Sequence[Any]:
    """Take x, h and c, and return the new h and c."""
    x, h, c = tensors
    if h is None:
        h = c = x.new_zeros(len(x), weights.w_hh.shape[1])
    kernel = getattr(torch, f"{cell}_cell")
    if CELLS[cell].cell_state:
        return kernel(x, (h, c), *weights[:4])
    return kernel(x, h, *weights[:4]), None


def tensors(stack: Stack) -> list[Tensor | None]:
    """The arguments that can have gradients."""
    return [stack.x, stack.h0, stack.c0, *(t for ws in stack.weights for w in ws for t in w)]


def with_tensors(stack: Stack, values: Sequence[Any]) -> Stack:
    rest = iter(values[3:])
    weights = [[Weights(*(next(rest) for _ in w)) for w in layer] for layer in stack.weights]
    return stack._replace(x=values[0], h0=values[1], c0=values[2], weights=weights)


def leaves(values: Sequence[Tensor | None]) -> list[Any]:
    """The same tensors, as the leaves of a graph of their own."""
    return [t if t is None else t.detach().requires_grad_(t.requires_grad) for t in values]


def detached(stack: Stack) -> Stack:
    return with_tensors(stack, leaves(tensors(stack)))


def run_twice_differentiable(stack: Stack) -> Tensors:
    """Like run, for a call without dropout, but second derivatives go through the reference."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors(stack)):
        return _TwiceDifferentiable.apply(stack, *tensors(stack))
    return run(stack)


class _TwiceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, *inputs: Tensor | None) -> Tensors:
        with torch.enable_grad():
            inner = detached(stack)
            outputs = run(inner)
        ctx.stack = with_tensors(stack, [None] * len(inputs))
        ctx.save_for_backward(*inputs, *tensors(inner), *outputs)
        return tuple(output.detach() for output in outputs)  # type: ignore[union-attr]

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Tensors:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        count = len(needs)
        inputs, outputs = saved[count : 2 * count], saved[2 * count :]
        if torch.is_grad_enabled():
            inputs = [t if t is None else t.view_as(t) for t in saved[:count]]
            with selection.backend("reference"):
                outputs = fused.run(with_tensors(ctx.stack, inputs))[: len(outputs)]
        return None, *differentiate(outputs, d_outputs, inputs, needs)
