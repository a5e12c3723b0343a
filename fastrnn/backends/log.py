"""A record of which kernel served each call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Choice(NamedTuple):
    op: str  # such as "recurrence_forward"
    backend: str  # "cpu", "cuda" or "triton" for our kernels; else "reference" or "torch"
    kernel: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op}: {self.backend} ({self.kernel}), because {self.reason}"


# Shared by all threads, since autograd runs backward passes on threads of its own.
open_records: list[list[Choice]] = []


def note(choice: Choice) -> None:
    for choices in open_records:
        choices.append(choice)


@contextmanager
def record() -> Iterator[list[Choice]]:
    """Collect the choice made for each call in the block, backward passes included."""
    choices: list[Choice] = []
    open_records.append(choices)
    try:
        yield choices
    finally:
        open_records[:] = [other for other in open_records if other is not choices]
