"""Whether a stack or a step runs on the fused op, as it nearly always does, or on torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn import ops
from fastrnn.backends import log, selection
from fastrnn.calls import Tensors, Weights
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
        _note(f"torch.{stack.cell}", reason)
        outputs = stock.run(stack) if _drops(stack) else stock.run_twice_differentiable(stack)
    return (*outputs, None, None)[:4]


def step(cell: str, tensors: list[Any], weights: Weights) -> Sequence[Any]:
    """Take x, h and c, and return the new h and c."""
    if torch.compiler.is_compiling() or not (reason := _step_prefers_torch(cell, tensors, weights)):
        return _fused_step(cell, tensors, weights)
    _note(f"torch.{cell}_cell", reason)
    return stock.step(cell, tensors, weights)


def _fused_step(cell: str, tensors: list[Any], weights: Weights) -> Sequence[Any]:
    unused = None, None, None, None, None  # lengths, batch sizes, resets and masks
    return ops.recurrence(*tensors, *unused, cell, tensors[0].shape[0], 0.0, False, *weights)[1:3]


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
    x, first, lengths = stack.x, stack.weights[0][0], stack.lengths
    if not _is_open(x) or stock.lacks(stack) or not (lengths is None or lengths.is_cpu):
        return None
    fused.check(stack)
    reason = selection.lacks_kernels(x)
    # cuDNN would draw other dropout masks than ours, and its autocast is to float16 only.
    if reason or _drops(stack) or (x.dtype != first.w_ih.dtype and x.dtype != torch.float16):
        return reason
    trial = stock.detached(stack)
    form = len(stack.weights), len(stack.weights[0]), lengths is None, stack.batch_sizes is None
    return _race(
        (stack.cell, *form, stack.batch.bit_length()),
        first,
        stock.tensors(trial),
        lambda: fused.run(trial)[0],
        lambda: stock.run(trial)[0],
    )


def _step_prefers_torch(cell: str, tensors: list[Any], weights: Weights) -> str | None:
    x = tensors[0]
    if not _is_open(x) or cell == "cho_gru" or weights.gain_ih is not None:
        return None
    if reason := selection.lacks_kernels(x):
        return reason
    trial = stock.leaves([*tensors, *weights])
    return _race(
        (cell, "step"),
        weights,
        trial,
        lambda: _fused_step(cell, trial[:3], Weights(*trial[3:]))[0],
        lambda: stock.step(cell, trial[:3], Weights(*trial[3:]))[0],
    )


def _is_open(x: Tensor) -> bool:
    """Whether torch's kernel may be considered at all."""
    return (
        not (x.is_cpu or x.is_meta or selection.transforming())
        and selection.forced.name == selection.AUTO
        and x.numel() > 0
    )


def _drops(stack: Stack) -> bool:
    return bool(stack.training and stack.dropout and len(stack.weights) > 1)


def _race(key: tuple[object, ...], weights: Weights, tensors: list[Any], *runs: Any) -> str | None:
    """Time our run against torch's, once for a class of shapes. The input is the first tensor."""
    from fastrnn.backends import gpu

    x, w_ih = tensors[0], weights.w_ih
    key = *key, *w_ih.shape, weights.w_hh.shape[1], str(x.dtype), str(w_ih.dtype)
    trainable = [t for t in tensors if t is not None and t.requires_grad]
    return gpu.prefers_torch(key, x, trainable if torch.is_grad_enabled() else [], *runs)


def _note(kernel: str, reason: str) -> None:
    log.note(log.Choice("recurrence_forward", "torch", kernel, reason))
