"""Plain inference on the CPU, which C++ checks and runs in one call. See csrc/cpu/direct.h."""

from typing import Any

import torch
from torch import _C, Tensor

from fastrnn.backends import cpu, log, selection
from fastrnn.backends.native import load

REASON = "it is plain inference on the CPU"


def applies(x: Any) -> bool:
    """Whether nothing records, transforms or redirects a call on `x`."""
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and type(x) is Tensor
        and x.is_cpu
        and not (x.is_neg() or _C._len_torch_dispatch_stack() or _C._len_torch_function_stack())
        and selection.forced.name in (selection.AUTO, "cpu")
        and not (_C._is_any_autocast_enabled() or _C._is_tracing() or selection.transforming())
    )


def run(
    cell: str,
    x: Tensor,
    hx: Any,
    weights: list[Any],
    bias: bool,
    layers: int = 0,
    directions: int = 1,
    projected: bool = False,
    batch_first: bool = False,
) -> Any:
    """Return the module's result, or None if the call must take the usual route.

    `layers` is 0 for a cell. `weights` is in the order of torch.nn's parameters.
    """
    kernels = load("cpu")
    form = kernels.cells[cell], layers, directions, bias, projected, batch_first
    result = kernels.infer(*form, torch.get_num_threads(), x, hx, weights)
    if log.open_records and result is not None:
        for _ in range(layers or 1):
            log.note(log.Choice("recurrence_forward", "cpu", cpu.describe(x), REASON))
    return result
