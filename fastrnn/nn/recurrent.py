"""LSTM, GRU and RNN."""

from typing import Any

import torch
from torch import Tensor, nn

from fastrnn import _torch_compat as compat
from fastrnn.calls import Weights
from fastrnn.calls.stack import group_weights
from fastrnn.functional import RATES
from fastrnn.nn.base import NORM_NAMES, UNSET, Device
from fastrnn.nn.layer import Layer
from fastrnn.nn.overrides import OVERRIDABLE

_TORCHS_ARGUMENTS = (
    *("num_layers", "nonlinearity", "bias", "batch_first", "dropout", "bidirectional"),
    *("proj_size", "device", "dtype"),
)


class _Layer(Layer, nn.RNNBase):
    _listed_weights = compat.layer_weights  # type: ignore[assignment]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._customised = "_stock" not in vars(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in OVERRIDABLE:
            self._customised = True

    def _set_up(self, given: dict[str, Any], **keywords: Any) -> None:
        """Hand on the constructor's arguments: by name, since the next class may be a user's."""
        keywords |= {name: given[name] for name in _TORCHS_ARGUMENTS if name in given}
        super().__init__(given["input_size"], given["hidden_size"], **keywords)
        options = {name: given[name] for name in self._offered}
        self._add_options(self.weight_ih_l0, self._suffixes(), **options)  # type: ignore[arg-type]

    def _weights_by_layer(self, flat: list[Tensor], options: dict[str, Any]) -> list[list[Weights]]:
        directions = 2 if self.bidirectional else 1
        weights = group_weights(flat, self.num_layers, directions, self.bias, self.proj_size > 0)
        for i, suffix in enumerate(self._suffixes()) if "layer_norm" in options else ():
            own, norms = weights[i // directions], tuple(name + suffix for name in NORM_NAMES)
            own[i % directions] = Weights(*own[i % directions][:5], *compat.attributes(self, norms))
        return weights


class LSTM(_Layer, nn.LSTM):  # type: ignore[misc]
    """`torch.nn.LSTM` on fused kernels. It takes all of that layer's arguments, and these:

    Args:
        layer_norm: normalise both products and the cell state (Ba et al., 2016).
        recurrent_dropout: drop units of h on their way into W_hh, with one mask for each sequence.
        weight_dropout: drop entries of W_hh, with one mask for each call.
        zoneout: the chance that a unit keeps its previous value at a step.
    """

    _stock, _family = nn.LSTM, "lstm"

    def __init__(
        self,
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
        layer_norm: bool = False,
        recurrent_dropout: float = UNSET,
        weight_dropout: float = UNSET,
        zoneout: float = UNSET,
    ) -> None:
        self._set_up(locals())


class GRU(_Layer, nn.GRU):  # type: ignore[misc]
    """`torch.nn.GRU` on fused kernels, with the further arguments of `LSTM`, and this one:

    Args:
        reset_after: False gives Cho's form, in which the reset gate comes before the product.
    """

    _stock, _family, _offered = nn.GRU, "gru", ("reset_after", "layer_norm", *RATES)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        layer_norm: bool = False,
        recurrent_dropout: float = UNSET,
        weight_dropout: float = UNSET,
        zoneout: float = UNSET,
        reset_after: bool = True,
        **refused: Any,  # such as proj_size, for which torch has its own message
    ) -> None:
        self._set_up(locals(), **refused)


class RNN(_Layer, nn.RNN):  # type: ignore[misc]
    """`torch.nn.RNN` on fused kernels, with the further arguments of `LSTM`."""

    _stock, _family = nn.RNN, "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        layer_norm: bool = False,
        recurrent_dropout: float = UNSET,
        weight_dropout: float = UNSET,
        zoneout: float = UNSET,
        **refused: Any,
    ) -> None:
        self._set_up(locals(), **refused)
