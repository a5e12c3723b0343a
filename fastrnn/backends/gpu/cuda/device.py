"""What the card offers, and the way into the compiled module."""

import functools

import torch
from torch import Tensor

from fastrnn.backends import native
from fastrnn.backends.gpu.cuda.plan import Card
from fastrnn.calls import Call

module = native.load("cuda")

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


@functools.cache
def card(device: torch.device) -> Card | str:
    """Return the card's limits, or why the kernels cannot run on it."""
    if device.type != "cuda" or torch.version.hip:
        return "the tensors are not on an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the CUDA kernels need compute capability 8.0 or later"
    try:
        with torch.cuda.device(device):
            return Card(*module.limits(device.index))
    except RuntimeError as error:  # such as a driver that is older than the nvcc which built them
        return f"the CUDA kernels do not load: {error}"


def refuses_device(call: Call) -> str | None:
    found = card(call.x.device)
    if isinstance(found, str):
        return found
    return None if call.x.dtype in FORMATS else f"there are no CUDA kernels for {call.x.dtype}"


def launch(kernel: str, like: Tensor, *fields: float) -> None:
    """Run on the current stream of the device of `like`. The job's fields follow its dtype."""
    index = like.get_device()
    with torch.cuda._DeviceGuard(index):
        stream = torch._C._cuda_getCurrentRawStream(index)
        getattr(module, kernel)((index, stream, FORMATS[like.dtype], *fields))
