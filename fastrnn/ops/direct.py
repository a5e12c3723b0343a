"""Shortcuts for calls without options, in which Python's usual checks would be most of the time."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._torch_compat import (
    any_autocast,
    dispatch_modes,
    function_modes,
    profiling,
    tf32_allowed,
)
from fastrnn.backends import cpu, stock
from fastrnn.backends.native import load
from fastrnn.ops import dispatch, log

ROUTE = dispatch.Route("cpu", "it is plain inference on the CPU")


def run(module: Any, cell: str, x: Any, hx: Any, weights: list[Any], form: tuple[Any, ...]) -> Any:
    """Return the module's result, or None if the call must go the usual way.

    `weights` is in the order of torch.nn's parameters. `form` is layers (0 for a cell), directions,
    bias, projected and batch_first. Only a cell may come here with gradients on.
    """
    if type(x) is not Tensor or any_autocast():
        return None
    if not x.is_cpu:
        if module is None or not _known_to_go_to_torch(
            module.hidden_size, cell, x, hx, weights, *form
        ):
            return None
        return stock.for_us(module._stock.forward, module, x, hx)
    if torch.is_grad_enabled() or dispatch.route(x, None).kernel is not cpu:
        return None
    if dispatch_modes() or function_modes() or profiling():
        return None
    kernels = load("cpu")  # C++ checks the call too; see csrc/cpu/direct.h
    result = kernels.infer(kernels.cells[cell], *form, torch.get_num_threads(), x, hx, weights)
    if log.open_records and result is not None:
        for _ in range(form[0] or 1):
            log.note("forward", ROUTE, None)
    return result


def _known_to_go_to_torch(
    hidden: int, cell: str, x: Tensor, hx: Any, weights: Any, *form: Any
) -> bool:
    layers, directions, bias, projected, batch_first = form
    dtype, shape = x.dtype, x.shape
    if torch.compiler.is_compiling() or log.open_records or dispatch_modes():
        return False
    for state in hx if type(hx) is tuple else () if hx is None else (hx,):
        if type(state) is not Tensor or not state.is_contiguous():  # which cuDNN refuses
            return False
    if len(shape) != 2 + (layers > 0) or weights[-1] is None or weights[-2] is None:
        return False
    tf32 = dtype == torch.float32 and tf32_allowed("rnn" if layers else "matmul")
    kind = "padded" if layers else "step", shape[-1], hidden, cell, weights[1].shape[-1]
    problem = "recurrence", x.device, dtype, dtype, tf32, *kind, directions, projected, bias
    batch, steps = (shape[not batch_first], shape[batch_first]) if layers else (shape[0], 1)
    plain = (*problem, layers or 1, ()), batch, steps, torch.is_grad_enabled()
    return dispatch.route(x, None, plain=plain).backend == "torch"
