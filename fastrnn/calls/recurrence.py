"""One recurrent layer, in one or both directions."""

from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn.calls.base import Call, Tensors
from fastrnn.cells import CELLS


class Weights(NamedTuple):
    """The parameters of one direction of one layer, in torch's shapes and gate order."""

    w_ih: Tensor  # (gates * hidden, input)
    w_hh: Tensor  # (gates * hidden, width)
    b_ih: Tensor | None = None  # (gates * hidden,); added after layer norm, as is b_hh
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None  # (width, hidden): the LSTM's projection
    gain_ih: Tensor | None = None  # (gates * hidden,): layer norm of W_ih x
    gain_hh: Tensor | None = None  # (gates * hidden,): layer norm of W_hh h
    gain_c: Tensor | None = None  # (hidden,): layer norm of the cell state
    bias_c: Tensor | None = None


SLOTS = len(Weights._fields)
_NONES = (None,) * SLOTS


class SavedLayout(NamedTuple):
    """Where each part starts in a row of `saved`. A part that a call lacks takes no room.

    The cell's `keep` values come first, as (keeps, hidden).
    """

    h: int  # (width,): the previous h, after a reset and before the input mask
    u: int  # (hidden,): the link's result, if it is a GEMM or a norm
    x_hat: int  # (gates * hidden,): W_ih x normalised, before the gain
    r_hat: int  # (gates * hidden,): the same for W_hh, the link's block included
    u_hat: int  # (hidden,): the same for the cell state
    scales: int  # 1 / deviation: x's groups, r's groups, then the cell state's
    size: int


