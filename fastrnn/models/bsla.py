"""BSLA: BERT, a Siamese BiLSTM and attention (Meng, Shan, Wan and Jia, 2022)."""

from typing import TYPE_CHECKING

from torch import Tensor

from fastrnn import LSTM, AttentionPooling, ManhattanHead
from fastrnn.models.base import PairModel
from fastrnn.models.encoder import PackedEncoder
from fastrnn.models.packing import Packing

if TYPE_CHECKING:
    from transformers import PreTrainedModel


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
        return self.head(*features.chunk(2)), weights
