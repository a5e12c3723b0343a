"""A copy of a model on torch.nn's layers and eager operations, to measure fastrnn against."""

import copy

from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastrnn
from fastrnn._torch_compat import children
from fastrnn.functional import State
from fastrnn.models.base import PairModel
from fastrnn.models.dropout import Dropout
from fastrnn.models.encoder import PackedEncoder
from fastrnn.models.packing import Packing


class StockLayer(nn.Module):
    """Turns `layer` into torch.nn's, and runs it on a `PackedSequence`.

    Packing reads `host_lengths`, so that it never waits for a GPU. With None, the layer runs over
    the padding too.
    """

    def __init__(self, layer: nn.RNNBase, host_lengths: Tensor | None = None) -> None:
        super().__init__()
        self.layer, self.host_lengths = layer, host_lengths
        fastrnn.revert(self)
        self.layer.flatten_parameters()

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, State]:
        if self.host_lengths is None:
            return self.layer(x)
        packed = pack_padded_sequence(x, self.host_lengths, batch_first=True, enforce_sorted=False)
        output, state = self.layer(packed)
        return pad_packed_sequence(output, batch_first=True, total_length=x.shape[1])[0], state


class StockModel(PairModel):
    """A copy of `model` that gives the same scores. Call `plan` before each batch."""

    def __init__(self, model: PairModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        for parent in list(self.model.modules()):
            for name, child in children(parent):
                if isinstance(child, nn.RNNBase):
                    parent.register_module(name, StockLayer(child))
                elif isinstance(child, Dropout):
                    parent.register_module(name, nn.Dropout(child.p))
                elif isinstance(child, PackedEncoder):
                    child.packs = child.cheap_dropout = False
        self.layers = [part for part in self.modules() if isinstance(part, StockLayer)]
        self.train(model.training)

    def plan(self, lengths: Tensor, steps: int, *, bucketed: bool = False) -> None:
        for layer in self.layers:
            layer.host_lengths = lengths

    def _score(
        self, ids: Tensor, lengths: Tensor, packing: Packing | None
    ) -> tuple[Tensor, Tensor | None]:
        with fastrnn.backend("reference"):
            return self.model.score(ids, lengths)
