"""The large GEMMs.

On NVIDIA cards they go to cuBLAS on torch's handle and stream. torch.mm takes its precision from
switches that all threads share and that cuDNN's layers ignore, so it cannot match those layers.
"""

import ctypes
import functools
from ctypes import c_int, c_longlong, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastrnn import _torch_compat as compat
from fastrnn.backends.gpu.catalog import KernelError

# From cublas_api.h and library_types.h.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_FLOAT32, _FLOAT32_PEDANTIC, _TF32 = 68, 69, 77
_DEFAULT_ALGORITHM = -1
_ZERO, _ONE = (ctypes.pointer(ctypes.c_float(value)) for value in (0, 1))


def matmul(a: Tensor, b: Tensor, out: Tensor | None, tf32: bool, add: bool = False) -> None:
    """Write or add a @ b to `out`, if it is wanted. Its rows are dense, and it may be float32.

    All three are matrices, or all are batches of them.
    """
    if out is None:
        return
    if not (a.is_cuda and a.data_ptr() and b.data_ptr()) or torch.version.hip:
        if out.dtype != a.dtype:
            a, b = a.to(out.dtype), b.to(out.dtype)
        # In place, so that autocast leaves it alone.
        (out.addmm_ if out.dim() == 2 else out.baddbmm_)(a, b, beta=add)
        return
    # cuBLAS reads by columns, so it is asked for out.T = b.T @ a.T.
    transposed, alive, operands, batched = [], [], list[int](), out.dim() == 3
    for factor in (b, a):
        (rows, columns), (down, across) = factor.shape[-2:], factor.stride()[-2:]
        by_columns = down == 1 and across >= rows
        if not by_columns and not (across == 1 and down >= columns):
            factor, down = factor.contiguous(), columns
            alive.append(factor)
        transposed.append(by_columns)
        operands += factor.data_ptr(), _TYPES[factor.dtype], across if by_columns else down
        operands += factor.stride()[:batched]
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    precision = _TF32 if tf32 else _FLOAT32
    if not tf32 and a.dtype == torch.float32 and compat.tf32_allowed("matmul"):
        precision = _FLOAT32_PEDANTIC  # torch has set its handle to TF32
    status = _gemm(batched)(
        *(compat.blas_handle(), *transposed, columns, rows, depth, _ONE, *operands),
        *(_ONE if add else _ZERO, out.data_ptr(), _TYPES[out.dtype], max(out.stride(-2), columns)),
        *(*out.stride()[:batched], *out.shape[:batched], precision, _DEFAULT_ALGORITHM),
    )
    if status:
        raise KernelError(f"cuBLAS failed with status {status}")


@functools.cache
def _gemm(batched: bool) -> Any:
    """cublasGemmEx or its strided form, from the library that torch has loaded."""
    library = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
    function = library.cublasGemmStridedBatchedEx if batched else library.cublasGemmEx
    matrix: Any = c_void_p, c_int, c_int, *[c_longlong] * batched
    scaled: Any = c_void_p, *matrix  # alpha and A, or beta and C
    function.argtypes = c_void_p, *[c_int] * 5, *scaled, *matrix, *scaled, *[c_int] * (2 + batched)
    return function
