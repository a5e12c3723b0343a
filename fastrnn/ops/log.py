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
    layer: str = ""  # its name in the model, where `explain` knows it

    def __str__(self) -> str:
        where = f"{self.layer}: " if self.layer else ""
        return f"{where}{self.op}: {self.backend} ({self.kernel}), because {self.reason}"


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


def decline(operator: str, reason: str) -> None:
    for choices in open_records:
        choices.append(Choice("recurrence_forward", "torch", f"aten.{operator}", reason))


@contextmanager
def record(into: list[Choice] | None = None) -> Iterator[list[Choice]]:
    """Collect the choice made for each call in the block, backward passes included."""
    choices = [] if into is None else into
    open_records.append(choices)
    try:
        yield choices
    finally:
        open_records[:] = [other for other in open_records if other is not choices]
