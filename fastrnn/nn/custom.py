"""Recurrent and RecurrentCell: the modules around a cell of the user's own."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from fastrnn import _torch_compat as compat
from fastrnn import functional
from fastrnn.calls.stack import Weights, parameter_slots, place_weights
from fastrnn.cells import Definition
from fastrnn.cells.registry import CELLS
from fastrnn.functional import RATES
from fastrnn.nn.base import NORM_NAMES, UNSET, WEIGHT_NAMES, Device, DropIn
from fastrnn.nn.layer import Layer
from fastrnn.ops import arguments, direct

# By their slots in Weights.
_NAMES = dict(enumerate(WEIGHT_NAMES)) | {7: "vectors"}


class _Custom(DropIn):
    input_size: int
    heads: int
    proj_size = 0

    def _build(self, cell: Definition, inputs: dict[str, int], **where: Any) -> None:
        """`inputs` has each direction's suffix and its input size."""
        if not isinstance(cell, Definition):
            raise TypeError(f"expected a function under @fastrnn.cell(gates=...), got {cell!r}")
        self._program, self._init = cell.program(), cell.init
        kind, hidden, width = (
            CELLS[self._program],
            self.hidden_size,
            self.proj_size or self.hidden_size,
        )
        if self.proj_size and not kind.projects:
            raise ValueError(f"the cell {kind.name} reads h itself, so it cannot take a proj_size")
        if hidden % self.heads or width % self.heads:
            raise ValueError(f"heads={self.heads} must divide hidden_size, and any proj_size")
        if self.heads > 1 and not kind.recurrent_gates:
            raise ValueError(f"the cell {kind.name} has no recurrent gates for heads to split")
        rows, recurrent = kind.gates * hidden, kind.recurrent_gates * hidden
        self._slots = parameter_slots(kind, self.bias, self.proj_size > 0)
        self._names = tuple(_NAMES[slot] + suffix for suffix in inputs for slot in self._slots)
        for suffix, size in inputs.items():
            shapes = (
                (rows, size),
                (recurrent, width // self.heads),
                (rows,),
                (recurrent,),
                (width, hidden),
            )
            for slot in self._slots:
                shape = shapes[slot] if slot < len(shapes) else (kind.vectors, hidden)
                self.register_parameter(
                    _NAMES[slot] + suffix, nn.Parameter(torch.empty(shape, **where))
                )

    def _cell(self, options: dict[str, Any]) -> str:
        return self._program

    def _suffixes(self) -> list[str]:
        return [""]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the parameters afresh, as torch.nn does, and let the cell's `init` change them."""
        bound, hidden, kind = self.hidden_size**-0.5, self.hidden_size, CELLS[self._program]
        for suffix in self._suffixes():
            own = {_NAMES[slot]: getattr(self, _NAMES[slot] + suffix) for slot in self._slots}
            for name, parameter in own.items():
                parameter.uniform_(-bound, bound)
                if name.endswith(("_ih", "_hh")):
                    own[name] = parameter.unflatten(0, (-1, hidden))
            if self._init is not None:
                unused = {"bias_ih": kind.gates, "bias_hh": kind.recurrent_gates}  # with bias=False
                given = {
                    name: own["weight_ih"].new_zeros(n, hidden) for name, n in unused.items() if n
                }
                given |= {name: parameter.clone() for name, parameter in own.items()}
                self._init(given)
                for name, parameter in own.items():
                    parameter.copy_(given[name])
        if "layer_norm" in self._options():
            self._reset_norms()

    def _listed_weights(self, traced: bool = False) -> list[Tensor]:
        """The parameters in their order, with W_hh as the kernels take it."""
        flat, heads = compat.attributes(self, self._names), self.heads
        for i in range(1, len(flat), len(self._slots)) if heads > 1 else ():
            blocks = flat[i].unflatten(0, (-1, heads, self.hidden_size // heads)).movedim(1, 3)
            flat[i] = blocks.diag_embed(dim1=1, dim2=3).flatten(0, 2).flatten(1)
        return flat

    def _weights(self, flat: list[Tensor], options: dict[str, Any]) -> list[Weights]:
        found, count = [], len(self._slots)
        for i, suffix in enumerate(self._suffixes()):
            own = place_weights(
                self._slots, flat[i * count : (i + 1) * count], self.proj_size or self.hidden_size
            )
            if "layer_norm" in options:
                gains = compat.attributes(self, (NORM_NAMES[0] + suffix, NORM_NAMES[1] + suffix))
                own = Weights(*own[:5], gains[0], gains[1], own.gain_c)
            found.append(own)
        return found

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "bias": True, "heads": 1}
        names = (
            "num_layers",
            "bias",
            "batch_first",
            "dropout",
            "bidirectional",
            "proj_size",
            "heads",
        )
        own = {
            n: vars(self)[n]
            for n in names
            if n in vars(self) and vars(self)[n] != defaults.get(n, 0)
        }
        listed = (f"{name}={value}" for name, value in (own | self._options()).items())
        return ", ".join(
            [CELLS[self._program].name, f"{self.input_size}, {self.hidden_size}", *listed]
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        CELLS[self._program]  # read now, and not inside a compiled call

    def __prepare_scriptable__(self) -> nn.Module:
        raise RuntimeError("TorchScript cannot hold a cell of your own; torch.export can")


class Recurrent(_Custom, Layer):
    """A stack of fused layers around a cell. It takes the arguments of `LSTM`, and these:

    Args:
        cell: a function under `fastrnn.cell`, or one of `fastrnn.cells`.
        heads: cut the units into so many groups, each of which sees only its own part of h.
    """

    _stock, _suffixes = nn.Module, Layer._suffixes

    def __init__(
        self,
        cell: Definition,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        heads: int = 1,
        layer_norm: bool = False,
        recurrent_dropout: float = UNSET,
        weight_dropout: float = UNSET,
        zoneout: float = UNSET,
    ) -> None:
        super().__init__()
        _set_sizes(
            self, input_size=input_size, hidden_size=hidden_size, num_layers=num_layers, heads=heads
        )
        if not 0 <= proj_size < hidden_size:
            raise ValueError(f"proj_size must be from 0 to hidden_size - 1, not {proj_size}")
        self.bias, self.batch_first = bool(bias), bool(batch_first)
        self.bidirectional, self.proj_size = bool(bidirectional), proj_size
        self.dropout = arguments.rate("dropout", dropout)
        deeper = (1 + self.bidirectional) * (proj_size or hidden_size)
        inputs = {
            s: input_size if i <= self.bidirectional else deeper
            for i, s in enumerate(self._suffixes())
        }
        self._build(cell, inputs, device=device, dtype=dtype)
        rates = dict(zip(RATES, (recurrent_dropout, weight_dropout, zoneout), strict=True))
        self._add_options(self.weight_ih_l0, inputs, layer_norm=layer_norm, **rates)  # type: ignore[arg-type]
        Recurrent.reset_parameters(self)

    def _weights_by_layer(self, flat: list[Tensor], options: dict[str, Any]) -> list[list[Weights]]:
        weights, directions = self._weights(flat, options), 1 + self.bidirectional
        return [weights[i : i + directions] for i in range(0, len(weights), directions)]

    def flatten_parameters(self) -> None:
        """Do nothing. Models call this on their layers."""


class RecurrentCell(_Custom):
    """One step of a cell, as `LSTMCell` is of `LSTM`. Its arguments are `Recurrent`'s."""

    _stock, _offered = nn.Module, ("layer_norm",)

    def __init__(
        self,
        cell: Definition,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        heads: int = 1,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        _set_sizes(self, input_size=input_size, hidden_size=hidden_size, heads=heads)
        self.bias = bool(bias)
        self._build(cell, {"": input_size}, device=device, dtype=dtype)
        self._add_options(self.weight_ih, [""], layer_norm=layer_norm)  # type: ignore[arg-type]
        RecurrentCell.reset_parameters(self)

    def forward(self, input: Tensor, hx: functional.State | None = None) -> Any:
        """Return the state after one step on `input`, which is (batch, input_size) or unbatched."""
        if isinstance(input, fx.Proxy) and (node := self._fx_node(input, hx)) is not None:
            return node
        flat, options = self._listed_weights(), self._options()
        if not options:
            result = direct.run(
                None, self._program, input, hx, flat, (0, 1, self.bias, False, False)
            )
            if result is not None:
                return result
        return functional.recurrent_step(self._program, input, hx, *self._weights(flat, options))


def _set_sizes(module: nn.Module, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int):
            raise TypeError(f"{name} should be of type int, got: {type(size).__name__}")
        if size <= 0:
            raise ValueError(f"{name} must be greater than zero")
        setattr(module, name, size)
