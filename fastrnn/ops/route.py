"""Whether a stack runs on the fused op, which is nearly always, or on torch's own kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from fastrnn.backends import log, selection
from fastrnn.backends.calls import Tensors
from fastrnn.ops import onnx, stock
from fastrnn.ops import stack as fused
from fastrnn.ops.stack import Stack


def run(stack: Stack) -> Sequence[Any]:
    """Return the output, h_n, c_n and the last layer's cell states, or None for those it lacks."""
    if selection.exporting() and selection.forced.name in (selection.AUTO, "reference"):
        outputs = _export(stack)
    elif torch.compiler.is_compiling() or not (reason := _prefers_torch(stack)):
        return fused.run(stack)
    else:
        log.note(log.Choice("recurrence_forward", "torch", f"torch.{stack.cell}", reason))
        outputs = stock.run_twice_differentiable(stack)
    return (*outputs, None, None)[:4]


def _export(stack: Stack) -> Tensors:
    tracing = torch.jit.is_tracing()
    option = stock.lacks(stack if tracing else stack._replace(cell="gru"))  # ONNX has both GRUs
    if option is not None:
        raise RuntimeError(
            f"{'A trace' if tracing else 'ONNX'} cannot hold fastrnn's {option}; "
            "torch.export keeps every option"
        )
    return stock.run(stack) if tracing else onnx.run(stack)


def _prefers_torch(stack: Stack) -> str | None:
    x, first = stack.x, stack.weights[0][0]
    if (
        x.is_cpu
        or selection.forced.name != selection.AUTO
        or x.is_meta
        or not stack.batch
        or selection.transforming()
        or stock.lacks(stack)
        or not (stack.lengths is None or stack.lengths.is_cpu)  # torch packs on the host
        or (stack.training and stack.dropout and len(stack.weights) > 1)  # other masks than ours
        or (x.dtype != first.w_ih.dtype and x.dtype != torch.float16)  # cuDNN's autocast is fp16
    ):
        return None
    fused.check(stack)
    reason = selection.lacks_kernels(x)
    if reason is not None:
        return reason
    from fastrnn.backends import gpu

    trial = stock.detached(stack)
    leaves = [t for t in stock.tensors(trial) if t is not None and t.requires_grad]
    shapes = len(stack.weights), len(stack.weights[0]), *first.w_ih.shape, first.w_hh.shape[1]
    form = stack.lengths is not None, stack.batch_sizes is not None, stack.batch.bit_length()
    return gpu.prefers_torch(
        (stack.cell, *shapes, *form, str(x.dtype), str(first.w_ih.dtype)),
        x,
        leaves if torch.is_grad_enabled() else [],
        lambda: fused.run(trial)[0],  # type: ignore[arg-type, return-value]
        lambda: stock.run(trial)[0],  # type: ignore[arg-type, return-value]
    )
