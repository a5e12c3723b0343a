"""LSTM, GRU and RNN."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn import functional
from fastrnn._torch_compat import attributes, layer_weights
from fastrnn.calls import Weights
from fastrnn.nn.base import NORM_NAMES, DropIn, GruBase, LstmBase, RnnBase
from fastrnn.ops import arguments, direct
from fastrnn.ops.arguments import Lengths

# The options that ask nothing of the kernel but a choice of cell.
_PLAIN = {"reset_after"}
_PLAIN_IN_EVAL = {"reset_after", "recurrent_dropout", "weight_dropout"}


class _Layer(DropIn, nn.RNNBase):
    def __init__(
        self,
        *args: Any,
        layer_norm: bool = False,
        recurrent_dropout: float = 0.0,
        weight_dropout: float = 0.0,
        zoneout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._add_options(
            layer_norm=bool(layer_norm),
            recurrent_dropout=arguments.rate("recurrent_dropout", recurrent_dropout),
            weight_dropout=arguments.rate("weight_dropout", weight_dropout),
            zoneout=arguments.rate("zoneout", zoneout),
        )
        if layer_norm:
            self._add_norms(self.weight_ih_l0, self._suffixes())  # type: ignore[arg-type]

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: functional.State | None = None,
        # Keywords by intent, but the tracing ONNX exporter passes every default by position.
        lengths: Lengths | None = None,
        resets: Tensor | PackedSequence | None = None,
        cell_states: bool | None = None,
    ) -> Any:
        """Return (output, state), as torch.nn's layer does.

        lengths: each sequence's real steps in padded input. The output is zero past them, the
            final state is that of the last real step, and the reverse direction starts there.
        resets: a bool for each step and sequence, laid out like the input. Where it is true, the
            state is zeroed before that step.
        cell_states: also return the last layer's cell state at every step (LSTM only).
        """
        flat, options = layer_weights(self), self._options()
        cell = self._cell(options)
        if (
            not torch.is_grad_enabled()
            and lengths is resets is cell_states is None
            and options.keys() <= (_PLAIN if self.training else _PLAIN_IN_EVAL)
            and not (self.training and self.dropout)
        ):
            sizes = self.num_layers, 1 + bool(self.bidirectional)
            form = *sizes, bool(self.bias), self.proj_size > 0, bool(self.batch_first)
            result = direct.run(self, cell, input, hx, flat, form)
            if result is not None:
                return result
        return functional.recurrent(
            cell,
            input,
            hx,
            self._grouped(flat, "layer_norm" in options),
            lengths=lengths,
            resets=resets,
            batch_first=self.batch_first,
            training=self.training,
            dropout=self.dropout,
            recurrent_dropout=options.get("recurrent_dropout", 0.0),
            weight_dropout=options.get("weight_dropout", 0.0),
            zoneout=options.get("zoneout", 0.0),
            cell_states=bool(cell_states),
        )

    def _suffixes(self) -> list[str]:
        ends = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{layer}{end}" for layer in range(self.num_layers) for end in ends]

    def _grouped(self, flat: list[Any], layer_norm: bool) -> list[list[Weights]]:
        directions = 2 if self.bidirectional else 1
        count = len(flat) // (self.num_layers * directions)
        layers: list[list[Weights]] = []
        for i in range(self.num_layers * directions):
            own = flat[i * count : (i + 1) * count]
            if self.proj_size or layer_norm:
                names = tuple(name + self._suffixes()[i] for name in NORM_NAMES if layer_norm)
                extras = own[-1] if self.proj_size else None, *attributes(self, names)
                own = [*(own[:4] if self.bias else (*own[:2], None, None)), *extras]
            if i % directions == 0:
                layers.append([])
            layers[-1].append(Weights(*own))
        return layers


class LSTM(LstmBase, _Layer, nn.LSTM):  # type: ignore[misc]
    """torch.nn.LSTM on fused kernels. It takes all of that layer's arguments, and by keyword:

    layer_norm: normalise both products and the cell state (Ba et al., 2016).
    recurrent_dropout: drop units of h on their way into W_hh, with one mask for each sequence.
    weight_dropout: drop entries of W_hh, with one mask for each call.
    zoneout: the chance that a unit keeps its previous value at a step.
    """

    _stock = nn.LSTM


class GRU(GruBase, _Layer, nn.GRU):  # type: ignore[misc]
    """torch.nn.GRU on fused kernels, with the further arguments of fastrnn.LSTM.

    reset_after=False gives Cho's form, in which the reset gate comes before the recurrent product.
    """

    _stock = nn.GRU


class RNN(RnnBase, _Layer, nn.RNN):  # type: ignore[misc]
    """torch.nn.RNN on fused kernels, with the further arguments of fastrnn.LSTM."""

    _stock = nn.RNN
