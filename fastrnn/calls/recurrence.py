"""One recurrent layer, in one or both directions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn._torch_compat import tf32_allowed
from fastrnn.calls.base import WEIGHT, Call, Tensors
from fastrnn.calls.frozen import FrozenWeights
from fastrnn.calls.stack import SLOTS, Stack, Weights, with_all_biases
from fastrnn.cells.registry import CELLS, Cell

_TORCHS_CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_FIRST_WEIGHT = 12  # its position among the arguments
_TWINS = tuple((i, i + SLOTS) for i in (_FIRST_WEIGHT, _FIRST_WEIGHT + 1))


class SavedLayout(NamedTuple):
    """Where each part starts in a row of `saved`. A part that a call lacks takes no room.

    The cell's `keep` values come first, as (keeps, hidden).
    """

    h: int  # (width,): the previous h, after a reset and before the input mask
    u: int  # (hidden,): the link's result, if it is a GEMM or a norm
    x_hat: int  # (gates * hidden,): W_ih x normalised, before the gain
    r_hat: int  # (recurrent_gates * hidden,): the same for W_hh, the link's block included
    u_hat: int  # (hidden,): the same for the cell state
    scales: int  # 1 / deviation: x's groups, r's groups, then the cell state's
    size: int


def saved_layout(cell: Cell, hidden: int, width: int, layer_norm: bool) -> tuple[int, ...]:
    """Return the fields of a SavedLayout."""
    # Flags as ints: torch 2.11 cannot multiply a symbolic size by a bool.
    norm, norms_c = int(layer_norm), int(layer_norm and cell.norms_state)
    h = cell.keeps * hidden
    u = h + width
    x_hat = u + hidden * int(cell.direct_gates < cell.recurrent_gates or norms_c)
    r_hat = x_hat + cell.gates * hidden * norm
    u_hat = r_hat + cell.recurrent_gates * hidden * norm
    scales = u_hat + hidden * norms_c
    groups = 1 if cell.norm_split >= cell.gates else 2
    return h, u, x_hat, r_hat, u_hat, scales, scales + 2 * groups * norm + norms_c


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

    A user's cell may have several states beside h. They lie side by side, wherever c does.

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
    fields: tuple[Any, ...] = ()  # what `problem` last returned
    first_weight = _FIRST_WEIGHT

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
        weights: Sequence[Weights],
    ) -> None:
        self.x, self.h0, self.c0, self.lengths, self.batch_sizes = x, h0, c0, lengths, batch_sizes
        self.resets, self.input_mask, self.zone_mask = resets, input_mask, zone_mask
        self.cell_name, self.cell = cell, CELLS[cell]
        self.batch, self.zoneout, self.cell_states = batch, zoneout, cell_states
        self.weights, self.directions, first = weights, len(weights), weights[0]
        self.args = (
            *(x, h0, c0, lengths, batch_sizes, resets, input_mask, zone_mask),
            *(cell, batch, zoneout, cell_states, *first, *(weights[1] if weights[1:] else ())),
        )
        self.frozen = type(first) is FrozenWeights
        if weights[1:]:
            self.twins = _TWINS
        shape = tuple(x.shape)
        self.lead, self.input_size = shape[:-1], shape[-1]
        self.is_layer = len(shape) != 2 or batch_sizes is not None
        self.state_lead = (self.directions, batch) if self.is_layer else (batch,)
        if batch_sizes is not None:
            self.steps, self.rows = batch_sizes.shape[0] if batch_sizes.dim() else 0, shape[0]
        else:
            self.steps = shape[0] if self.is_layer else 1
            self.rows = self.steps * batch
        _, self.width = first.w_hh.shape
        self.hidden = first.w_ih.shape[0] // self.cell.gates
        self.c_size = self.hidden * self.cell.extra_states
        self.projected, self.layer_norm = first.w_hr is not None, first.gain_ih is not None
        self.layout = saved_layout(self.cell, self.hidden, self.width, self.layer_norm)
        masked = resets is not None or input_mask is not None or zone_mask is not None
        special = self.layer_norm or self.projected or cell not in _TORCHS_CELLS
        if masked or special or zoneout or cell_states:
            used = {
                "resets": resets is not None,
                "cell_states": cell_states,
                "layer_norm": self.layer_norm,
                "zoneout in eval()" if zone_mask is None else "zoneout": zoneout != 0
                or zone_mask is not None,
                "recurrent_dropout": input_mask is not None,
                "reset_after=False" if cell == "cho_gru" else f"cell {self.cell.name}": cell
                not in _TORCHS_CELLS,
                "proj_size in a cell": self.projected and not self.is_layer,
            }
            self.options = tuple(name for name, on in used.items() if on)

    @classmethod
    def of(cls, *args: Any) -> "Recurrence":
        first, second = cls.first_weight, cls.first_weight + SLOTS
        weights = [Weights(*args[first:second])]
        if len(args) > second and args[second] is not None:
            weights.append(Weights(*args[second:]))
        return cls(*args[:first], weights)  # type: ignore[call-arg]

    def as_stack(self, expects_backward: bool = True) -> Stack:
        """For a layer without options, which may be the first of several.

        Given no biases, cuDNN would take the next layer's weights for them.
        """
        sequence = self.x, self.h0, self.c0, self.batch, self.lengths, self.batch_sizes
        return Stack(
            self.cell_name,
            [with_all_biases(self.weights)],
            *sequence,
            expects_backward=expects_backward,
        )

    def problem(self, stack: Stack | None = None) -> tuple[Any, ...]:
        x, lengths, first, options = self.x, self.lengths, self.weights[0], self.options
        if lengths is not None:
            form = "lengths" if lengths.is_cpu else "device lengths"
        else:
            form = "packed" if self.batch_sizes is not None else "padded"
        if stack is not None and stack.cell_states and not self.cell_states:
            options += ("cell_states",)
        bias = first.b_hh if first.b_ih is None else first.b_ih
        tf32 = x.dtype == torch.float32 and tf32_allowed("rnn" if self.is_layer else "matmul")
        self.fields = (
            *(self.name, x.device, x.dtype, (first.w_hh if bias is None else bias).dtype),
            *(tf32, form if self.is_layer else "step", self.input_size, self.hidden),
            *(self.cell_name, self.width, self.directions, self.projected, bias is not None),
            *(1 if stack is None else len(stack.weights), options),
        )
        return self.fields

    def check(self, values: bool = True) -> None:
        x, batch, lengths, cell = self.x, self.batch, self.lengths, self.cell
        if self.batch_sizes is not None:
            self._check_batch_sizes(self.batch_sizes, values)
            fits = len(self.lead) == 1 and lengths is None
        elif self.is_layer:
            fits = self.lead == (self.steps, batch)
        else:
            fits = self.lead == (batch,) and self.directions == 1 and lengths is None
        if not fits:
            raise RuntimeError(f"input of size {list(x.shape)} does not fit the other arguments")
        if self.steps == 0:
            raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
        if lengths is not None:
            self.check_lengths(lengths, values)
        hidden, width, rows = self.hidden, self.width, self.hidden * cell.gates
        if hidden == 0 or width == 0 or self.input_size == 0:
            raise RuntimeError("the input size and the hidden size must be greater than zero")
        if not cell.extra_states and (self.cell_states or self.c0 is not None):
            raise ValueError(f"a {cell.name} has no cell state")
        if self.projected and not cell.projects:
            raise ValueError(f"a {cell.name} has no projection")
        recurrent = hidden * cell.recurrent_gates
        expected: list[Any] = []
        for w in self.weights:
            expected += [
                ("weight_ih", w.w_ih, (rows, self.input_size), WEIGHT),
                ("weight_hh", w.w_hh, (recurrent, width if self.projected else hidden), WEIGHT),
                ("bias_ih", w.b_ih, (rows,), WEIGHT),
                ("bias_hh", w.b_hh, (recurrent,), WEIGHT),
            ]
            plain = w.w_hr is w.gain_ih is w.gain_hh is w.gain_c is w.bias_c is None
            if self.projected or self.layer_norm or cell.vectors or not plain:
                expected += self._extras(w)
        expected += [
            ("hidden", self.h0, (*self.state_lead, width), x.dtype),
            ("cell state", self.c0, (*self.state_lead, self.c_size), x.dtype),
        ]
        if self.options:
            units = width + self.c_size
            expected += [
                ("resets", self.resets, self.lead, torch.bool),
                ("input_mask", self.input_mask, (self.directions, batch, width), x.dtype),
                ("zone_mask", self.zone_mask, (self.directions, *self.lead, units), torch.bool),
            ]
        self.expect(expected)

    def _extras(self, w: Weights) -> list[Any]:
        cell, hidden, norm = self.cell, self.hidden, self.layer_norm
        norms_c, recurrent = norm and cell.norms_state, cell.recurrent_gates
        extras = (
            ("weight_hr", w.w_hr, (self.width, self.hidden), self.projected),
            ("gain_ih", w.gain_ih, (hidden * cell.gates,), norm),
            ("gain_hh", w.gain_hh, (hidden * recurrent,), norm and recurrent > 0),
            ("vectors", w.gain_c, (hidden * cell.vectors,), True)
            if cell.vectors
            else ("gain_c", w.gain_c, (hidden,), norms_c),
            ("bias_c", w.bias_c, (hidden,), norms_c and w.bias_c is not None),
        )
        for name, tensor, _, wanted in extras:
            if (tensor is not None) != wanted:
                raise RuntimeError(f"{name} is {'missing' if wanted else 'not expected'}")
        return [(*extra[:3], WEIGHT) for extra in extras]

    def _check_batch_sizes(self, batch_sizes: Tensor, values: bool) -> None:
        if batch_sizes.dim() != 1 or batch_sizes.dtype != torch.int64 or not batch_sizes.is_cpu:
            raise ValueError("batch_sizes must be a 1-D int64 tensor on the host")
        if not values or not self.steps:
            return
        sizes = batch_sizes.tolist()
        if sizes[-1] < 0 or sizes != sorted(sizes, reverse=True):
            raise RuntimeError("a PackedSequence's batch_sizes must not increase or be negative")
        if sum(sizes) != self.rows or sizes[0] != self.batch:
            raise RuntimeError(
                f"a PackedSequence's batch_sizes describe {sizes[0]} sequences in {sum(sizes)} "
                f"rows, but there are {self.batch} sequences in {self.rows} rows"
            )

    def read_narrow(self) -> set[int]:
        """The matrices and the biases, if all of them are of one format."""
        places = {
            i for i in range(_FIRST_WEIGHT, len(self.args)) if (i - _FIRST_WEIGHT) % SLOTS < 5
        }
        dtypes = {self.args[i].dtype for i in places if self.args[i] is not None}
        return places if len(dtypes) == 1 else set()

    def allocate(self, save: bool) -> Tensors:
        new, directions = self.x.new_empty, self.directions
        return (
            new(*self.lead, directions * self.width) if self.is_layer else None,
            new(*self.state_lead, self.width),
            new(*self.state_lead, self.c_size) if self.cell.extra_states else None,
            new(*self.lead, directions * self.c_size) if self.cell_states else None,
            new(directions, self.rows, self.layout[-1]) if save else None,
        )
