"""The large GEMMs. Autocast leaves them alone, since each is in place or has an `out`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fastrnn.backends.gpu.tensors import matmul_tf32, rnn_tf32

# A smaller result leaves most of a card idle in our TF32 kernel, and is left to torch in float32.
smallest_tf32_result = 1 << 19


def matmul(a: Tensor, b: Tensor, out: Tensor | None, add: bool = False) -> None:
    """Write or add a @ b to `out`, if it is wanted. A written one may be wider than a and b."""
    if out is None:
        return
    if add:
        out.addmm_(a, b)
    elif out.dtype == a.dtype:
        torch.mm(a, b, out=out)
    elif a.is_cuda and not torch.version.hip:
        torch.mm(a, b, out.dtype, out=out)
    else:
        out.copy_(torch.mm(a, b, out=a.new_empty(out.shape)))


def rnn_matmul(a: Tensor, b: Tensor, out: Tensor | None, add: bool = False) -> None:
    """Like matmul, but float32 follows the TF32 switch of cuDNN's recurrent layers.

    torch.mm has another switch, which is shared by all threads and so cannot be borrowed.
    """
    if out is None or a.dtype != torch.float32 or not a.is_cuda or torch.version.hip:
        return matmul(a, b, out, add)
    tf32 = rnn_tf32()
    if tf32 == matmul_tf32() or (tf32 and out.numel() < smallest_tf32_result):
        return matmul(a, b, out, add)
    kernel = _triton_matmul()
    if kernel is not None:
        kernel(a, b, out, add, tf32)
    elif tf32:
        matmul(a, b, out, add)
    else:
        (out.add_ if add else out.copy_)(a.double() @ b.double())


@functools.cache
def _triton_matmul() -> Callable[[Tensor, Tensor, Tensor, bool, bool], None] | None:
    try:
        from fastrnn.backends.gpu.triton.matmul import matmul
    except ImportError:
        return None
    return matmul
