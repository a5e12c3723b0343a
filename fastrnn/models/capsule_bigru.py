"""Capsule-BiGRU: our reading of an outline of Zhao et al. (2021), not their exact model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrnn import GRU
from fastrnn.models import parts
from fastrnn.models.base import PairModel
from fastrnn.models.embedding import WordEmbedding
from fastrnn.models.packing import Packing

_CAPSULES, _CAPSULE_SIZE, _ROUTING_ROUNDS = 8, 16, 3


class CapsuleBiGRU(PairModel):
    """Co-attention, then capsules for local and a BiGRU for global features.

    The logit is the mean of the two kinds of features' Manhattan similarities.
    """

    def __init__(self, embedding: WordEmbedding, hidden_size: int | None = None) -> None:
        super().__init__()
        hidden = hidden_size or 100
        self.embedding = embedding
        self.mix = nn.Linear(2 * embedding.width, hidden)
        self.convolve = nn.Conv1d(hidden, hidden, 3, padding=1)
        self.vote = nn.Linear(hidden, _CAPSULES * _CAPSULE_SIZE, bias=False)
        self.gru = GRU(hidden, hidden, batch_first=True, bidirectional=True)
        self.head = nn.ModuleList(
            parts.similarity_head(dim, slope=48, centre=0.95)
            for dim in (_CAPSULES * _CAPSULE_SIZE, 2 * hidden)
        )

    def _score(self, ids: Tensor, lengths: Tensor, packing: Packing | None) -> tuple[Tensor, None]:
        real = parts.real_tokens(ids, lengths)
        x = self.embedding(ids)
        aligned = parts.align(x, real, self.embedding.width**-0.5)
        x = self.mix(torch.cat([x, aligned], 2)).tanh() * real
        primary = _squash(self.convolve(x.mT).mT.relu()) * real
        local = _route(self.vote(primary).unflatten(2, (_CAPSULES, _CAPSULE_SIZE)))
        overall = parts.last_states(self.gru(x, lengths=lengths)[1])
        near, far = map(parts.similarity_logits, self.head, (local, overall))  # type: ignore[arg-type]
        return (near + far) / 2, None


def _squash(x: Tensor) -> Tensor:
    """Shrink each vector to a length under 1 (Sabour, Frosst and Hinton, 2017)."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x * (length / (1 + length.square()))


def _route(votes: Tensor) -> Tensor:
    """Dynamic routing of (sentences, steps, capsules, size), which is zero in the padding."""
    agreement = torch.zeros_like(votes[..., :1])
    for remaining in reversed(range(_ROUTING_ROUNDS)):
        capsules = _squash((F.softmax(agreement, 2) * votes).sum(1, keepdim=True))
        if remaining:
            agreement = agreement + (votes * capsules).sum(3, keepdim=True)
    return capsules.flatten(1)
