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
from fastrnn.backends.bytecode import handle
from fastrnn.backends.native import load
from fastrnn.calls import HALF
from fastrnn.cells.registry import CELLS, Cell
from fastrnn.ops import arguments, dispatch, log, step

ROUTE = dispatch.Route("cpu", "it is plain inference on the CPU")


def run(
    module: Any,
    cell: str,
    x: Any,
    hx: Any,
    weights: list[Any],
    form: tuple[Any, ...],
    lengths: Any = None,
    joined: bool = False,
) -> Any:
    """Return the module's result, or None if the call must go the usual way.

    `weights` is in the order of torch.nn's parameters. `form` is layers (0 for a cell), directions,
    bias, projected and batch_first. Only a cell may come here with gradients on.
    """
    if type(x) is not Tensor:
        return None
    if not x.is_cpu:
        if module is None or lengths is not None or any_autocast():
            return None
        if not _known_to_go_to_torch(module.hidden_size, cell, x, hx, weights, *form):
            return None
        return stock.for_us(module._stock.forward, module, x, hx)
    if (
        dispatch.route(x, None).kernel is not cpu
        or dispatch_modes()
        or function_modes()
        or profiling()
    ):
        return None
    if CELLS[cell].extra_states > 1 and not joined:
        return _with_joined_states(cell, x, hx, weights, form, lengths)
    if torch.is_grad_enabled():
        return step.train(cell, x, hx, weights, form[2])
    if any_autocast():
        return None
    kernels, dtype = load("cpu"), x.dtype  # C++ checks the call too; see csrc/cpu/direct.h
    if dtype != getattr(weights[0], "dtype", None):
        return None
    call = handle(cell), *form, torch.get_num_threads()
    if dtype in HALF:
        result = kernels.infer(*call, x.float(), _cast(hx, dtype, torch.float32), weights, lengths)
        result = _cast(result, torch.float32, dtype)
    else:
        result = kernels.infer(*call, x, hx, weights, lengths)
    if log.open_records and result is not None:
        note(ROUTE, form[0])
    return result


def _with_joined_states(
    cell: str, x: Tensor, hx: Any, weights: Any, form: Any, lengths: Any
) -> Any:
    hx = None if hx is None else arguments.states(hx, CELLS[cell])
    result = run(None, cell, x, hx, weights, form, lengths, joined=True)
    return result and states_apart(result, CELLS[cell], form[0])


def states_apart(result: Any, cell: Cell, layers: int) -> Any:
    """C++ takes and gives the states after h in one tensor."""
    h, c = result[1] if layers else result
    state = h, *arguments.apart(c, cell.extra_states)
    return (result[0], state) if layers else state


def note(route: dispatch.Route, layers: int) -> None:
    for _ in range(layers or 1):
        log.note("forward", route, None)


def _cast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    """Anything unusual becomes what C++ declines."""
    if type(value) is tuple:
        return tuple([_cast(part, old, new) for part in value])
    if type(value) is Tensor and value.dtype == old:
        return value.type(new)
    return None if value is None else ...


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
