"""Every op in plain torch: slow, but differentiable to any order, on any device and dtype."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrnn.calls import HALF, AllPairs, Manhattan, Pooling, Recurrence, Tensors, Weights
from fastrnn.cells.registry import NORM_EPSILON


def real_steps(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    """Return a (batch, steps) mask that is false in the padding."""
    return torch.arange(steps, device=device) < lengths.to(device).unsqueeze(1)


def poison_of(lengths: Tensor, steps: int, like: Tensor) -> Tensor:
    """Return (batch, 1): NaN for a length out of range, and 0 for the others."""
    lengths = lengths.to(like.device).unsqueeze(1)
    return torch.where((lengths < 0) | (lengths > steps), float("nan"), 0.0).to(like.dtype)


def pooling_formula(
    x: Tensor, lengths: Tensor | None, weight: Tensor, shift: Tensor, vector: Tensor
) -> tuple[Tensor, Tensor]:
    real: Tensor | None = None
    if lengths is not None:
        real = real_steps(lengths, x.size(1), x.device)
        x = x.masked_fill(~real.unsqueeze(2), 0.0)
    scores = torch.tanh(F.linear(x, weight) + shift.unsqueeze(-2)) @ vector
    if real is None or lengths is None:
        weights = scores.softmax(1)
    else:
        # An empty row keeps its scores, so that its softmax is not 0 / 0.
        weights = scores.masked_fill(~real & real[:, :1], float("-inf")).softmax(1)
        weights = weights.masked_fill(~real, 0.0) + poison_of(lengths, x.size(1), x)
    return (weights.unsqueeze(1) @ x).squeeze(1), weights


def manhattan_formula(x: Tensor, y: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    distance = (x if y is None else x - y).abs()
    if distance.dim() == 3:
        distance = distance.sum(1)
    return torch.exp(-distance) @ weight + bias


def wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


def pooling(call: Pooling) -> Tensors:
    x, weight, shift, vector = map(wide, (call.x, call.weight, call.shift, call.vector))
    return [t.to(call.x.dtype) for t in pooling_formula(x, call.lengths, weight, shift, vector)]


def manhattan(call: Manhattan) -> Tensors:
    logits = manhattan_formula(*map(wide, (call.x, call.y, call.weight, call.bias)))
    return [logits.to(call.x.dtype)]


def all_pairs(call: AllPairs) -> Tensors:
    x, y, weight, bias = map(wide, call.args)
    # A few rows at a time, since each makes differences of the size of y.
    whole = torch.compiler.is_compiling() or torch.jit.is_tracing()
    parts = [x] if whole else x.split(max(2**24 // y.numel(), 1))
    tables = [torch.exp(-(part.unsqueeze(1) - y).abs()) @ weight for part in parts]
    return [(torch.cat(tables) + bias).to(call.x.dtype)]


def _affine(value: Tensor, gain: Tensor | None, bias: Tensor | None, first: int) -> Tensor:
    """Normalise the first `first` columns and the others apart, if there is a gain; add bias."""
    if gain is not None:
        groups = value.tensor_split([first], -1) if first < value.shape[-1] else [value]
        value = torch.cat([_normalise(group) for group in groups], -1) * gain
    return value if bias is None else value + bias


def _normalise(value: Tensor) -> Tensor:
    centred = value - value.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + NORM_EPSILON).rsqrt()


def _step(
    call: Recurrence,
    w: Weights,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    mask: Tensor | None,
    real: Tensor | None,
) -> tuple[Tensor, Tensor]:
    cell, hidden = call.cell, call.hidden

    def recurrent(value: Tensor, rows: slice) -> Tensor:
        gain, bias = (None if t is None else t[rows] for t in (w.gain_hh, w.b_hh))
        product = F.linear(value if mask is None else value * mask, w.w_hh[rows])
        return _affine(product, gain, bias, cell.norm_split * hidden)

    def link(u: Tensor) -> Tensor:
        if cell.direct_gates < cell.recurrent_gates:
            return recurrent(u, slice(cell.direct_gates * hidden, None))
        return _affine(u, w.gain_c, w.bias_c, hidden)

    r = (
        recurrent(h, slice(cell.direct_gates * hidden)).split(hidden, -1)
        if cell.direct_gates
        else ()
    )
    state = h, *(c.split(hidden, -1) if cell.extra_states else ())
    v = w.gain_c.split(hidden) if cell.vectors and w.gain_c is not None else ()
    given: Any = x.split(hidden, -1), r, state, v
    if cell.traced and real is not None:  # whose derivative may be infinite on the padding
        given = [[t.where(real, 0) for t in group] for group in given]
    h, *others = cell.step(*given, link)
    if cell.traced and real is not None:
        h = h.where(real, 0)
    if others:
        c = others[0] if len(others) == 1 else torch.cat(others, -1)
    return h if w.w_hr is None else F.linear(h, w.w_hr), c


class _Grid:
    """Moves tensors between a call's own form and (steps, batch, ...)."""

    def __init__(self, call: Recurrence) -> None:
        self.call = call
        self.real: Tensor | None = None  # (steps, batch)
        if call.batch_sizes is not None:
            self.real = real_steps(call.batch_sizes, call.batch, call.x.device)
        elif call.lengths is not None:
            self.real = real_steps(call.lengths, call.steps, call.x.device).T

    def spread(self, rows: Tensor) -> Tensor:
        if self.real is None:
            return rows if self.call.is_layer else rows.unsqueeze(0)
        if self.call.batch_sizes is not None:
            rows = rows[self.real.flatten().cumsum(0).view_as(self.real) - 1]
        return rows.masked_fill(~self.real.unsqueeze(2), 0)

    def gather(self, grid: Tensor) -> Tensor:
        if self.real is None:
            return grid if self.call.is_layer else grid.squeeze(0)
        if self.call.batch_sizes is not None:
            return grid[self.real]
        return grid.masked_fill(~self.real.unsqueeze(2), 0)


