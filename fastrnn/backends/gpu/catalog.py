"""The card, the back ends that load here, and the kernels that each lists in KERNELS."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import distributed

from fastrnn.calls import Problem

BACKENDS = ("cuda", "triton")
FREE_PROCESSORS = "FASTRNN_FREE_SMS"


class KernelError(RuntimeError):
    """A kernel could not be compiled or launched."""


class Kernel(NamedTuple):
    """One way to run an op. All share the layout of `saved`, so the two passes may differ."""

    backend: str
    name: str
    op: str  # a Call's name
    # (problem, batch, steps) -> a name for each piece of machine code that would run, or why none
    binaries: Callable[[Problem, int, int], list[str] | str]
    forward: Callable[..., None]  # as fastrnn.calls describes them
    backward: Callable[..., None]
    tier: int = 0  # it is tried only where no kernel of a lower tier is left


dropped: dict[Kernel, str] = {}  # kernels that failed in this process, and how


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    processors: int  # that our kernels may fill
    shared_bytes: int  # the most that one block may use


@functools.cache  # so that plans and findings last for the process
def card(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    shared = getattr(found, "shared_memory_per_block_optin", 65536)  # ROCm has none
    processors = found.multi_processor_count
    processors -= min(left_free(), processors // 4)
    return Card(found.name, (found.major, found.minor), processors, shared)


@functools.cache
def left_free() -> int:
    """The multiprocessors to leave to NCCL, whose kernels a full grid would wait for."""
    if given := os.environ.get(FREE_PROCESSORS):
        return max(int(given), 0)
    if not (distributed.is_available() and distributed.is_initialized()):
        return 0
    if distributed.get_world_size() == 1 or distributed.get_backend() == "gloo":
        return 0
    given = os.environ.get("NCCL_MAX_CTAS") or os.environ.get("NCCL_MAX_NCHANNELS")
    return int(given) if given and int(given) > 0 else 32


@functools.cache
def load(backend: str) -> list[Kernel] | str:
    """Return a back end's kernels, in its order of preference, or why it does not load."""
    try:
        return list(importlib.import_module(f"{__package__}.{backend}").KERNELS)
    except Exception as error:  # one broken back end must leave the other usable
        return str(error) if isinstance(error, ImportError) else repr(error)


def offers(backend: str, problem: Problem, batch: int, steps: int) -> tuple[Any, list[str]]:
    """Return the kernels that take a call, with their binaries, and why the others do not."""
    kernels = load(backend)
    if isinstance(kernels, str):
        return {}, [kernels]
    answers = {k: k.binaries(problem, batch, steps) for k in kernels if k.op == problem.op}
    takers = {k: answer for k, answer in answers.items() if not isinstance(answer, str)}
    return takers, [answer for answer in answers.values() if isinstance(answer, str)]
