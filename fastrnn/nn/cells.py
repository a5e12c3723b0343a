"""LSTMCell, GRUCell and RNNCell."""

from typing import Any

from torch import Tensor, nn

from fastrnn import functional
from fastrnn.backends.calls import Weights
from fastrnn.nn.twin import NORM_NAMES, Twin


class _Cell(Twin, nn.RNNCellBase):
    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if layer_norm:
            self._add_norms(self.weight_ih, [""])

    def forward(self, input: Tensor, hx: functional.State | None = None) -> Any:
        """Return the state after one step, as torch.nn's cell does."""
        norms = [getattr(self, name) for name in NORM_NAMES] if self.layer_norm else ()
        weights = Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, None, *norms)
        return functional.recurrent_step(self.cell, input, hx, weights)


class LSTMCell(_Cell, nn.LSTMCell):  # type: ignore[misc]
    """torch.nn.LSTMCell on fused kernels. It also takes fastrnn.LSTM's `layer_norm`."""

    stock = nn.LSTMCell
    cell = "lstm"


class GRUCell(_Cell, nn.GRUCell):  # type: ignore[misc]
    """torch.nn.GRUCell on fused kernels. It also takes `layer_norm` and `reset_after`."""

    stock = nn.GRUCell

    def __init__(self, *args: Any, reset_after: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reset_after = reset_after

    @property
    def cell(self) -> str:
        return "gru" if self.reset_after else "cho_gru"


class RNNCell(_Cell, nn.RNNCell):  # type: ignore[misc]
    """torch.nn.RNNCell on fused kernels. It also takes fastrnn.RNN's `layer_norm`."""

    stock = nn.RNNCell

    @property
    def cell(self) -> str:
        if self.nonlinearity not in ("tanh", "relu"):
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return f"rnn_{self.nonlinearity}"
