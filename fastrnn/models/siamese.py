"""The frame of BSLA and its three ablations: encoder, BiLSTM, pooling and Manhattan head."""

import torch
from torch import Tensor, nn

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

    @torch.no_grad()
    def start_as_mean(self) -> None:
        """Set the layers so that a sentence's vector is about the mean of its tokens', rotated.

        What a pretrained encoder knows of sentences then reaches the head from the first step.
        """
        for name, parameter in self.lstm.named_parameters():
            entry, forget, candidate, output = parameter.chunk(4)
            if name.startswith("weight_ih"):
                nn.init.orthogonal_(candidate, 1.3)
            else:
                candidate.mul_(0.1 * name.startswith("weight"))
            for gate, openness in ((entry, 1.0), (forget, -1.0), (output, 1.0)):
                if name.startswith("weight_ih"):
                    gate.mul_(0.3)
                elif name.startswith("bias_ih"):
                    gate.fill_(openness)
        if self.attention is not None:
            self.attention.vector.mul_(0.1)

    def plan(self, lengths: Tensor, steps: int, *, bucketed: bool = False) -> Packing | None:
        if self.encoder is None:
            return None
        return self.encoder.plan(lengths, steps, bucketed=bucketed)

    def embed(self, ids: Tensor, lengths: Tensor, packing: Packing | None = None) -> Tensor:
        """Return what `head` compares, for any number of sentences. Unless aligned, a vector."""
        return self._features(ids, lengths, packing)[0]

    def _score(
        self, ids: Tensor, lengths: Tensor, packing: Packing | None
    ) -> tuple[Tensor, Tensor | None]:
        features, weights = self._features(ids, lengths, packing)
        return similarity_logits(self.head, features), weights

    def _features(
        self, ids: Tensor, lengths: Tensor, packing: Packing | None
    ) -> tuple[Tensor, Tensor | None]:
        if self.encoder is None:
            assert self.embedding is not None
            tokens = self.embedding(ids)
        else:
            tokens = self.encoder(ids, lengths, packing or self.plan(lengths, ids.shape[1]))
        states, (h, _) = self.lstm(tokens, lengths=lengths)
        if self.attention is None:
            return last_states(h), None
        pooled, weights = self.attention(states, lengths)
        return states * weights.unsqueeze(-1).to(states.dtype) if self.aligned else pooled, weights
