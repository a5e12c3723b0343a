"""Which back end serves a call."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastrnn.backends import cpu, log
from fastrnn.calls import Call
from fastrnn.calls.base import HALF

BACKENDS = ("cpu", "cuda", "triton", "reference")
AUTO = "auto"


class _Forced(threading.local):
    def __init__(self) -> None:  # runs in each thread; Dynamo would read a class attribute instead
        self.name = AUTO


forced = _Forced()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Serve this thread's calls, and their backward passes, by one back end or raise.

    `name` is "cpu", "cuda", "triton" or "reference".
    """
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(BACKENDS)}")
    previous, forced.name = forced.name, name
    try:
        yield
    finally:
        forced.name = previous


def exporting() -> bool:
    """Whether the call is being written to a file that must run without fastrnn."""
    return torch._C._is_tracing() or (
        torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    )


# What torch.compiler.assume_constant_result does, without the second that importing Dynamo takes.
exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def transforming() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def lacks_kernels(x: Tensor) -> str | None:
    """Say why no kernel of ours takes this device and dtype, if none does."""
    if not (x.is_cpu or x.is_cuda or x.is_meta):
        return f"there are no kernels for {x.device.type} tensors"
    dtype = x.dtype
    if dtype == torch.float32 or dtype in HALF or (dtype == torch.float64 and not x.is_cuda):
        return None
    return f"there are no kernels for {dtype} on {x.device.type}"


def detour(x: Tensor) -> str | None:
    """Say why a call must be made of torch's own operators, or return None for our kernels."""
    name = forced.name
    reason: str | None
    if name == "reference":
        return "it was forced"
    if transforming():
        reason = "torch.func and forward-mode derivatives need torch's own operators"
    elif exporting():
        reason = "a traced or ONNX model must run without fastrnn"
    else:
        reason = lacks_kernels(x)
    if reason is not None and name != AUTO:
        raise RuntimeError(f"the {name} back end cannot run this call: {reason}")
    return reason


def widens(name: str, x: Tensor) -> bool:
    """Whether the back end `name` takes this call in float32: the CPU's does, for 16 bits."""
    return x.dtype in HALF and x.is_cpu and name in (AUTO, "cpu")


def run(name: str, direction: str, call: Call, *buffers: object) -> None:
    """Run the forward or backward pass of a call on the back end `name`, which may be AUTO."""
    op = f"{call.name}_{direction}"
    if call.x.is_cpu and name in (AUTO, "cpu"):
        getattr(cpu, op)(call, *buffers)
        if log.open_records:
            reason = "the tensors are on the CPU" if name == AUTO else "it was forced"
            log.note(log.Choice(op, "cpu", cpu.describe(call.x), reason))
    elif name == "cpu":
        raise RuntimeError(f"the cpu back end cannot run this call: it is on {call.x.device}")
    else:
        from fastrnn.backends import gpu  # slow to import, and of no use to most CPU programs

        log.note(gpu.run(op, None if name == AUTO else name, call, *buffers))
