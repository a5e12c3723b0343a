"""LSTMCell, GRUCell and RNNCell."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from fastrnn import functional
from fastrnn.backends.calls import Weights
from fastrnn.nn.twin import NORM_NAMES, Twin
from fastrnn.ops import streaming

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


class _Cell(Twin, nn.RNNCellBase):
    def __init__(self, *args: Any, layer_norm: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if layer_norm:
            self._add_norms(self.weight_ih, [""])

    def forward(self, input: Tensor, hx: functional.State | None = None) -> Any:
        """Return the state after one step, as torch.nn's cell does."""
        own = self._parameters  # much quicker than an attribute, where it has the name
        flat: list[Any] = [own[name] if name in own else getattr(self, name) for name in _NAMES]
        if self.layer_norm:
            flat += [None, *(getattr(self, name) for name in NORM_NAMES)]
        elif streaming.applies(input):
            given = flat[:2] if flat[2] is flat[3] is None else flat
            return streaming.run(
                self.cell, 0, input, hx, given, partial(self._run, input, hx, flat)
            )
        return self._run(input, hx, flat)

    def _run(self, input: Tensor, hx: functional.State | None, flat: list[Any]) -> Any:
        return functional.recurrent_step(self.cell, input, hx, Weights(*flat))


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
