"""A float32 GEMM whose precision is an argument. torch.mm takes it from a process-wide switch."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from fastrnn.backends.gpu.triton import launch
from fastrnn.backends.gpu.triton.arithmetic import dot, read


@triton.jit
def gemm(
    a: tensor,
    b: tensor,
    out: tensor,
    rows: tensor,
    columns: tensor,
    depth: tensor,
    strides: tl.tuple,
    ADD: constexpr,
    PRECISION: constexpr,
    TILE: constexpr,
    CHUNK: constexpr,
) -> None:
    across = tl.cdiv(columns, TILE)
    row = (tl.program_id(0) // across).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    a, b = a + row * strides[0], b + column * strides[3]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, CHUNK):
        k = start + tl.arange(0, CHUNK).to(tl.int64)
        left = read(a + k[None, :] * strides[1], (row < rows) & (k[None, :] < depth))
        right = read(b + k[:, None] * strides[2], (column < columns) & (k[:, None] < depth))
        total = dot(left, right, total, PRECISION)
    out, inside = out + row * strides[4] + column, (row < rows) & (column < columns)
    if ADD:
        total += read(out, inside)
    tl.store(out, total, inside)


def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool, tf32: bool) -> None:
    """Write or add a @ b to `out`, whose rows are dense."""
    (rows, depth), columns = a.shape, b.shape[1]
    precision, tile, chunk = ("tf32", 128, 32) if tf32 else ("ieee", 64, 16)
    grid = (launch.cdiv(rows, tile) * launch.cdiv(columns, tile),)
    args = a, b, out, rows, columns, depth, (*a.stride(), *b.stride(), out.stride(0))
    launch.launch(gemm, grid, *args, add, precision, tile, chunk, num_warps=8, num_stages=3)
