"""What the card offers, and the way into the compiled module."""

import functools

import torch
from torch import Tensor

from fastrnn import _torch_compat as compat
from fastrnn.backends import native
from fastrnn.backends.gpu import catalog
from fastrnn.backends.gpu.catalog import KernelError
from fastrnn.backends.gpu.cuda.plan import Limits
from fastrnn.calls import Problem

module = native.load("cuda")

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


@functools.cache
def limits(device: torch.device) -> Limits | str:
    """Return the card's limits, or why the kernels cannot run on it."""
    card, index = catalog.card(device), device.index or 0
    if card is None or torch.version.hip:
        return "the tensors are not on an NVIDIA GPU"
    try:
        with torch.cuda.device(device.index):
            if torch.cuda.is_current_stream_capturing():  # the question would join the graph
                return Limits(card.processors, card.shared_bytes)
            return Limits(*module.limits(index, compat.raw_stream(index), card.processors))
    except RuntimeError as error:  # such as a driver that is older than the nvcc which built them
        return f"the CUDA kernels do not load: {error}"


def one_binary(problem: Problem, batch: int, steps: int) -> list[str] | str:
    found = limits(problem.device)
    return found if isinstance(found, str) else [problem.op]


def launch(kernel: str, like: Tensor, *fields: float, alive: object = None) -> None:
    """Run on the current stream of the device of `like`. The job's fields follow its dtype.

    `alive` lets a deferred call hold on to memory that they point to.
    """
    index = like.get_device()
    try:
        getattr(module, kernel)((index, compat.raw_stream(index), FORMATS[like.dtype], *fields))
    except RuntimeError as error:
        raise KernelError(str(error)) from error
