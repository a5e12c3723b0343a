"""Tokenise sentences once, and cut batches from the result."""

import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from fastrnn._torch_compat import tree_map_only
from fastrnn.models import PairModel
from fastrnn.models.packing import Packing
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.data.vocabulary import Vocabulary, split_words

Tokenizer = PreTrainedTokenizerBase | Vocabulary

_CHUNK = 10_000
_SHORTEST_BUCKET = 32


class Batch(NamedTuple):
    """The arguments of a `PairModel`."""

    ids: Tensor
    lengths: Tensor
    packing: Packing | None


@dataclass(frozen=True)
class Tokens:
    """Pairs have two sides, and single sentences one."""

    ids: np.ndarray  # those of all sentences, end to end
    lengths: np.ndarray  # (sides, items)
    limit: int
    truncated: int = 0  # sentences
    padding: int = 0
    # (sides, items): 0, but for a sentence that the model cannot read, a hash of its words
    unknown: np.ndarray | None = None

    def __len__(self) -> int:
        return self.lengths.shape[1]

    @cached_property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum().reshape(self.lengths.shape) - self.lengths

    def truncation(self) -> str:
        count = self.lengths.size
        return f"{self.truncated:,} of {count:,} sentences truncated to {self.limit} tokens"

    def sentence(self, side: int, item: int) -> list[int]:
        return self.ids[self.starts[side, item] :][: self.lengths[side, item]].tolist()

    def batch(
        self, indices: np.ndarray, model: PairModel, device: torch.device, *, bucketed: bool = False
    ) -> Batch:
        """Gather some items on `device`. `bucketed` keeps the shapes few, for compiled graphs."""
        sizes = self.lengths[:, indices].flatten()
        steps = max(int(sizes.max()), 1)
        if bucketed:
            steps = min(max(1 << (steps - 1).bit_length(), _SHORTEST_BUCKET), self.limit)
        ids = np.full((len(sizes), steps), self.padding)
        row, place = np.nonzero(np.arange(steps) < sizes[:, None])
        ids[row, place] = self.ids[self.starts[:, indices].flatten()[row] + place]
        lengths = torch.from_numpy(sizes).long()
        batch = Batch(torch.from_numpy(ids), lengths, model.plan(lengths, steps, bucketed=bucketed))
        return tree_map_only(Tensor, lambda tensor: send(tensor, device), batch)

    def by_length(self, indices: np.ndarray, most: int) -> Iterator[np.ndarray]:
        """Cut `indices` into batches of at most `most` padded tokens, or of one item."""
        steps = self.lengths[:, indices].max(0).clip(min=1)
        order, start = np.argsort(-steps, kind="stable"), 0
        while start < len(order):
            size = max(most // (len(self.lengths) * int(steps[order[start]])), 1)
            yield indices[order[start : start + size]]
            start += size


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device` without waiting for it."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def tokenize(items: Pairs | list[str], tokenizer: Tokenizer, limit: int) -> Tokens:
    """Tokenise each sentence alone, into at most `limit` tokens with the special ones."""

    def encode(texts: list[str], limit: int) -> list[list[int]]:
        if isinstance(tokenizer, Vocabulary):
            return [tokenizer.encode(text)[:limit] for text in texts]
        # A sentence that spells "[SEP]" or "<pad>" stays text.
        encoded = tokenizer(texts, truncation=True, max_length=limit, split_special_tokens=True)
        return encoded["input_ids"]

    texts = [*items.text_a, *items.text_b] if isinstance(items, Pairs) else items
    ids, lengths, unknown, truncated = [np.zeros(0, np.int32)], list[int](), list[int](), 0
    for start in range(0, len(texts), _CHUNK):
        chunk = [text.encode(errors="replace").decode() for text in texts[start : start + _CHUNK]]
        # One token of slack shows which sentences do not fit.
        encoded = encode(chunk, limit + 1)
        if long := [i for i, tokens in enumerate(encoded) if len(tokens) > limit]:
            truncated += len(long)
            for i, tokens in zip(long, encode([chunk[i] for i in long], limit), strict=True):
                encoded[i] = tokens
        ids.append(np.fromiter(chain.from_iterable(encoded), np.int32))
        lengths += map(len, encoded)
        unknown += _unknown(chunk, encoded, tokenizer)
    shape = 1 + isinstance(items, Pairs), len(items)
    sizes, hashes = (np.array(v, np.int64).reshape(shape) for v in (lengths, unknown))
    return Tokens(np.concatenate(ids), sizes, limit, truncated, tokenizer.pad_token_id or 0, hashes)


def _unknown(texts: list[str], encoded: list[list[int]], tokenizer: Any) -> Iterator[int]:
    """An encoder sees all unknown tokens as one, and cannot read a sentence if over 3/4 are.

    A vocabulary tells its unknown words apart, and fails only on a sentence without a known one.
    """
    words = isinstance(tokenizer, Vocabulary)
    unknown = set(tokenizer.unknown_ids) if words else {tokenizer.unk_token_id}
    skipped = unknown.union(() if words else tokenizer.all_special_ids)
    for text, ids in zip(texts, encoded, strict=True):
        if unknown.isdisjoint(ids):
            yield 0
            continue
        known = tokenizer.convert_ids_to_tokens([i for i in ids if i not in skipped])
        count = sum(any(map(str.isalnum, token)) for token in known)
        if count and (words or 3 * count >= sum(i in unknown for i in ids)):
            yield 0
            continue
        own = {word for word in split_words(text) if unicodedata.category(word[0])[0] != "P"}
        yield 1 + zlib.crc32(" ".join(sorted(own)).encode())
