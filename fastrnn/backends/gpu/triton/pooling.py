"""Attention pooling: each pass is a kernel over tiles of steps and one over tiles of features."""

from functools import partial

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fastrnn.backends.gpu import pooling as driver
from fastrnn.backends.gpu.catalog import Kernel
from fastrnn.backends.gpu.triton import launch
from fastrnn.backends.gpu.triton.arithmetic import clamp_length, read, tanh, when

STEPS = constexpr(16)  # in a tile
FEATURES = constexpr(128)
# `kept` is the copy of the weights in `saved`, whose alignment varies with the steps.
_with_kept = triton.jit(do_not_specialize=["steps"], do_not_specialize_on_alignment=["kept"])


@triton.jit
def _place(lengths: tensor, steps: tensor, tiles: tensor) -> tl.tuple:
    """Return this program's sequence and tile, and the sequence's length and poison."""
    b = (tl.program_id(0) // tiles).to(tl.int64)
    given = steps
    if lengths is not None:
        given = tl.load(lengths + b)
    length, poison = clamp_length(given, steps)
    return b, tl.program_id(0) % tiles, length, poison


@triton.jit(do_not_specialize=["steps"])
def score(job: tl.tuple, scores: tensor, steps: tensor, UNITS: constexpr) -> None:
    b, tile, length, _ = _place(job.lengths, steps, tl.cdiv(steps, STEPS))
    t = tile * STEPS + tl.arange(0, STEPS)[:, None]
    total = tl.zeros((STEPS, FEATURES), tl.float32)
    for start in range(0, UNITS, FEATURES):
        unit = start + tl.arange(0, FEATURES)[None, :]
        at, real = job.saved + (b * steps + t) * UNITS + unit, (t < length) & (unit < UNITS)
        hidden = read(at, real) + read(job.shift + b * UNITS + unit, unit < UNITS)
        hidden = tl.where(real, tanh(hidden), 0.0)
        total += hidden * read(job.vector + unit, unit < UNITS)
        tl.debug_barrier()  # the store is in place, and another thread may read the same element
        tl.store(at, hidden, (t < steps) & (unit < UNITS))
    tl.store(scores + b * steps + t, tl.sum(total, 1, keep_dims=True), t < steps)


@_with_kept
def pool(job: tl.tuple, scores: tensor, kept: tensor, steps: tensor, DIM: constexpr) -> None:
    b, tile, length, poison = _place(job.lengths, steps, tl.cdiv(DIM, FEATURES))
    top, total = float("-inf"), 0.0
    for start in range(0, length, FEATURES):
        at = start + tl.arange(0, FEATURES)
        values = tl.load(scores + b * steps + at, at < length, float("-inf"))
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    feature = tile * FEATURES + tl.arange(0, FEATURES)[None, :]
    pooled = tl.zeros((STEPS, FEATURES), tl.float32)
    for start in range(0, tl.where(tile == 0, steps, length), STEPS):  # tile 0 writes the weights
        t = start + tl.arange(0, STEPS)[:, None]
        row, real = b * steps + t, t < length
        weight = tl.where(real, tl.exp(read(scores + row, real) - top) / total, 0.0)
        pooled += weight * read(job.x + row * DIM + feature, real & (feature < DIM))
        tl.store(job.weights + row, weight + poison, when(tile == 0, t < steps))
        tl.store(kept + row, weight + poison, when(tile == 0, t < steps))
    result = tl.sum(pooled, 0, keep_dims=True) + poison
    tl.store(job.pooled + b * DIM + feature, result, feature < DIM)


@_with_kept
def pool_grad(job: tl.tuple, grads: tensor, kept: tensor, steps: tensor, DIM: constexpr) -> None:
    """Write d_x, and to `grads` the whole gradient of each weight."""
    b, tile, length, _ = _place(job.lengths, steps, tl.cdiv(steps, STEPS))
    t = tile * STEPS + tl.arange(0, STEPS)[:, None]
    row, real = b * steps + t, t < length
    weight = read(kept + row, real)
    total = tl.zeros((STEPS, FEATURES), tl.float32)
    for start in range(0, DIM, FEATURES):
        feature = start + tl.arange(0, FEATURES)[None, :]
        at, inside = row * DIM + feature, feature < DIM
        d_pooled = read(job.d_pooled + b * DIM + feature, inside)
        total += read(job.x + at, real & inside) * d_pooled
        tl.store(job.d_x + at, tl.where(real, weight * d_pooled, 0.0), (t < steps) & inside)
    grad = tl.sum(total, 1, keep_dims=True) + read(job.d_weights + row, real)
    tl.store(grads + row, grad, real)


@_with_kept
def score_grad(job: tl.tuple, grads: tensor, kept: tensor, steps: tensor, UNITS: constexpr) -> None:
    tiles = tl.cdiv(UNITS, FEATURES)
    b, tile, length, _ = _place(job.lengths, steps, tiles)
    mean, total = 0.0, 0.0
    for start in range(0, length, FEATURES):
        at = start + tl.arange(0, FEATURES)
        weights = read(kept + b * steps + at, at < length)
        mean += tl.sum(weights * read(grads + b * steps + at, at < length))
        total += tl.sum(weights)
    mean /= tl.where(length > 0, total, 1.0)  # rounded weights do not quite add up to 1
    unit = tile * FEATURES + tl.arange(0, FEATURES)[None, :]
    inside = unit < UNITS
    vector = read(job.vector + unit, inside)
    d_shift = tl.zeros((STEPS, FEATURES), tl.float32)
    d_vector = tl.zeros((STEPS, FEATURES), tl.float32)
    for start in range(0, steps, STEPS):
        t = start + tl.arange(0, STEPS)[:, None]
        row, real = b * steps + t, t < length
        d_score = tl.where(real, read(kept + row, real) * (read(grads + row, real) - mean), 0.0)
        hidden = read(job.saved + row * UNITS + unit, real & inside)
        d_hidden = d_score * vector * (1 - hidden * hidden)
        tl.store(job.d_hidden + row * UNITS + unit, d_hidden, (t < steps) & inside)
        d_shift += d_hidden
        d_vector += d_score * hidden
    sums, batch = job.d_sums + b * UNITS + unit, (tl.num_programs(0) // tiles).to(tl.int64)
    tl.store(sums, tl.sum(d_shift, 0, keep_dims=True), inside)
    tl.store(sums + batch * UNITS, tl.sum(d_vector, 0, keep_dims=True), inside)


def _forward(job: driver.Forward) -> None:
    (batch, steps, dim), units = job.x.shape, job.vector.shape[0]
    scores = job.x.new_empty(batch * steps, dtype=torch.float32)
    kept = job.saved[batch * steps * units :]
    index, tiles = job.x.get_device(), launch.cdiv(dim, FEATURES.value)
    launch.launch(score, batch * launch.cdiv(steps, STEPS.value), index, job, scores, steps, units)
    launch.launch(pool, batch * tiles, index, job, scores, kept, steps, dim)


def _backward(job: driver.Backward) -> None:
    (batch, steps, dim), units = job.x.shape, job.vector.shape[0]
    # Zeros in the place of a missing gradient keep this to one binary.
    if job.d_pooled is None:
        job = job._replace(d_pooled=job.x.new_zeros(batch, dim))
    if job.d_weights is None:
        job = job._replace(d_weights=job.x.new_zeros(batch, steps))
    grads = job.x.new_empty(batch * steps, dtype=torch.float32)
    args = job.x.get_device(), job, grads, job.saved[batch * steps * units :], steps
    launch.launch(pool_grad, batch * launch.cdiv(steps, STEPS.value), *args, dim)
    launch.launch(score_grad, batch * launch.cdiv(units, FEATURES.value), *args, units)


KERNEL = Kernel(
    "triton",
    "tiled",
    "pooling",
    launch.one_binary,
    partial(driver.forward, _forward),
    partial(driver.backward, _backward),
)
