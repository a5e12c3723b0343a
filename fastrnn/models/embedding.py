"""Word embeddings for the models without BERT."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEFAULT_WIDTH = 300


class WordEmbedding(nn.Module):
    """`words` learnt rows of `width` features, followed by `fixed_words` rows that never change.

    Fixed rows hold the pretrained vectors of words that training never meets. They cost the
    optimiser nothing.
    """

    fixed: Tensor

    def __init__(self, words: int, width: int = DEFAULT_WIDTH, fixed_words: int = 0) -> None:
        super().__init__()
        self.width = width
        self.weight = nn.Parameter(torch.randn(words, width))
        self.register_buffer("fixed", torch.zeros(fixed_words, width))

    def forward(self, ids: Tensor) -> Tensor:
        """Return each id's row, as (*ids.shape, width)."""
        if not len(self.fixed):
            return F.embedding(ids, self.weight)
        learnt = ids < len(self.weight)
        return torch.where(
            learnt.unsqueeze(-1),
            F.embedding(ids * learnt, self.weight),
            F.embedding((ids - len(self.weight)) * ~learnt, self.fixed),
        )
