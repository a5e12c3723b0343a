"""ABCNN-3 (Yin et al., 2016, "ABCNN: Attention-Based Convolutional Neural Network")."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrnn.models.base import PairModel
from fastrnn.models.embedding import WordEmbedding
from fastrnn.models.packing import Packing
from fastrnn.models.parts import both_ways, mean_over_tokens, partners, real_tokens

_WINDOW = 3


class ABCNN(PairModel):
    """Convolution blocks with attention before and after, and a logistic regression on the
    sentences' similarity at every level. Attention reaches a sentence's first `max_length` steps.
    """

    def __init__(
        self,
        embedding: WordEmbedding,
        hidden_size: int | None = None,
        *,
        blocks: int = 2,
        max_length: int = 25,
    ) -> None:
        super().__init__()
        hidden = hidden_size or 50
        self.embedding = embedding
        widths = [embedding.width] + [hidden] * (blocks - 1)
        self.blocks = nn.ModuleList(_Block(width, hidden, max_length) for width in widths)
        self.head = nn.Linear(blocks + 1, 1)
        # Nearer sentences score higher from the first step.
        nn.init.constant_(self.head.weight, 8.0 / (blocks + 1))
        nn.init.constant_(self.head.bias, -6.0)

    def _score(self, ids: Tensor, lengths: Tensor, packing: Packing | None) -> tuple[Tensor, None]:
        real = real_tokens(ids, lengths)
        x = self.embedding(ids) * real
        levels = [mean_over_tokens(x, real)]
        # A wide convolution makes each sentence longer.
        wide = F.pad(real, (0, 0, _WINDOW - 1, 0), value=True)
        for number, block in enumerate(self.blocks):
            x = block(_pool_windows(x, wide) * real if number else x, real) * wide
            levels.append(mean_over_tokens(x, wide))
        cosines = [F.cosine_similarity(p, q) for p, q in (level.chunk(2) for level in levels)]
        return self.head(torch.stack(cosines, 1)).squeeze(1), None


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int, max_length: int) -> None:
        super().__init__()
        self.attention_map = nn.Parameter(torch.randn(max_length, width) * 0.1)
        self.convolve = nn.Conv1d(2 * width, hidden, _WINDOW, padding=_WINDOW - 1)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        weights = _attention(x, real)[..., : len(self.attention_map)]
        attended = weights @ self.attention_map[: weights.shape[2]]
        return self.convolve(torch.cat([x, attended], 2).mT).tanh().mT


def _pool_windows(y: Tensor, wide: Tensor) -> Tensor:
    """Average a block's output by attention, back to the length of its input."""
    weighted = y * _attention(y, wide).sum(2, keepdim=True)
    steps = y.shape[1] - _WINDOW + 1
    return (
        sum((weighted[:, i : i + steps] for i in range(1, _WINDOW)), weighted[:, :steps]) / _WINDOW
    )


def _attention(x: Tensor, real: Tensor) -> Tensor:
    """1 / (1 + distance) between the real tokens of a pair, and 0 elsewhere."""
    first, second = x.chunk(2)
    # Equal words are common, and the faster form by products gives their distance as noise.
    distance = torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")
    return both_ways(1 / (1 + distance)) * real * partners(real).mT