def _direction(call: Recurrence, grid: _Grid, x: Tensor, reverse: int) -> list[Tensor]:
    """Return h and c at every step, then their final values."""
    w = Weights(*map(wide, call.weights[reverse]))
    h, c = (
        x.new_zeros(call.batch, size) if s is None else wide(s[reverse] if call.is_layer else s)
        for s, size in ((call.h0, call.width), (call.c0, call.c_size or call.hidden))
    )
    mask = None if call.input_mask is None else wide(call.input_mask[reverse])
    zones = None if call.zone_mask is None else grid.spread(call.zone_mask[reverse]).to(x.dtype)
    resets = None if call.resets is None else grid.spread(call.resets.unsqueeze(-1))
    split = call.cell.norm_split * call.hidden
    projected = _affine(F.linear(x, w.w_ih), w.gain_ih, w.b_ih, split).unbind(0)
    hs, cs = [], []
    for t in range(call.steps)[:: -1 if reverse else 1]:
        if resets is not None and t + reverse < call.steps:
            h, c = (s.masked_fill(resets[t + reverse], 0) for s in (h, c))
        real = None if grid.real is None else grid.real[t].unsqueeze(1)
        new_h, new_c = _step(call, w, projected[t], h, c, mask, real)
        if zones is not None or call.zoneout:
            old = call.zoneout if zones is None else zones[t, :, : call.width]
            new_h = old * h + (1 - old) * new_h
            if call.cell.extra_states:
                old = call.zoneout if zones is None else zones[t, :, call.width :]
                new_c = old * c + (1 - old) * new_c
        if real is not None:
            new_h, new_c = new_h.where(real, h), new_c.where(real, c)
        h, c = new_h, new_c
        hs.append(h)
        cs.append(c)
    return [*(torch.stack(s[::-1] if reverse else s) for s in (hs, cs)), h, c]


def recurrence(call: Recurrence) -> Tensors:
    grid = _Grid(call)
    x = grid.spread(wide(call.x))
    hs, cs, h, c = zip(*(_direction(call, grid, x, d) for d in range(call.directions)), strict=True)
    results = (
        grid.gather(torch.cat(hs, 2)) if call.is_layer else None,
        torch.stack(h) if call.is_layer else h[0],
        (torch.stack(c) if call.is_layer else c[0]) if call.cell.extra_states else None,
        grid.gather(torch.cat(cs, 2)) if call.cell_states else None,
    )
    poison = 0 if call.lengths is None else poison_of(call.lengths, call.steps, x)
    return [None if t is None else (t + poison).to(call.x.dtype) for t in results]
