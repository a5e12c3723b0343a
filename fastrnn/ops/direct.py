"""Plain inference on the CPU, which C++ checks and runs in one call. See csrc/cpu/direct.h."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._torch_compat import any_autocast, dispatch_modes, function_modes
from fastrnn.backends import cpu
from fastrnn.backends.native import load
from fastrnn.ops import dispatch, log

ROUTE = dispatch.Route("cpu", "it is plain inference on the CPU")


def run(
    cell: str,
    x: Any,
    hx: Any,
    weights: list[Any],
    bias: bool,
    layers: int = 0,
    directions: int = 1,
    projected: bool = False,
    batch_first: bool = False,
) -> Any:
    """Return the result of a call without gradients, or None if it must go the usual way.

    `layers` is 0 for a cell. `weights` is in the order of torch.nn's parameters.
    """
    if type(x) is not Tensor or not x.is_cpu or dispatch.route(x, None).kernel is not cpu:
        return None
    if x.is_neg() or dispatch_modes() or function_modes() or any_autocast():
        return None
    kernels = load("cpu")
    form = kernels.cells[cell], layers, directions, bias, projected, batch_first
    result = kernels.infer(*form, torch.get_num_threads(), x, hx, weights)
    if log.open_records and result is not None:
        for _ in range(layers or 1):
            log.note("forward", ROUTE, None)
    return result
