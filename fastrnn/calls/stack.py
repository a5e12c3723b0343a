"""The weights, and a call of several layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastrnn.calls.base import Tensors
from fastrnn.cells.registry import Cell


class Weights(NamedTuple):
    """The parameters of one direction of one layer, in torch's shapes and gate order."""

    w_ih: Tensor  # (gates * hidden, input)
    w_hh: Tensor  # (recurrent_gates * hidden, width)
    b_ih: Tensor | None = None  # (gates * hidden,); added after layer norm, as is b_hh
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None  # (width, hidden): the LSTM's projection
    gain_ih: Tensor | None = None  # (gates * hidden,): layer norm of W_ih x
    gain_hh: Tensor | None = None  # (gates * hidden,): layer norm of W_hh h
    gain_c: Tensor | None = (
        None  # (hidden,): layer norm of the cell state; or a user's vectors, flat
    )
    bias_c: Tensor | None = None


SLOTS = len(Weights._fields)


def group_weights(
    flat: Sequence[Any], layers: int, directions: int, bias: bool, projected: bool
) -> list[list[Weights]]:
    """Arrange torch.nn's list of parameters by layer, then by direction."""
    count = len(flat) // (layers * directions)
    grouped: list[list[Weights]] = []
    for i in range(layers * directions):
        own = flat[i * count : (i + 1) * count]
        if projected and not bias:
            own = own[0], own[1], None, None, own[2]
        if i % directions == 0:
            grouped.append([])
        grouped[-1].append(Weights(*own))
    return grouped


def parameter_slots(cell: Cell, bias: bool, projected: bool) -> tuple[int, ...]:
    """The slots that a module's parameters fill, in their order."""
    recurrent = cell.recurrent_gates
    has = True, recurrent, bias, bias and recurrent, projected, False, False, cell.vectors
    return tuple(slot for slot, present in enumerate(has) if present)


def place_weights(slots: Sequence[int], parameters: Sequence[Tensor], width: int) -> Weights:
    fields: list[Any] = [None] * SLOTS
    for slot, parameter in zip(slots, parameters, strict=True):
        fields[slot] = parameter.flatten() if slot == 7 else parameter
    if fields[1] is None:
        fields[1] = fields[0].new_empty(0, width)
    return Weights(*fields)


def with_all_biases(weights: Sequence[Weights], dtype: Any = None) -> list[Weights]:
    """Put zeros in the place of missing biases, for kernels that take all of them or none."""
    return [
        w._replace(
            b_ih=w.w_ih.new_zeros(len(w.w_ih), dtype=dtype) if w.b_ih is None else w.b_ih,
            b_hh=w.w_hh.new_zeros(len(w.w_hh), dtype=dtype) if w.b_hh is None else w.b_hh,
        )
        for w in weights
    ]


class Stack(NamedTuple):
    """The input is time-major or packed, and the states are in its order."""

    cell: str
    weights: Sequence[Sequence[Weights]]  # by layer, then by direction
    x: Tensor
    h0: Tensor | None
    c0: Tensor | None
    batch: int
    lengths: Tensor | None = None
    batch_sizes: Tensor | None = None
    resets: Tensor | None = None
    cell_states: bool = False
    zoneout: float = 0.0
    expects_backward: bool = True
    training: bool = False  # whether zoneout draws masks; without it the rates below are zero
    dropout: float = 0.0  # zero for a single layer
    recurrent_dropout: float = 0.0
    weight_dropout: float = 0.0

    def tensors(self) -> Tensors:
        """The arguments that can have gradients."""
        found = [self.x, self.h0, self.c0]
        for layer in self.weights:
            for weights in layer:
                found += weights
        return found

    @classmethod
    def of(
        cls, cell: str, tensors: Any, layers: int, directions: int, batch: int, batch_sizes: Any
    ) -> "Stack":
        """Make a stack without options or lengths from what `tensors` returns."""
        rows = (Weights(*tensors[i : i + SLOTS]) for i in range(3, len(tensors), SLOTS))
        weights = [[next(rows) for _ in range(directions)] for _ in range(layers)]
        return cls(cell, weights, tensors[0], tensors[1], tensors[2], batch, None, batch_sizes)
