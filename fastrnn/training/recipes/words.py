"""Make, save and rebuild a model that stands on word embeddings."""

import json
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from fastrnn.errors import InputError
from fastrnn.models import PairModel, WordEmbedding
from fastrnn.models.embedding import DEFAULT_WIDTH
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.data.vectors import read_vectors
from fastrnn.training.data.vocabulary import MAX_WORDS, Vocabulary, count_words
from fastrnn.training.settings import Settings

log = logging.getLogger(__name__)

_FIXED_WORDS = 50_000


@dataclass(frozen=True)
class WordRecipe:
    build: Callable[[WordEmbedding, Settings], PairModel]

    required = "vocabulary.json", "embedding.json"

    def create(self, settings: Settings, pairs: Pairs) -> tuple[WordEmbedding, Vocabulary]:
        counts = count_words([*pairs.text_a, *pairs.text_b])
        if settings.vectors is None:
            vocabulary = Vocabulary(_worth_learning(counts, {}), [])
            embedding = _embedding(vocabulary, settings.embedding_size or DEFAULT_WIDTH)
            log.info(f"embeddings: {len(vocabulary.learnt):,} words, learnt from scratch")
        else:
            vocabulary, embedding = _pretrained(settings.vectors, settings.embedding_size, counts)
        return embedding, vocabulary

    def save(self, model: Any, vocabulary: Vocabulary, assets: Path) -> None:
        vocabulary.save(assets / "vocabulary.json")
        (assets / "embedding.json").write_text(json.dumps({"width": model.embedding.width}))

    def restore(self, assets: Path) -> tuple[WordEmbedding, Vocabulary]:
        vocabulary = Vocabulary.load(assets / "vocabulary.json")
        width = json.loads((assets / "embedding.json").read_text())["width"]
        return _embedding(vocabulary, width), vocabulary

    @torch.no_grad()
    def carry_over(self, model: Any, old: Vocabulary, pairs: Pairs) -> tuple[Any, Vocabulary]:
        """The new pairs' words get learnt rows, which start as the rows that they had."""
        learnt = dict.fromkeys(old.learnt)
        met = _worth_learning(count_words([*pairs.text_a, *pairs.text_b]), old.ids)
        learnt |= dict.fromkeys(
            [word for word in met if word not in learnt][: MAX_WORDS - len(learnt)]
        )
        new = Vocabulary(list(learnt), [w for w in old.fixed if w not in learnt], old.shared_ids)
        shared = old.unknown_ids.stop
        rows = model.embedding(torch.tensor([*range(shared), *map(old.id, new.tokens[shared:])]))
        embedding = _embedding(new, model.embedding.width)
        embedding.weight.copy_(rows[: new.learnt_rows])
        embedding.fixed.copy_(rows[new.learnt_rows :])
        return embedding, new


def _embedding(vocabulary: Vocabulary, width: int) -> WordEmbedding:
    return WordEmbedding(vocabulary.learnt_rows, width, len(vocabulary.fixed))


def _worth_learning(counts: Counter[str], pretrained: dict[str, int]) -> list[str]:
    """Words met only once are left to the shared ids, which training thereby learns to use."""
    frequent = counts.most_common(MAX_WORDS)
    return [word for word, count in frequent if count > 1 or word in pretrained]


@torch.no_grad()
def _pretrained(
    path: str, width: int | None, counts: Counter[str]
) -> tuple[Vocabulary, WordEmbedding]:
    rows, table = read_vectors(path)
    if width not in (None, table.shape[1]):
        raise InputError(f"--embedding-size is {width}, but {path} has {table.shape[1]} numbers")
    covered = [word for word in counts if word in rows]
    if not covered:
        raise InputError(f"{path} has a vector for none of the training pairs' words")
    log.info(
        f"embeddings: the vectors cover {len(covered):,} of {len(counts):,} training words "
        f"({len(covered) / len(counts):.1%}), "
        f"and {sum(map(counts.__getitem__, covered)) / counts.total():.1%} of the tokens"
    )
    unmet = islice((word for word in rows if word not in counts), _FIXED_WORDS)
    vocabulary = Vocabulary(_worth_learning(counts, rows), list(unmet))
    embedding = _embedding(vocabulary, table.shape[1])
    known = [word for word in vocabulary.learnt if word in rows]
    vectors = torch.from_numpy(table[[rows[word] for word in known + vocabulary.fixed]])
    # Files differ in scale by a factor of ten, and the learning rates suit that of fresh rows.
    vectors *= embedding.weight.std() / vectors.square().mean().sqrt()
    embedding.weight[[vocabulary.ids[word] for word in known]] = vectors[: len(known)]
    embedding.fixed.copy_(vectors[len(known) :])
    return vocabulary, embedding
