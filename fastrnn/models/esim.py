"""Sequential ESIM (Chen et al., 2017, "Enhanced LSTM for Natural Language Inference")."""

import torch
from torch import Tensor, nn

from fastrnn import LSTM
from fastrnn.models.base import PairModel
from fastrnn.models.dropout import Dropout
from fastrnn.models.embedding import WordEmbedding
from fastrnn.models.packing import Packing
from fastrnn.models.parts import align, mean_over_tokens, real_tokens, side_by_side


class ESIM(PairModel):
    """Encodes, aligns the sentences softly, composes with a second BiLSTM, and pools."""

    def __init__(
        self, embedding: WordEmbedding, hidden_size: int | None = None, *, dropout: float = 0.2
    ) -> None:
        super().__init__()
        hidden = hidden_size or embedding.width
        self.embedding = embedding
        self.dropout = Dropout(dropout)
        self.encode = LSTM(embedding.width, hidden, batch_first=True, bidirectional=True)
        self.project = nn.Sequential(nn.Linear(8 * hidden, hidden), nn.ReLU(), self.dropout)
        self.compose = LSTM(hidden, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(
            nn.Linear(8 * hidden, hidden), nn.Tanh(), self.dropout, nn.Linear(hidden, 1)
        )

    def _score(self, ids: Tensor, lengths: Tensor, packing: Packing | None) -> tuple[Tensor, None]:
        real = real_tokens(ids, lengths)
        x, _ = self.encode(self.dropout(self.embedding(ids)), lengths=lengths)
        aligned = align(x, real)
        enhanced = torch.cat([x, aligned, x - aligned, x * aligned], 2)
        v, _ = self.compose(self.project(enhanced), lengths=lengths)
        largest = v.masked_fill(~real, -1.0).max(1).values  # an LSTM's output is above -1
        pooled = side_by_side(torch.cat([mean_over_tokens(v, real), largest], 1))
        return self.head(self.dropout(pooled)).squeeze(1), None
