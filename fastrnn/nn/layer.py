"""The forward pass of every stack of layers, whether its cell is built in or the user's."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _torch_compat as compat
from fastrnn import functional
from fastrnn.calls import Weights
from fastrnn.functional import RATES
from fastrnn.nn.base import DropIn
from fastrnn.nn.overrides import overridden, through_torchs_forward
from fastrnn.ops import direct
from fastrnn.ops.arguments import Lengths

# The options that ask nothing of the kernel but a choice of cell.
_PLAIN = {"reset_after"}
_PLAIN_IN_EVAL = {"reset_after", "recurrent_dropout", "weight_dropout"}


class Layer(DropIn):
    _offered: tuple[str, ...] = ("layer_norm", *RATES)
    _customised = False  # whether it is a subclass of torch's, or was given a method of its own
    num_layers: int
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int

    def _listed_weights(self, traced: bool) -> list[Tensor]:
        """The parameters in their order, as the kernels take them."""
        raise NotImplementedError

    def _weights_by_layer(self, flat: list[Tensor], options: dict[str, Any]) -> list[list[Weights]]:
        raise NotImplementedError

    def _suffixes(self) -> list[str]:
        ends = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{index}{end}" for index in range(self.num_layers) for end in ends]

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
            hx: the initial state, zero by default: `h`, or a tuple such as an LSTM's `(h, c)`.
            lengths: each sequence's real steps in padded input. The output is zero past them, the
                final state is that of the last real step, and the reverse direction starts there.
            resets: a bool for each step and sequence, laid out like the input. Where it is true,
                the state is zeroed before that step.
            cell_states: also return the last layer's states beside h, such as `c`, at every step.
            mask: a bool for each step and sequence, laid out like the input. Where it is false,
                the state passes through and the output is zero.
        """
        compiling = torch.compiler.is_dynamo_compiling()
        if not compiling and compat.compiler_watching():  # it gave up on this module
            return _uncompiled(self, input, hx, lengths, resets, cell_states, mask)
        flat, options = self._listed_weights(compiling), self._options()
        cell, overrides = self._cell(options), self._customised and overridden(self)
        if (
            not (torch.is_grad_enabled() or overrides)
            and resets is cell_states is mask is None
            and options.keys() <= (_PLAIN if self.training else _PLAIN_IN_EVAL)
            and not (self.training and self.dropout)
        ):
            sizes = self.num_layers, 1 + bool(self.bidirectional)
            form = *sizes, bool(self.bias), self.proj_size > 0, bool(self.batch_first)
            twin = self if isinstance(self, nn.RNNBase) else None  # whose forward a GPU may take
            result = direct.run(twin, cell, input, hx, flat, form, lengths)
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
        weights = self._weights_by_layer(flat, options)
        if overrides:
            return through_torchs_forward(self, cell, input, hx, weights, keywords)
        return functional.recurrent(cell, input, hx, weights, **keywords)


_uncompiled = compat.not_compiled(Layer.forward)
