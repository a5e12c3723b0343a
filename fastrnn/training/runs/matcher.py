"""Score and evaluate pairs with a trained model."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrnn.errors import InputError
from fastrnn.models import PairModel
from fastrnn.training.data.pairs import Pairs, Source, labelled_pairs
from fastrnn.training.data.tokens import Tokens, tokenize
from fastrnn.training.runs.folder import RunFolder
from fastrnn.training.runs.metrics import report
from fastrnn.training.runs.progress import progress_bar
from fastrnn.training.settings import Columns

log = logging.getLogger(__name__)

_TOKENS_PER_BATCH = 3200


@dataclass(frozen=True)
class Prediction:
    """`attention_a` and `attention_b`, when asked for, pair each token with its weight."""

    text_a: str
    text_b: str
    probability: float
    same: bool
    attention_a: list[tuple[str, float]] | None = None
    attention_b: list[tuple[str, float]] | None = None


@torch.no_grad()
def infer(
    model: PairModel, tokens: Tokens, indices: np.ndarray, *, progress: bool = False
) -> Iterator[tuple[np.ndarray, Tensor, Tensor | None]]:
    """Yield each batch's indices, logits and attention weights. Always in float32."""
    model.eval()
    device = next(model.parameters()).device
    size = max(_TOKENS_PER_BATCH // (2 * tokens.ids.shape[2]), 1)
    with progress_bar("scoring", len(indices), progress) as advance:
        for start in range(0, len(indices), size):
            chosen = indices[start : start + size]
            yield chosen, *model.score(*tokens.batch(chosen, model, device))
            advance(start + len(chosen), "")


class Matcher:
    """The best epoch of a run folder. It needs no network and unpickles nothing."""

    def __init__(
        self, path: str | PathLike[str], device: str | None = None, *, progress: bool = False
    ) -> None:
        folder = RunFolder(path)
        manifest = folder.read_manifest()
        if "result" not in manifest and not folder.weights.exists():
            raise InputError(f"{path} has not finished an epoch; train on with --resume")
        self.settings = manifest["settings"]
        self.progress = progress
        weights, notes = folder.read_tensors(folder.weights)
        self.model, self.tokenizer = folder.rebuild(self.settings)
        with folder.reading(folder.weights):
            self.model.load_state_dict(weights)
            self.threshold: float = manifest.get("result", notes)["threshold"]
        self.model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()

    def predict(
        self, pairs: Pairs | Iterable[tuple[str, str]], *, attention: bool = False
    ) -> list[Prediction]:
        """Score pairs of sentences, and keep their order."""
        if not isinstance(pairs, Pairs):
            rows = list(pairs)
            if any(isinstance(row, str) or len(row) != 2 for row in rows):
                raise InputError("expected a list of (sentence, sentence) pairs")
            pairs = Pairs([row[0] for row in rows], [row[1] for row in rows])
        tokens = tokenize(pairs, self.tokenizer, self.settings.max_length)
        if tokens.truncated:
            log.info(tokens.truncation())
        everything = np.arange(len(pairs))
        predictions = []
        for chosen, logits, weights in infer(
            self.model, tokens, everything, progress=self.progress
        ):
            if attention and weights is None:
                raise InputError(f"the model {self.settings.model} has no attention weights")
            for row, (i, p) in enumerate(
                zip(chosen, logits.double().sigmoid().tolist(), strict=True)
            ):
                weighed = [
                    self._weigh(tokens, side, i, weights[side * len(chosen) + row])
                    for side in (0, 1)
                    if attention and weights is not None
                ]
                same = p >= self.threshold
                predictions.append(Prediction(pairs.text_a[i], pairs.text_b[i], p, same, *weighed))
        return predictions

    def evaluate(self, source: Source, columns: Columns | None = None) -> dict[str, Any]:
        """Return the scores at the threshold chosen on dev, and under `at_half` those at 0.5."""
        pairs = labelled_pairs(source, columns)
        assert pairs.labels is not None
        probabilities = np.array([prediction.probability for prediction in self.predict(pairs)])
        return report(pairs.labels, probabilities, self.threshold)

    def _weigh(
        self, tokens: Tokens, side: int, pair: int, weights: Tensor
    ) -> list[tuple[str, float]]:
        ids = tokens.ids[side, pair, : tokens.lengths[side, pair]].tolist()
        return list(zip(self.tokenizer.convert_ids_to_tokens(ids), weights.tolist(), strict=False))
