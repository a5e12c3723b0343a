"""`fastrnn.backend`: which back end, if any, a call was told to use."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fastrnn import _torch_compat as compat

BACKENDS = ("cpu", "cuda", "triton", "reference")
AUTO = "auto"


@dataclass
class _Block:
    """The autograd nodes that one thread made in a block, by their numbers."""

    name: str
    thread: threading.Thread
    first: int
    end: float = math.inf


class _Thread(threading.local):
    def __init__(self) -> None:  # runs in each thread; Dynamo would read a class attribute instead
        self.name = AUTO
        self.in_backward = False  # whether the block was entered by a backward pass


thread = _Thread()
blocks: deque[_Block] = deque(maxlen=4096)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Serve this thread's calls, and their backward passes, by one back end or raise.

    `name` is "cpu", "cuda", "triton" or "reference".
    """
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(BACKENDS)}")
    before, block = (thread.name, thread.in_backward), None
    thread.name = name
    if not torch.compiler.is_dynamo_compiling():
        thread.in_backward = compat.running_node() is not None
        # A block inside a checkpointed function is entered again when that is recomputed.
        if not (thread.in_backward or compat.saved_tensors_hooked()):
            block = _Block(name, threading.current_thread(), compat.next_node_number())
            blocks.append(block)
    try:
        yield
    finally:
        thread.name, thread.in_backward = before
        if block is not None:
            block.end = compat.next_node_number()


def in_backward(node: object) -> str:
    """The back end for a call that `node` makes in a backward pass: a checkpoint's recomputation.

    It runs on any thread and at any time, so the block that counts is the one that made the node.
    """
    if thread.in_backward:
        return thread.name
    number = compat.node_number(node)
    made = (b for b in reversed(list(blocks)) if b.first <= number < b.end and b.thread.is_alive())
    return next((block.name for block in made), AUTO)
