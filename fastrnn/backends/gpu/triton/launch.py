"""The one place where Triton kernels are launched, on a card or in the interpreter."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from fastrnn.calls import Call
from fastrnn.calls.base import HALF

INTERPRETED = bool(triton.knobs.runtime.interpret)


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # the most that one program may use


# The interpreter has no limits, and is fastest on few, large programs.
INTERPRETER = Card(132, 1 << 30)


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    limits = torch.cuda.get_device_properties(device)
    shared = getattr(limits, "shared_memory_per_block_optin", 65536)
    return Card(limits.multi_processor_count, shared)


def refuses(call: Call) -> str | None:
    if not call.x.is_cuda and not INTERPRETED:
        return "Triton takes CPU tensors only in its interpreter (TRITON_INTERPRET=1)"
    if call.x.dtype != torch.float32 and call.x.dtype not in HALF:
        return f"there are no Triton kernels for {call.x.dtype}"
    return None


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def block(size: int, low: int = 16, high: int = 1 << 30) -> int:
    """The power of two that covers `size`, within bounds."""
    return min(max(1 << (size - 1).bit_length(), low), high)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run on the current device and stream."""
    options["enable_fp_fusion"] = True  # the default changes in Triton 3.10
    if INTERPRETED:
        with np.errstate(all="ignore"):  # masked lanes may overflow, as they do on a card
            kernel[grid](*args, **options)
    else:
        kernel[grid](*args, **options)
