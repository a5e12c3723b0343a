"""Random masks, drawn from torch's generator."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor


def bernoulli(shape: Sequence[int], rate: float, device: torch.device) -> Tensor:
    """Return a bool tensor that is true at `rate`, which the CPU rounds to a multiple of 2**-16.

    torch's CPU generator is serial and slow, so each 64 bits that it draws serve four elements.
    """
    threshold = round(rate * 2**16) - 2**15
    if device.type != "cpu" or torch.compiler.is_compiling() or not -(2**15) < threshold < 2**15:
        return torch.rand(shape, device=device, dtype=torch.float32) < rate
    count = prod(shape)
    bits = torch.empty((count + 3) // 4, dtype=torch.int64, device=device).random_(-(2**63), None)
    return (bits.view(torch.int16)[:count] < threshold).view(shape)


def dropout_mask(shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
    """Return 0 at `rate` and 1 / (1 - rate) elsewhere, with the dtype and device of `like`."""
    kept = bernoulli(shape, 1 - rate, like.device).view(torch.uint8)  # converts faster than bool
    return kept.to(like.dtype).mul_(1 / (1 - rate) if rate < 1 else 0)
