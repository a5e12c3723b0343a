"""Which kernel serves a call, and why."""

from typing import Any

import torch
from torch import nn

from fastrnn.ops import log


class Explanation(list[log.Choice]):
    """One entry for each kernel call, with its `op`, `backend`, `kernel` and `reason`."""

    @property
    def backends(self) -> set[str]:
        return {choice.backend for choice in self}

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no fastrnn layer was called"

    __repr__ = __str__


def explain(module: nn.Module, *inputs: Any, **keywords: Any) -> Explanation:
    """Call `module` once, and return what served each fastrnn layer in it.

    Random generators and the module's buffers are left as they were.
    """
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    cards = {p.device.index for p in module.parameters() if p.device.type == "cuda"}
    try:
        with torch.random.fork_rng(sorted(cards)), log.record() as choices:
            module(*inputs, **keywords)
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
    return Explanation(choices)
