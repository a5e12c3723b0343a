"""BSLA: BERT, a Siamese BiLSTM and attention (Meng, Shan, Wan and Jia, 2022)."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fastrnn import LSTM, AttentionPooling, ManhattanHead
from fastrnn.models.base import PairModel
from fastrnn.models.encoder import PackedEncoder
from fastrnn.models.packing import Packing

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A fresh BiLSTM gives any two sentences a mean similarity near 0.94. A head that starts as a steep
# slope through that point learns from the first step; a random one must first find its signs.
_INITIAL_SIMILARITY = 0.94
_INITIAL_SLOPE = 48.0


class BSLA(PairModel):
    """Decides whether two sentences mean the same. See `PairModel` for the inputs.

    Args:
        encoder: a BERT-like model from transformers, such as `AutoModel.from_pretrained` gives.
        hidden_size: the BiLSTM's size per direction; by default the encoder's width.
        aligned: compare the sentences position by position instead of pooling them first.
        max_length: the most steps for which packing is checked. Longer batches are padded.
    """

    def __init__(
        self,
        encoder: "PreTrainedModel",
        hidden_size: int | None = None,
        *,
        aligned: bool = False,
        max_length: int = 25,
    ) -> None:
        super().__init__()
        width = encoder.config.hidden_size
        hidden_size = hidden_size or width
        self.aligned = aligned
        self.encoder = PackedEncoder(encoder, max_length)
        self.lstm = LSTM(width, hidden_size, batch_first=True, bidirectional=True)
        self.attention = AttentionPooling(2 * hidden_size)
        self.head = ManhattanHead(2 * hidden_size)
        nn.init.constant_(self.head.weight, _INITIAL_SLOPE / self.head.dim)
        nn.init.constant_(self.head.bias, -_INITIAL_SLOPE * _INITIAL_SIMILARITY)
        self.train()

    def plan(self, lengths: Tensor, steps: int, *, bucketed: bool = False) -> Packing | None:
        return self.encoder.plan(lengths, steps, bucketed=bucketed)

    def score(
        self, ids: Tensor, lengths: Tensor, packing: Packing | None = None
    ) -> tuple[Tensor, Tensor]:
        if ids.dim() != 2 or len(ids) % 2 or not ids.numel() or lengths.shape != ids.shape[:1]:
            raise ValueError(
                "expected ids of shape (2 * pairs, steps) and lengths of shape (2 * pairs,), "
                f"got {tuple(ids.shape)} and {tuple(lengths.shape)}"
            )
        if packing is None:
            packing = self.plan(lengths, ids.shape[1])
        states, _ = self.lstm(self.encoder(ids, lengths, packing), lengths=lengths)
        pooled, weights = self.attention(states, lengths)
        features = states * weights.unsqueeze(-1).to(states.dtype) if self.aligned else pooled
        # The logit is a small difference of large sums, which 16 bits would round away.
        with torch.autocast(ids.device.type, enabled=False):
            return self.head(*features.to(self.head.weight.dtype).chunk(2)), weights
