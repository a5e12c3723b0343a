"""The frame of BSLA and its three ablations: encoder, BiLSTM, pooling and Manhattan head."""

from torch import Tensor

from fastrnn import LSTM, AttentionPooling
from fastrnn.models.base import PairModel
from fastrnn.models.embedding import WordEmbedding
from fastrnn.models.encoder import PackedEncoder
from fastrnn.models.packing import Packing
from fastrnn.models.parts import last_states, similarity_head, similarity_logits


class Siamese(PairModel):
    """Without `attention`, a sentence is the last state of each direction.

    `slope` and `centre` start the head; see `similarity_head`. The defaults suit BERT.
    """

    def __init__(
        self,
        source: PackedEncoder | WordEmbedding,
        hidden_size: int | None,
        *,
        attention: bool,
        aligned: bool = False,
        slope: float = 48.0,
        centre: float = 0.94,
    ) -> None:
        super().__init__()
        hidden_size = hidden_size or source.width
        self.aligned = aligned
        self.encoder = source if isinstance(source, PackedEncoder) else None
        self.embedding = source if isinstance(source, WordEmbedding) else None
        self.lstm = LSTM(source.width, hidden_size, batch_first=True, bidirectional=True)
        self.attention = AttentionPooling(2 * hidden_size) if attention else None
        self.head = similarity_head(2 * hidden_size, slope, centre)
        self.train()

    def plan(self, lengths: Tensor, steps: int, *, bucketed: bool = False) -> Packing | None:
        if self.encoder is None:
            return None
        return self.encoder.plan(lengths, steps, bucketed=bucketed)

    def _score(
        self, ids: Tensor, lengths: Tensor, packing: Packing | None
    ) -> tuple[Tensor, Tensor | None]:
        if self.encoder is None:
            assert self.embedding is not None
            tokens = self.embedding(ids)
        else:
            tokens = self.encoder(ids, lengths, packing or self.plan(lengths, ids.shape[1]))
        states, (h, _) = self.lstm(tokens, lengths=lengths)
        if self.attention is None:
            return similarity_logits(self.head, last_states(h)), None
        pooled, weights = self.attention(states, lengths)
        features = states * weights.unsqueeze(-1).to(states.dtype) if self.aligned else pooled
        return similarity_logits(self.head, features), weights
