"""Moving a call's tensors into the form that GPU kernels take, without a host synchronisation."""

import torch
from torch import Tensor


def dense(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype or tensor.dtype).contiguous()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a contiguous copy on the device, or the tensor itself if it is there."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True).contiguous()


def matmul(a: Tensor, b: Tensor, out: Tensor | None) -> None:
    """Write a @ b to `out`, if it is wanted. Its dtype may be wider than theirs."""
    if out is not None and out.dtype == a.dtype:
        torch.mm(a, b, out=out)
    elif out is not None:
        out.copy_(a @ b)
