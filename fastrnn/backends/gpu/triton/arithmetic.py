"""Arithmetic that needs no vendor's library."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fastrnn.backends.gpu.triton.launch import INTERPRETED

_WIDEN = constexpr(INTERPRETED)  # the interpreter cannot multiply bfloat16


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: tensor) -> tensor:
    square = x * x  # near zero the exponential cancels, and the series is exact to float32
    series = x + x * square * (square * (2 / 15 - square * (17 / 315)) - 1 / 3)
    return tl.where(square < 0.02, series, 2.0 / (1.0 + tl.exp(-2.0 * x)) - 1.0)


@triton.jit
def dot(a: tensor, b: tensor, total: tensor, PRECISION: constexpr) -> tensor:
    if _WIDEN:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def read(pointers: tensor, mask: tensor) -> tensor:
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def clamp_length(length: tensor, steps: tensor) -> tl.tuple:
    """Return a safe length, and what to add to its results: NaN if it was out of range, or 0."""
    safe = tl.minimum(tl.maximum(length, 0), steps)
    return safe.to(tl.int32), tl.where(safe == length, 0.0, float("nan"))


@triton.jit
def when(scalar: tensor, mask: tensor) -> tensor:
    """scalar & mask, which the interpreter gets wrong if the scalar is a comparison."""
    return tl.where(scalar, mask, False)


@triton.jit
def zeros(ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    return tl.zeros((ROWS, COLUMNS), tl.float32)
