"""`fastrnn.backend`: which back end, if any, a call was told to use."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastrnn import _torch_compat as compat

BACKENDS = ("cpu", "cuda", "triton", "reference")
AUTO = "auto"


@dataclass
class _Block:
    name: str
    node: object  # the autograd node that was running when it began, if any
    hook: object  # likewise, a checkpoint's
    grad: bool
    first: int  # the numbers of the autograd nodes that were made in it; each thread counts its own
    end: float = math.inf
    # The shapes of its calls in checkpoints, for as long as something may recompute those.
    regions: WeakKeyDictionary[object, set[str]] = field(default_factory=WeakKeyDictionary)


class _Thread(threading.local):
    def __init__(self) -> None:  # runs in each thread; Dynamo would read a class attribute instead
        self.name = AUTO
        self.block: _Block | None = None


thread = _Thread()
blocks: deque[_Block] = deque(maxlen=4096)  # those that have had a checkpoint inside


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Serve this thread's calls, and their backward passes, by one back end or raise.

    `name` is "cpu", "cuda", "triton" or "reference".
    """
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(BACKENDS)}")
    before, block = (thread.name, thread.block), None
    if not torch.compiler.is_dynamo_compiling():
        around = compat.running_node(), compat.unpack_hook(), torch.is_grad_enabled()
        block = _Block(name, *around, compat.next_node_number())
    thread.name, thread.block = name, block
    try:
        yield
    finally:
        thread.name, thread.block = before
        if block is not None:
            block.end, block.node, block.hook = compat.next_node_number(), None, None


def current(x: Tensor) -> str:
    """The back end for a call on `x`, which may be a checkpoint's recomputation.

    That runs on any thread and at any time, so its block is the one that made the running node.
    """
    node, hook, block = compat.running_node(), compat.unpack_hook(), thread.block
    if block is not None and block.node is node:
        reentrant = block.grad and not torch.is_grad_enabled()
        if reentrant or isinstance(hook, FunctionType) and hook is not block.hook:
            if not block.regions:
                blocks.append(block)
            owner = threading.current_thread() if reentrant else hook
            block.regions.setdefault(owner, set()).add(repr(x.shape))
        return thread.name
    if node is None or (hook is None and "Checkpoint" not in node.name()):
        return thread.name
    number, shape = compat.node_number(node), repr(x.shape)
    for block in reversed(list(blocks)):
        if block.first <= number < block.end and any(shape in s for s in block.regions.values()):
            return block.name
    return AUTO
