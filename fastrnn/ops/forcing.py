"""`fastrnn.backend`: which back end, if any, a call was told to use."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastrnn import _torch_compat as compat

BACKENDS = ("cpu", "cuda", "triton", "reference")
AUTO = "auto"


@dataclass
class _Block:
    name: str
    first: int  # the numbers of the autograd nodes that were made in it; each thread counts its own
    end: float = math.inf
    inputs: set[str] = field(default_factory=set)  # the shapes of those of its calls


class _Thread(threading.local):
    def __init__(self) -> None:  # runs in each thread; Dynamo would read a class attribute instead
        self.name = AUTO
        self.block: _Block | None = None  # None in a block that a recomputation would enter again


thread = _Thread()
blocks: deque[_Block] = deque(maxlen=4096)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Serve this thread's calls, and their backward passes, by one back end or raise.

    `name` is "cpu", "cuda", "triton" or "reference".
    """
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(BACKENDS)}")
    before, block = (thread.name, thread.block), None
    tracing = torch.compiler.is_dynamo_compiling()
    if not (tracing or compat.running_node() or compat.saved_tensors_hooked()):
        blocks.append(block := _Block(name, compat.next_node_number()))
    thread.name, thread.block = name, block
    try:
        yield
    finally:
        thread.name, thread.block = before
        if block is not None:
            block.end = compat.next_node_number()


def current(x: Tensor) -> str:
    """The back end for a call on `x`, which may be a checkpoint's recomputation.

    That runs on any thread and at any time, so its block is the one that made the running node.
    """
    node, block = compat.running_node(), thread.block
    if node is None and block is not None:
        block.inputs.add(repr(x.shape))
    if node is None or (block is None and thread.name != AUTO):
        return thread.name
    number, shape = compat.node_number(node), repr(x.shape)
    made = (b for b in reversed(list(blocks)) if b.first <= number < b.end and shape in b.inputs)
    return next((block.name for block in made), AUTO)
