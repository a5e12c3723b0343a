"""The reference behind the back ends' interface, for when no design is left."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from fastrnn.backends import reference
from fastrnn.backends.gpu.kinds import arguments
from fastrnn.backends.gradients import differentiate
from fastrnn.calls import Call, Tensors


def forward(call: Call, outputs: Tensors) -> None:
    """Leaves no values in `saved`, so the backward pass must come here too."""
    with torch.no_grad(), torch.autocast(call.x.device.type, enabled=False):
        for output, result in zip(outputs, getattr(reference, call.name)(call), strict=False):
            if output is not None:
                output.copy_(result)
    if outputs[-1] is not None:
        outputs[-1].zero_()


def backward(call: Call, _: Tensor | None, d_outputs: Tensors, d_inputs: Tensors) -> None:
    args = arguments(call)
    needs = [i < len(d_inputs) and d_inputs[i] is not None for i in range(len(args))]
    with _recording(), torch.autocast(call.x.device.type, enabled=False):
        for i, arg in enumerate(args):
            if isinstance(arg, Tensor):
                args[i] = arg.detach().requires_grad_(needs[i])
        results = getattr(reference, call.name)(type(call)(*args))
        with torch.no_grad():
            grads = differentiate(results, d_outputs, args, needs)
    for target, grad in zip(d_inputs, grads, strict=False):
        if target is not None:
            target.zero_() if grad is None else target.copy_(grad)


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Turn autograd on, even inside an operator, where the dispatcher has excluded it."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        torch.enable_grad(),
        guard(keys.AutogradFunctionality, False),
        guard(keys.ADInplaceOrView, False),
    ):
        yield
