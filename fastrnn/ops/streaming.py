"""Single steps of inference on the CPU, where checking a call costs several times its arithmetic.

The first call with given shapes takes the usual route, with all its checks. If that succeeds, later
ones only confirm that they look the same, and go straight to the kernel. No address is remembered.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn.backends import cpu, log, selection
from fastrnn.backends.calls import Recurrence
from fastrnn.backends.calls.base import HALF
from fastrnn.ops.fused import unobserved

_MOST_PLANS = 1024
_look = attrgetter("__class__", "shape", "dtype", "is_cpu")


class _Plan(NamedTuple):
    layers: list[cpu.RepeatedStep]
    state_shape: tuple[int, ...]
    out_shape: tuple[int, ...]  # empty for a cell
    layer_bytes: int  # of one layer's state
    memory: bool


_plans: dict[Hashable, _Plan] = {}


def applies(x: Any) -> bool:
    """Whether this is plain inference on the CPU."""
    return (
        not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        and type(x) is Tensor
        and x.is_cpu
        and not (x.is_neg() or torch._C._len_torch_dispatch_stack())
        and selection.forced.name in (selection.AUTO, "cpu")
        and not (torch._C._is_any_autocast_enabled() or torch._C._is_tracing())
        and not selection.transforming()
    )


def run(
    cell: str, layers: int, x: Tensor, hx: Any, weights: Sequence[Any], usual: Callable[[], Any]
) -> Any:
    """Return what usual() would, for one step in one direction with no option on.

    `layers` is 0 for a cell. `weights` has w_ih, w_hh and any biases, layer by layer.
    """
    states = () if hx is None else hx if type(hx) is tuple else (hx,)
    tensors = x, *states, *weights
    try:
        key = cell, layers, type(hx), len(states), torch.get_num_threads(), *map(_look, tensors)
        addresses = list(map(Tensor.data_ptr, tensors))
    except (AttributeError, RuntimeError, TypeError):  # not a tensor, or one without memory
        addresses = [0]
    if not (all(addresses) and all(map(Tensor.is_contiguous, tensors))):
        return usual()
    plan = _plans.get(key)
    if plan is None:
        result = usual()
        if unobserved(tensors) and x.dtype not in HALF:
            if len(_plans) == _MOST_PLANS:
                _plans.clear()
            _plans[key] = _learn(cell, layers, x, weights, result)
        return result

    steps, state_shape, out_shape, layer_bytes, memory = plan
    h_n = x.new_empty(*state_shape)
    c_n = x.new_empty(*state_shape) if memory else None
    out = x.new_empty(*out_shape) if layers else None
    source, first, count = addresses[0], 1 + len(states), len(weights) // len(steps)
    state = [
        addresses[1] if states else 0,
        addresses[2] if first == 3 else 0,
        h_n.data_ptr(),
        0 if c_n is None else c_n.data_ptr(),
    ]
    for step in steps[:-1]:
        step.run(source, addresses[first : first + count], state, 0)
        source, first = state[2], first + count
        state = [address and address + layer_bytes for address in state]
    steps[-1].run(source, addresses[first:], state, 0 if out is None else out.data_ptr())
    if log.open_records:
        for _ in steps:
            log.note(log.Choice("recurrence_forward", "cpu", cpu.describe(x), "it repeats a step"))
    new = (h_n, c_n) if memory else h_n
    return (out, new) if layers else new


def _learn(cell: str, layers: int, x: Tensor, weights: Sequence[Tensor], result: Any) -> _Plan:
    out, state = result if layers else (None, result)
    h_n = state[0] if isinstance(state, tuple) else state
    x, count = x.view(-1, x.shape[-1]), len(weights) // max(layers, 1)
    steps = []
    for first in range(0, len(weights), count):
        call = Recurrence(x, *[None] * 7, cell, len(x), 0.0, False, *weights[first : first + count])  # type: ignore[arg-type, call-arg]
        steps.append(cpu.RepeatedStep(call))
        x = x.new_empty(len(x), call.hidden)
    shapes = tuple(h_n.shape), () if out is None else tuple(out.shape)
    return _Plan(steps, *shapes, x.nbytes, call.cell.memory)
