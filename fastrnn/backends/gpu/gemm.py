"""The large GEMMs.

On NVIDIA cards they go to cuBLAS on torch's handle and stream. torch.mm takes its precision from
switches that all threads share and that cuDNN's layers ignore, so it cannot match those layers.
"""

import ctypes
import functools
from ctypes import c_int, c_void_p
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
    """Write or add a @ b to `out`, if it is wanted. Its rows are dense, and it may be float32."""
    if out is None:
        return
    if not (a.is_cuda and a.data_ptr() and b.data_ptr()) or torch.version.hip:
        if out.dtype != a.dtype:
            a, b = a.to(out.dtype), b.to(out.dtype)
        out.addmm_(a, b, beta=add)  # in place, so that autocast leaves it alone
        return
    # cuBLAS reads by columns, so it is asked for out.T = b.T @ a.T.
    transposed, alive, operands = [], [], list[int]()
    for factor in (b, a):
        (rows, columns), (down, across) = factor.shape, factor.stride()
        by_columns = down == 1 and across >= rows
        if not by_columns and not (across == 1 and down >= columns):
            factor, down = factor.contiguous(), columns
            alive.append(factor)
        transposed.append(by_columns)
        operands += factor.data_ptr(), _TYPES[factor.dtype], across if by_columns else down
    (rows, depth), columns = a.shape, b.shape[1]
    precision = _TF32 if tf32 else _FLOAT32
    if not tf32 and a.dtype == torch.float32 and compat.tf32_allowed("matmul"):
        precision = _FLOAT32_PEDANTIC  # torch has set its handle to TF32
    status = _gemm()(
        *(compat.blas_handle(), *transposed, columns, rows, depth, _ONE, *operands),
        *(_ONE if add else _ZERO, out.data_ptr(), _TYPES[out.dtype], max(out.stride(0), columns)),
        *(precision, _DEFAULT_ALGORITHM),
    )
    if status:
        raise KernelError(f"cuBLAS failed with status {status}")


@functools.cache
def _gemm() -> Any:
    """cublasGemmEx, from the library that torch has loaded."""
    major = str(torch.version.cuda).partition(".")[0]
    function, matrix = ctypes.CDLL(f"libcublas.so.{major}").cublasGemmEx, (c_void_p, c_int, c_int)
    scaled = c_void_p, *matrix  # alpha and A, or beta and C
    function.argtypes = c_void_p, *[c_int] * 5, *scaled, *matrix, *scaled, c_int, c_int
    return function
