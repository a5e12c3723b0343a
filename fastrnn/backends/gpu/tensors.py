"""Moving a call's tensors into the form that GPU kernels take, without a host synchronisation."""

import torch
from torch import Tensor


def dense(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    if tensor is None:
        return None
    return (tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)).contiguous()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a contiguous copy on the device, or the tensor itself if it is there."""
    if tensor.is_cpu and device.type == "cuda":
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        return pinned.copy_(tensor).to(device, non_blocking=True)
    return tensor.contiguous()


def rnn_tf32() -> bool:
    """Whether torch lets cuDNN's recurrent layers multiply float32 in TF32."""
    return torch._C._get_fp32_precision_getter("cuda", "rnn") == "tf32"


def matmul_tf32() -> bool:
    """The same for torch.mm."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
