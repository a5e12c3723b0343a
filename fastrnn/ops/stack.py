"""A stack of recurrent layers on the fused op, with the random masks that go with it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrnn import ops
from fastrnn.calls import Recurrence, Tensors, Weights
from fastrnn.cells import CELLS
from fastrnn.ops.masks import bernoulli, dropout_mask


class Stack(NamedTuple):
    """A checked call. The input is time-major or packed, and the states are in its order."""

    cell: str
    weights: Sequence[Sequence[Weights]]  # by layer, then by direction
    x: Tensor
    h0: Tensor | None
    c0: Tensor | None
    batch: int
    lengths: Tensor | None
    batch_sizes: Tensor | None
    resets: Tensor | None
    training: bool
    dropout: float
    recurrent_dropout: float
    weight_dropout: float
    zoneout: float
    cell_states: bool

    def layer_states(self, layer: int) -> list[Tensor | None]:
        if len(self.weights) == 1:
            return [self.h0, self.c0]
        count = len(self.weights[0])
        rows = slice(layer * count, (layer + 1) * count)
        return [None if state is None else state[rows] for state in (self.h0, self.c0)]


def run(stack: Stack) -> Tensors:
    """Return the output, h_n, c_n and the last layer's cell states, or None for those it lacks."""
    x, cell_state = stack.x, CELLS[stack.cell].cell_state
    last = len(stack.weights) - 1
    h_n, c_n = [], []
    for layer, weights in enumerate(stack.weights):
        if layer and stack.training and stack.dropout:
            x = F.dropout(x, stack.dropout)
        input_mask = zone_mask = None
        if stack.training and (stack.weight_dropout or stack.recurrent_dropout or stack.zoneout):
            weights, input_mask, zone_mask = _draw(stack, weights, x)
        x, h, c, cells = ops.recurrence(
            x,
            *stack.layer_states(layer),
            stack.lengths,
            stack.batch_sizes,
            stack.resets,
            input_mask,
            zone_mask,
            stack.cell,
            stack.batch,
            stack.zoneout,
            stack.cell_states and layer == last,
            *weights[0],
            *(weights[1] if len(weights) == 2 else ()),
        )
        h_n.append(h)
        c_n.append(c)
    if last:
        h, c = torch.cat(h_n), torch.cat(c_n) if cell_state else None
    return x, h, c if cell_state else None, cells if stack.cell_states else None


def check(stack: Stack) -> None:
    """Raise what run() would for bad input, states or packing, without running anything."""
    unused = None, None, None  # resets and masks
    weights = (t for w in stack.weights[0] for t in w)
    sequence = stack.x, *stack.layer_states(0), stack.lengths, stack.batch_sizes
    Recurrence(*sequence, *unused, stack.cell, stack.batch, 0.0, False, *weights).check_values()  # type: ignore[arg-type]


def _draw(
    stack: Stack, weights: Sequence[Weights], x: Tensor
) -> tuple[Sequence[Weights], Tensor | None, Tensor | None]:
    cell, (gate_rows, width) = CELLS[stack.cell], weights[0].w_hh.shape
    input_mask = zone_mask = None
    if stack.weight_dropout:
        weights = [
            Weights(w[0], w.w_hh * dropout_mask(w.w_hh.shape, stack.weight_dropout, w.w_hh), *w[2:])
            for w in weights
        ]
    if stack.recurrent_dropout:
        input_mask = dropout_mask((len(weights), stack.batch, width), stack.recurrent_dropout, x)
    if stack.zoneout:
        units = width + (gate_rows // cell.gates if cell.cell_state else 0)
        zone_mask = bernoulli((len(weights), *x.shape[:-1], units), stack.zoneout, x.device)
    return weights, input_mask, zone_mask
