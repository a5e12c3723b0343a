"""A record of which kernel served each call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fastrnn.backends.native import load


class Choice(NamedTuple):
    op: str  # such as "recurrence_forward"
    backend: str  # "cpu", "cuda" or "triton" for our kernels; else "reference" or "torch"
    kernel: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op}: {self.backend} ({self.kernel}), because {self.reason}"


# Shared by all threads, since autograd runs backward passes on threads of its own.
open_records: list[list[Choice]] = []


def note(direction: str, route: Any, call: Any) -> None:
    """`direction` is "forward" or "backward". A `call` of None is a recurrence."""
    if route.backend == "cpu":
        kernel = f"{load('cpu').instruction_set()}, up to {torch.get_num_threads()} threads"
    elif route.kernel is not None:
        kernel = route.kernel.name
    elif route.backend == "torch" and call.name == "recurrence":
        kernel = f"torch.{call.cell_name}{'' if call.is_layer else '_cell'}"
    else:
        kernel = "plain torch"
    op = f"{'recurrence' if call is None else call.name}_{direction}"
    for choices in open_records:
        choices.append(Choice(op, route.backend, kernel, route.reason))


@contextmanager
def record() -> Iterator[list[Choice]]:
    """Collect the choice made for each call in the block, backward passes included."""
    choices: list[Choice] = []
    open_records.append(choices)
    try:
        yield choices
    finally:
        open_records[:] = [other for other in open_records if other is not choices]
