"""Moving a call's tensors into the form that GPU kernels take, without a host synchronisation."""

from typing import Any

import torch
from torch import Tensor


def dense(*tensors: Tensor | None) -> list[Any]:
    """Make each contiguous, and start it on 16 bytes: threads move that many at once."""
    ready = list(tensors)
    for i, tensor in enumerate(tensors):
        if tensor is not None and (tensor.data_ptr() % 16 or not tensor.is_contiguous()):
            ready[i] = tensor.clone(memory_format=torch.contiguous_format)
    return ready


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy on the device, or the tensor itself if it is there."""
    if tensor.is_cpu and device.type == "cuda":
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor).to(device, non_blocking=True)
    return tensor
