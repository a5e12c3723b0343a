"""A model's results for many pairs or sentences, in batches of like length. Always in float32."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fastrnn.models import PairModel
from fastrnn.training.data.tokens import Batch, Tokens
from fastrnn.training.runs.progress import progress_bar

_TOKENS_PER_BATCH = 3200
_NO_MATCH = -30.0  # as a logit


def batches(
    model: PairModel, tokens: Tokens, indices: np.ndarray, title: str, progress: bool
) -> Iterator[tuple[np.ndarray, Batch]]:
    model.eval()
    device, done = next(model.parameters()).device, 0
    with progress_bar(title, len(indices), progress) as advance:
        for chosen in tokens.by_length(indices, _TOKENS_PER_BATCH):
            yield chosen, tokens.batch(chosen, model, device)
            advance(done := done + len(chosen), "")


@torch.no_grad()
def infer(
    model: PairModel, tokens: Tokens, indices: np.ndarray, *, progress: bool = False
) -> Iterator[tuple[np.ndarray, Tensor, Tensor | None]]:
    """Yield each batch's indices, logits and attention weights."""
    for chosen, batch in batches(model, tokens, indices, "scoring", progress):
        logits, weights = model.score(*batch)
        if tokens.unknown is not None:
            logits = rule_out_unknown(logits, *tokens.unknown[:, chosen])
        yield chosen, logits, weights


def rule_out_unknown(logits: Tensor, first: np.ndarray, second: np.ndarray) -> Tensor:
    """Two sentences that the model cannot read are no match, unless their words are the same."""
    if not (first.any() and second.any()):
        return logits
    apart = torch.from_numpy((first != second) & (first != 0) & (second != 0))
    return logits.masked_fill(apart.to(logits.device), _NO_MATCH)
