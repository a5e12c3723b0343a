"""LSTMCell, GRUCell and RNNCell."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from fastrnn import functional
from fastrnn._torch_compat import attributes
from fastrnn.calls import Weights
from fastrnn.nn.base import NORM_NAMES, Device, DropIn
from fastrnn.ops import direct

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


class _Cell(DropIn, nn.RNNCellBase):
    _offered: tuple[str, ...] = ("layer_norm",)

    def forward(self, input: Tensor, hx: functional.State | None = None) -> Any:
        """Return the state after one step, as torch.nn's cell does.

        Args:
            input: (batch, input_size), or (input_size,).
            hx: the state before the step, zero by default: `(h, c)` for an LSTM, and else `h`.
        """
        flat, options = attributes(self, _NAMES), self._options()
        cell = self._cell(options)
        if "layer_norm" in options:
            flat += [None, *attributes(self, NORM_NAMES)]
        else:
            bias = flat[2] is not None or flat[3] is not None
            form = 0, 1, bias, False, False
            result = direct.run(self, cell, input, hx, flat if bias else flat[:2], form)
            if result is not None:
                return result
        if isinstance(input, fx.Proxy) and (node := self._fx_node(input, hx)) is not None:
            return node
        return functional.recurrent_step(cell, input, hx, Weights(*flat))


class LSTMCell(_Cell, nn.LSTMCell):  # type: ignore[misc]
    """`torch.nn.LSTMCell` on fused kernels, with its arguments and `LSTM`'s `layer_norm`."""

    _stock, _family = nn.LSTMCell, "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self._add_options(self.weight_ih, [""], layer_norm=layer_norm)


class GRUCell(_Cell, nn.GRUCell):  # type: ignore[misc]
    """`torch.nn.GRUCell` on fused kernels, with `GRU`'s `layer_norm` and `reset_after` too."""

    _stock, _family, _offered = nn.GRUCell, "gru", ("reset_after", "layer_norm")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
        reset_after: bool = True,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self._add_options(self.weight_ih, [""], layer_norm=layer_norm, reset_after=reset_after)


class RNNCell(_Cell, nn.RNNCell):  # type: ignore[misc]
    """`torch.nn.RNNCell` on fused kernels, with its arguments and `RNN`'s `layer_norm`."""

    _stock, _family = nn.RNNCell, "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, nonlinearity, device, dtype)
        self._add_options(self.weight_ih, [""], layer_norm=layer_norm)
