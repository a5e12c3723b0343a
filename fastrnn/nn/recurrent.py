"""LSTM, GRU and RNN."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _torch_compat as compat
from fastrnn import functional
from fastrnn.calls import Weights
from fastrnn.calls.stack import group_weights
from fastrnn.functional import RATES
from fastrnn.nn.base import NORM_NAMES, PLAIN, PLAIN_IN_EVAL, UNSET, Device, DropIn, suffixes
from fastrnn.nn.overrides import OVERRIDABLE, overridden, through_torchs_forward
from fastrnn.ops import direct
from fastrnn.ops.arguments import Lengths

_TORCHS_ARGUMENTS = (
    *("num_layers", "nonlinearity", "bias", "batch_first", "dropout", "bidirectional"),
    *("proj_size", "device", "dtype"),
)


class _Layer(DropIn, nn.RNNBase):
    _offered: tuple[str, ...] = ("layer_norm", *RATES)
    _customised = False  # whether it is a subclass, or was given a method of its own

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

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: functional.State | None = None,
        # Keywords by intent, but the tracing ONNX exporter passes every default by position.
        lengths: Lengths | None = None,
        resets: Tensor | PackedSequence | None = None,
        cell_states: bool | None = None,
        mask: Tensor | PackedSequence | None = None,
    ) -> Any:
        """Return `(output, state)`, as torch.nn's layer does.

        Args:
            input: (steps, batch, input_size), its batch-first or unbatched form, or packed.
            hx: the initial state, zero by default: `(h, c)` for an LSTM, and else `h`.
            lengths: each sequence's real steps in padded input. The output is zero past them, the
                final state is that of the last real step, and the reverse direction starts there.
            resets: a bool for each step and sequence, laid out like the input. Where it is true,
                the state is zeroed before that step.
            cell_states: also return the last layer's cell state at every step (LSTM only).
            mask: a bool for each step and sequence, laid out like the input. Where it is false,
                the state passes through and the output is zero.
        """
        compiling = torch.compiler.is_dynamo_compiling()
        if not compiling and compat.compiler_watching():  # it gave up on this module
            return _uncompiled(self, input, hx, lengths, resets, cell_states, mask)
        flat, options = compat.layer_weights(self, compiling), self._options()
        cell, overrides = self._cell(options), self._customised and overridden(self)
        if (
            not (torch.is_grad_enabled() or overrides)
            and resets is cell_states is mask is None
            and options.keys() <= (PLAIN if self.training else PLAIN_IN_EVAL)
            and not (self.training and self.dropout)
        ):
            sizes = self.num_layers, 1 + bool(self.bidirectional)
            form = *sizes, bool(self.bias), self.proj_size > 0, bool(self.batch_first)
            result = direct.run(self, cell, input, hx, flat, form, lengths)
            if result is not None:
                return result
        keywords: Any = {
            "lengths": lengths,
            "resets": resets,
            "cell_states": cell_states,
            "mask": mask,
        }
        if (
            isinstance(input, fx.Proxy)
            and (node := self._fx_node(input, hx, **keywords)) is not None
        ):
            return node
        keywords.update(batch_first=self.batch_first, training=self.training, dropout=self.dropout)
        if options:
            keywords.update({name: options[name] for name in RATES if name in options})
        directions = 2 if self.bidirectional else 1
        weights = group_weights(flat, self.num_layers, directions, self.bias, self.proj_size > 0)
        for i, suffix in enumerate(self._suffixes()) if "layer_norm" in options else ():
            own, norms = weights[i // directions], tuple(name + suffix for name in NORM_NAMES)
            own[i % directions] = Weights(*own[i % directions][:5], *compat.attributes(self, norms))
        if overrides:
            return through_torchs_forward(self, cell, input, hx, weights, keywords)
        return functional.recurrent(cell, input, hx, weights, **keywords)

    _suffixes = suffixes


_uncompiled = compat.not_compiled(_Layer.forward)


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
