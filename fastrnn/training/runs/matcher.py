"""Use a trained model: score pairs, search, and find duplicates."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import fastrnn
from fastrnn.errors import InputError
from fastrnn.models.siamese import Siamese
from fastrnn.training.data.pairs import Pairs, Source, as_list, labelled_pairs, read_pairs
from fastrnn.training.data.tokens import Tokens, tokenize
from fastrnn.training.runs.folder import RunFolder
from fastrnn.training.runs.inference import batches, infer
from fastrnn.training.runs.metrics import report
from fastrnn.training.runs.search import MAX_HITS, Encoded, matching, nearest
from fastrnn.training.settings import Columns

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """`attention_a` and `attention_b`, when asked for, pair each token with its weight."""

    text_a: str
    text_b: str
    probability: float
    same: bool
    attention_a: list[tuple[str, float]] | None = None
    attention_b: list[tuple[str, float]] | None = None


class Hit(NamedTuple):
    """A sentence of the corpus, its place there, and the chance that it matches the query."""

    index: int  # type: ignore[assignment]
    text: str
    probability: float


class Matcher:
    """The best epoch of a run folder. It needs no network and unpickles nothing.

    `freeze` is a dtype for `fastrnn.freeze`, which serves the recurrent layers on the CPU.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        device: str | None = None,
        *,
        progress: bool = False,
        freeze: torch.dtype | None = None,
    ) -> None:
        folder = RunFolder(path)
        self.settings = folder.read_manifest()["settings"]
        self.progress = progress
        self.model, self.tokenizer, self.threshold = folder.load()
        self.model.to(
            device or ("cuda" if torch.cuda.is_available() and not freeze else "cpu")
        ).eval()
        try:
            self.model = fastrnn.freeze(self.model, freeze) if freeze else self.model
        except ValueError as error:
            raise InputError(str(error)) from error

    def predict(
        self, pairs: Pairs | pd.DataFrame | Iterable[tuple[str, str]], *, attention: bool = False
    ) -> list[Prediction]:
        """Score pairs of sentences, and keep their order."""
        if isinstance(pairs, pd.DataFrame | Mapping):
            count, pairs = len(pd.DataFrame(pairs)), read_pairs(pairs, labelled=False)
            if len(pairs) != count:
                raise InputError("the DataFrame has empty rows; drop them")
        elif not isinstance(pairs, Pairs):
            rows = list(pairs)
            if any(isinstance(row, str | Mapping) or len(row) != 2 for row in rows):
                raise InputError("expected a list of (sentence, sentence) pairs")
            pairs = Pairs([row[0] for row in rows], [row[1] for row in rows])
        tokens = self._tokenize(pairs)
        predictions: list[Any] = [None] * len(pairs)
        results = infer(self.model, tokens, np.arange(len(pairs)), progress=self.progress)
        for chosen, logits, weights in results:
            if attention and weights is None:
                raise InputError(f"the model {self.settings.model} has no attention weights")
            probabilities = logits.double().sigmoid().tolist()
            for row, (i, p) in enumerate(zip(chosen, probabilities, strict=True)):
                weighed = [
                    self._weigh(tokens.sentence(side, i), weights[side * len(chosen) + row])
                    for side in (0, 1)
                    if attention and weights is not None
                ]
                same = p >= self.threshold
                predictions[i] = Prediction(pairs.text_a[i], pairs.text_b[i], p, same, *weighed)
        return predictions

    def evaluate(self, source: Source, columns: Columns | None = None) -> dict[str, Any]:
        """Return the scores at the threshold chosen on dev, and under `at_half` those at 0.5."""
        pairs = labelled_pairs(source, columns)
        assert pairs.labels is not None
        probabilities = np.array([prediction.probability for prediction in self.predict(pairs)])
        return report(pairs.labels, probabilities, self.threshold)

    def embed(self, sentences: Iterable[str]) -> Tensor:
        """Return a row for each sentence, on the model's device. `model.head` compares them."""
        return self._encode(as_list(sentences)).vectors

    def search(self, queries: Iterable[str], corpus: Iterable[str], k: int = 5) -> list[list[Hit]]:
        """Return for each query the `k` sentences of `corpus` that match it best, best first."""
        asked, texts, head = as_list(queries), as_list(corpus), self._siamese().head
        if k < 1 or min(k, len(texts)) * len(asked) > MAX_HITS:
            raise InputError(f"k must be at least 1, and give at most {MAX_HITS:,} hits in all")
        (vectors, unknown), n = self._encode(asked + texts), len(asked)
        sides = Encoded(vectors[:n], unknown[:n]), Encoded(vectors[n:], unknown[n:])
        return [
            [Hit(i, texts[i], probability) for i, probability in zip(*found, strict=True)]
            for found in nearest(head, *sides, k, self.progress)
        ]

    def duplicates(
        self, sentences: Iterable[str], threshold: float | None = None
    ) -> list[tuple[int, int, float]]:
        """Return `(i, j, probability)` for each i < j at or over the threshold, in that order.

        The threshold is the run's own by default.
        """
        threshold = self.threshold if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise InputError(f"--threshold must be from 0 to 1, not {threshold}")
        encoded = self._encode(as_list(sentences))
        return matching(self._siamese().head, encoded, threshold, self.progress)

    def _siamese(self) -> Siamese:
        if not isinstance(self.model, Siamese) or self.model.aligned:
            name = self.settings.model + " with --head aligned" * isinstance(self.model, Siamese)
            raise InputError(
                f"{name} reads two sentences together, and has no vector for one; "
                "train bsla, bsl, sla or siamese-lstm, with the pooled head"
            )
        return self.model

    @torch.no_grad()
    def _encode(self, texts: list[str]) -> Encoded:
        model = self._siamese()
        if not all(isinstance(text, str) for text in texts):
            raise InputError("every sentence must be a string")
        numbers: dict[str, int] = {}
        places = np.array([numbers.setdefault(text, len(numbers)) for text in texts], np.int64)
        firsts = np.unique(places, return_index=True)[1]
        tokens = self._tokenize(list(numbers))
        vectors = model.head.weight.new_empty(len(texts), model.head.dim)
        for chosen, batch in batches(
            model, tokens, np.arange(len(tokens)), "encoding", self.progress
        ):
            vectors[firsts[chosen]] = model.embed(*batch)
        repeats = np.flatnonzero(firsts[places] != np.arange(len(texts)))
        vectors[repeats] = vectors[firsts[places[repeats]]]
        assert tokens.unknown is not None
        return Encoded(vectors, tokens.unknown[0, places])

    def _tokenize(self, items: Pairs | list[str]) -> Tokens:
        limit = max(self.tokenizer.model_max_length, self.settings.max_length)
        tokens = tokenize(items, self.tokenizer, limit)
        if tokens.truncated:
            log.warning(tokens.truncation())
        return tokens

    def _weigh(self, ids: list[int], weights: Tensor) -> list[tuple[str, float]]:
        return list(zip(self.tokenizer.convert_ids_to_tokens(ids), weights.tolist(), strict=False))
