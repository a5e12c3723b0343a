"""LSTMCell, GRUCell and RNNCell."""

from typing import Any

from torch import Tensor, nn

from fastrnn import functional
from fastrnn._torch_compat import attributes
from fastrnn.calls import Weights
from fastrnn.nn.base import NORM_NAMES, DropIn, GruBase, LstmBase, RnnBase
from fastrnn.ops import direct

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


class _Cell(DropIn, nn.RNNCellBase):
    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_options(layer_norm=bool(layer_norm))
        if layer_norm:
            self._add_norms(self.weight_ih, [""])

    def forward(self, input: Tensor, hx: functional.State | None = None) -> Any:
        """Return the state after one step, as torch.nn's cell does."""
        flat, options = attributes(self, _NAMES), self._options()
        cell = self._cell(options)
        if "layer_norm" in options:
            flat += [None, *attributes(self, NORM_NAMES)]
        else:
            bias = flat[2] is not None or flat[3] is not None
            result = direct.run(
                self, cell, input, hx, flat if bias else flat[:2], (0, 1, bias, False, False)
            )
            if result is not None:
                return result
        return functional.recurrent_step(cell, input, hx, Weights(*flat))


class LSTMCell(LstmBase, _Cell, nn.LSTMCell):  # type: ignore[misc]
    """torch.nn.LSTMCell on fused kernels. It also takes fastrnn.LSTM's `layer_norm`."""

    _stock = nn.LSTMCell


class GRUCell(GruBase, _Cell, nn.GRUCell):  # type: ignore[misc]
    """torch.nn.GRUCell on fused kernels. It also takes `layer_norm` and `reset_after`."""

    _stock = nn.GRUCell


class RNNCell(RnnBase, _Cell, nn.RNNCell):  # type: ignore[misc]
    """torch.nn.RNNCell on fused kernels. It also takes fastrnn.RNN's `layer_norm`."""

    _stock = nn.RNNCell
