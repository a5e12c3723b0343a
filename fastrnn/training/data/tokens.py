"""Tokenise pairs once, and cut batches from the result."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fastrnn._torch_compat import tree_map_only
from fastrnn.models import PairModel
from fastrnn.models.packing import Packing
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.data.vocabulary import Vocabulary

Tokenizer = PreTrainedTokenizerBase | Vocabulary

_CHUNK = 10_000


class Batch(NamedTuple):
    """The arguments of a `PairModel`."""

    ids: Tensor
    lengths: Tensor
    packing: Packing | None


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # (2, pairs, max_length)
    lengths: np.ndarray  # (2, pairs)
    truncated: int = 0  # sentences

    def __len__(self) -> int:
        return self.lengths.shape[1]

    def truncation(self) -> str:
        limit = self.ids.shape[2]
        return f"{self.truncated:,} of {2 * len(self):,} sentences truncated to {limit} tokens"

    def batch(
        self, indices: np.ndarray, model: PairModel, device: torch.device, *, bucketed: bool = False
    ) -> Batch:
        """Gather some pairs on `device`. `bucketed` keeps the shapes few, for compiled graphs."""
        lengths = torch.from_numpy(self.lengths[:, indices].flatten()).long()
        steps = self.ids.shape[2] if bucketed else max(int(lengths.max()), 1)
        ids = torch.from_numpy(self.ids[:, indices, :steps]).flatten(0, 1).long()
        batch = Batch(ids, lengths, model.plan(lengths, steps, bucketed=bucketed))
        return tree_map_only(Tensor, lambda tensor: send(tensor, device), batch)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for it."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def tokenize(pairs: Pairs, tokenizer: Tokenizer, max_length: int) -> Tokens:
    """Tokenise each sentence alone, into at most `max_length` tokens with the special ones."""

    def encode(texts: list[str], limit: int) -> list[list[int]]:
        if isinstance(tokenizer, Vocabulary):
            return [tokenizer.encode(text)[:limit] for text in texts]
        # A sentence that spells "[SEP]" or "<pad>" stays text.
        encoded = tokenizer(texts, truncation=True, max_length=limit, split_special_tokens=True)
        return encoded["input_ids"]

    texts = [*pairs.text_a, *pairs.text_b]
    ids = np.full((len(texts), max_length), tokenizer.pad_token_id or 0, dtype=np.int32)
    lengths = np.zeros(len(texts), dtype=np.int32)
    truncated = 0
    for start in range(0, len(texts), _CHUNK):
        chunk = texts[start : start + _CHUNK]
        # One token of slack shows which sentences do not fit.
        encoded = encode(chunk, max_length + 1)
        if long := [i for i, tokens in enumerate(encoded) if len(tokens) > max_length]:
            truncated += len(long)
            for i, tokens in zip(long, encode([chunk[i] for i in long], max_length), strict=True):
                encoded[i] = tokens
        for row, tokens in enumerate(encoded, start):
            ids[row, : len(tokens)], lengths[row] = tokens, len(tokens)
    shape = (2, len(pairs))
    return Tokens(ids.reshape(*shape, max_length), lengths.reshape(shape), truncated)