class Recurrence(Call):
    """`x` comes in one of three forms, whose leading dimensions are the call's `lead`.

    padded  (steps, batch, input), with optional `lengths`; states are (directions, batch, ...)
    packed  (rows, input), with `batch_sizes` on the host; states as for padded input
    a step  (batch, input); states are (batch, ...), and there is no `out`

    resets      bool (*lead): zero the state before this step; in reverse, after it, unless it is
                the first
    input_mask  (directions, batch, width): scales h, and the link's input, before W_hh only
    zone_mask   bool (directions, *lead, width [+ hidden]): where h [and then c] keeps its old
                value; without it, `zoneout` is the share of the old value in every unit

    The outputs are out (*lead, directions * width), h_n, c_n, cells (*lead, directions * hidden)
    and saved (directions, rows, layout.size). Past a row's length, out and cells are zero.
    """

    name = "recurrence"
    schema = ", ".join(
        [
            "Tensor x, Tensor? h0, Tensor? c0, Tensor? lengths, Tensor? batch_sizes",
            "Tensor? resets, Tensor? input_mask, Tensor? zone_mask",
            "str cell, SymInt batch, float zoneout, bool cell_states",
            *(f"Tensor? {slot}{end}=None" for end in ("", "_reverse") for slot in Weights._fields),
        ]
    )
    results, constants = 4, (8, 12)
    first_weight = 12  # its position among the arguments

    def __init__(
        self,
        x: Tensor,
        h0: Tensor | None,
        c0: Tensor | None,
        lengths: Tensor | None,
        batch_sizes: Tensor | None,
        resets: Tensor | None,
        input_mask: Tensor | None,
        zone_mask: Tensor | None,
        cell: str,
        batch: int,
        zoneout: float,
        cell_states: bool,
        *weights: Tensor | None,
    ) -> None:
        self.x, self.h0, self.c0, self.batch_sizes = x, h0, c0, batch_sizes
        self.resets, self.input_mask, self.zone_mask = resets, input_mask, zone_mask
        self.cell_name, self.cell = cell, CELLS[cell]
        self.batch, self.zoneout, self.cell_states = batch, zoneout, cell_states
        self.directions = 2 if len(weights) > SLOTS and weights[SLOTS] is not None else 1
        self.weights = self.by_direction(weights)
        self._read_input(lengths)
        self._read_weights()
        if h0 is not None:
            self.expect("hidden", h0, (*self.state_lead, self.width))
        if c0 is not None:
            self.expect("cell state", c0, (*self.state_lead, self.hidden))
        if resets is not None:
            self.expect("resets", resets, self.lead, torch.bool)
        if input_mask is not None:
            self.expect("input_mask", input_mask, (self.directions, batch, self.width))
        if zone_mask is not None:
            units = self.width + self.hidden * int(self.cell.cell_state)
            self.expect("zone_mask", zone_mask, (self.directions, *self.lead, units), torch.bool)
        if not self.cell.cell_state and (cell_states or self.projected or c0 is not None):
            raise ValueError(f"a {cell} has no cell state and no projection")

    def by_direction(self, weights: Tensors) -> list[Weights]:
        """Group the op's weight arguments, or their gradients."""
        if self.directions == 1:
            return [Weights(*weights[:SLOTS])]  # type: ignore[arg-type]
        return [Weights(*weights[:SLOTS]), Weights(*weights[SLOTS:])]  # type: ignore[arg-type]

    def _read_input(self, lengths: Tensor | None) -> None:
        shape, batch_sizes = tuple(self.x.shape), self.batch_sizes
        self.lead, self.input_size = shape[:-1], shape[-1]
        self.single_step = len(shape) == 2 and batch_sizes is None
        if batch_sizes is not None:
            if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64 or not batch_sizes.is_cpu:
                raise ValueError("batch_sizes must be a 1-D int64 tensor on the host")
            self.steps, self.rows = batch_sizes.shape[0], shape[0]
            fits = len(shape) == 2 and lengths is None
        elif self.single_step:
            self.steps, self.rows = 1, self.batch
            fits = shape[0] == self.batch and self.directions == 1 and lengths is None
        else:
            self.steps, self.rows = shape[0], shape[0] * self.batch
            fits = len(shape) == 3 and shape[1] == self.batch
        if not fits:
            raise RuntimeError(f"input of size {list(shape)} does not fit the other arguments")
        if self.steps == 0:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        self.state_lead = (self.batch,) if self.single_step else (self.directions, self.batch)
        if lengths is not None:
            self.expect_lengths(lengths)

    def _read_weights(self) -> None:
        first, cell = self.weights[0], self.cell
        gate_rows, self.width = first.w_hh.shape
        self.hidden = hidden = gate_rows // cell.gates
        self.projected = first.w_hr is not None
        self.layer_norm = first.gain_ih is not None
        if hidden == 0 or self.width == 0 or self.input_size == 0:
            raise RuntimeError("the input size and the hidden size must be greater than zero")
        rows = hidden * cell.gates
        width = self.width if self.projected else hidden
        for w in self.weights:
            self.expect_weight("weight_ih", w.w_ih, (rows, self.input_size))
            self.expect_weight("weight_hh", w.w_hh, (rows, width))
            if w.b_ih is not None:
                self.expect_weight("bias_ih", w.b_ih, (rows,))
            if w.b_hh is not None:
                self.expect_weight("bias_hh", w.b_hh, (rows,))
            if self.projected or self.layer_norm or not all(map(is_, w[4:], _NONES)):
                self._expect_extras(w)

    def _expect_extras(self, w: Weights) -> None:
        gates, units = (self.hidden * self.cell.gates,), (self.hidden,)
        norms_c = self.layer_norm and self.cell.cell_state
        for name, tensor, shape, wanted in (
            ("weight_hr", w.w_hr, (self.width, self.hidden), self.projected),
            ("gain_ih", w.gain_ih, gates, self.layer_norm),
            ("gain_hh", w.gain_hh, gates, self.layer_norm),
            ("gain_c", w.gain_c, units, norms_c),
            ("bias_c", w.bias_c, units, norms_c and w.bias_c is not None),
        ):
            if (tensor is not None) != wanted:
                raise RuntimeError(f"{name} is {'missing' if wanted else 'not expected'}")
            if tensor is not None:
                self.expect_weight(name, tensor, shape)

    def check_values(self) -> None:
        if self.batch_sizes is None:
            return super().check_values()
        sizes = self.batch_sizes.tolist()
        if sizes[-1] < 0 or sizes != sorted(sizes, reverse=True):
            raise RuntimeError("a PackedSequence's batch_sizes must not increase or be negative")
        if sum(sizes) != self.rows or sizes[0] != self.batch:
            raise RuntimeError(
                f"a PackedSequence's batch_sizes describe {sizes[0]} sequences in {sum(sizes)} "
                f"rows, but there are {self.batch} sequences in {self.rows} rows"
            )

    @property
    def linked(self) -> bool:
        """Whether a GEMM or a norm stands between the cell's two halves."""
        cell = self.cell
        return cell.direct_gates < cell.gates or (self.layer_norm and cell.cell_state)

    @property
    def layout(self) -> SavedLayout:
        # Flags as ints: torch 2.11 cannot multiply a symbolic size by a bool.
        cell, hidden, norm = self.cell, self.hidden, int(self.layer_norm)
        h = cell.keeps * hidden
        u = h + self.width
        x_hat = u + hidden * int(self.linked)
        r_hat = x_hat + cell.gates * hidden * norm
        u_hat = r_hat + cell.gates * hidden * norm
        scales = u_hat + hidden * norm * int(cell.cell_state)
        groups = 1 if cell.norm_split == cell.gates else 2
        size = scales + (2 * groups + cell.cell_state) * norm
        return SavedLayout(h, u, x_hat, r_hat, u_hat, scales, size)

    def allocate(self, save: bool) -> Tensors:
        new, directions = self.x.new_empty, self.directions
        return (
            None if self.single_step else new(*self.lead, directions * self.width),
            new(*self.state_lead, self.width),
            new(*self.state_lead, self.hidden) if self.cell.cell_state else None,
            new(*self.lead, directions * self.hidden) if self.cell_states else None,
            new(directions, self.rows, self.layout.size) if save else None,
        )
