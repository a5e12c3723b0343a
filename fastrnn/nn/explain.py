"""Which kernel serves a call, and why."""

import sys
from traceback import walk_stack
from typing import Any

import torch
from torch import nn

from fastrnn.ops import log


class Explanation(list[log.Choice]):
    """One entry for each kernel call, with its `op`, `backend`, `kernel`, `reason` and `layer`."""

    @property
    def backends(self) -> set[str]:
        """The back ends that served the calls."""
        return {choice.backend for choice in self}

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no fastrnn layer was called"

    __repr__ = __str__


class _Named(list[log.Choice]):
    """Names each choice after the innermost of a model's modules that is running."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}

    def append(self, choice: log.Choice) -> None:
        running = (id(frame.f_locals.get("self")) for frame, _ in walk_stack(sys._getframe()))
        name = next((self.names[module] for module in running if module in self.names), "")
        super().append(choice._replace(layer=name))


def explain(module: nn.Module, *inputs: Any, **keywords: Any) -> Explanation:
    """Call `module` once, and return what served each fastrnn layer in it.

    Under `enable`, it sees torch's layers too.
    Random generators and the module's buffers are left as they were.
    """
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    cards = {p.device.index for p in module.parameters() if p.device.type == "cuda"}
    try:
        with torch.random.fork_rng(sorted(cards)), log.record(_Named(module)) as choices:
            module(*inputs, **keywords)
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
    return Explanation(choices)
