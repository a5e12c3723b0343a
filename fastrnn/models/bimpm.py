"""BiMPM (Wang, Hamza and Florian, 2017, "Bilateral Multi-Perspective Matching")."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrnn import LSTM
from fastrnn.models.base import PairModel
from fastrnn.models.dropout import Dropout
from fastrnn.models.embedding import WordEmbedding
from fastrnn.models.packing import Packing
from fastrnn.models.parts import both_ways, last_states, partners, real_tokens, side_by_side

_BELOW_ANY_COSINE = -2.0


class BiMPM(PairModel):
    """Matches each token against the other sentence in four ways, and aggregates with a BiLSTM.

    Words enter by their embeddings alone, without the paper's character LSTM.
    """

    def __init__(
        self,
        embedding: WordEmbedding,
        hidden_size: int | None = None,
        *,
        perspectives: int = 20,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        hidden = hidden_size or 100
        self.embedding = embedding
        self.dropout = Dropout(dropout)
        self.context = LSTM(embedding.width, hidden, batch_first=True, bidirectional=True)
        self.perspectives = nn.Parameter(torch.randn(2, 4, perspectives, hidden) * 0.1)
        self.aggregate = LSTM(8 * perspectives, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(
            nn.Linear(4 * hidden, 2 * hidden), nn.Tanh(), self.dropout, nn.Linear(2 * hidden, 1)
        )

    def _score(self, ids: Tensor, lengths: Tensor, packing: Packing | None) -> tuple[Tensor, None]:
        absent = ~partners(real_tokens(ids, lengths)).mT
        states, (h, _) = self.context(self.dropout(self.embedding(ids)), lengths=lengths)
        matches = [
            match
            for x, last, weights in zip(states.chunk(2, 2), h, self.perspectives, strict=True)
            for match in _matches(x, last, absent, weights.square())
        ]
        _, (h, _) = self.aggregate(self.dropout(torch.cat(matches, 2)), lengths=lengths)
        return self.head(self.dropout(side_by_side(last_states(h)))).squeeze(1), None


def _matches(x: Tensor, last: Tensor, absent: Tensor, squares: Tensor) -> list[Tensor]:
    """Return one direction's four matchings, each (sentences, steps, perspectives)."""
    full, pooling, attentive, max_attentive = squares
    other = partners(x)
    first, second = F.normalize(x, dim=2).chunk(2)
    cosines = both_ways(first @ second.mT)
    nearest = cosines.masked_fill(absent, _BELOW_ANY_COSINE).argmax(2, keepdim=True)
    every = _every_cosine(x, pooling).masked_fill(absent.unsqueeze(1), _BELOW_ANY_COSINE)
    return [
        _cosine(x, partners(last).unsqueeze(1), full),
        every.max(3).values.mT,
        # The paper divides this sum by that of the cosines, which can vanish and only rescales it.
        _cosine(x, cosines @ other, attentive),
        _cosine(x, other.gather(1, nearest.expand_as(other)), max_attentive),
    ]


def _inverse_norm(x: Tensor, squares: Tensor) -> Tensor:
    return (F.linear(x * x, squares) + 1e-8).rsqrt()


def _cosine(a: Tensor, b: Tensor, squares: Tensor) -> Tensor:
    """cos(w * a, w * b) for each perspective w, given as `squares` = w * w."""
    return F.linear(a * b, squares) * _inverse_norm(a, squares) * _inverse_norm(b, squares)


def _every_cosine(x: Tensor, squares: Tensor) -> Tensor:
    """Return (sentences, perspectives, steps, the other sentence's steps)."""
    first, second = x.chunk(2)
    products = (first.unsqueeze(1) * squares.unsqueeze(1)).flatten(1, 2) @ second.mT
    rows, columns = _inverse_norm(x, squares).mT.chunk(2)
    table = products.unflatten(1, (len(squares), -1))
    return both_ways(table * rows.unsqueeze(3) * columns.unsqueeze(2))
