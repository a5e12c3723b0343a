"""Compare all sentences with all others, a tile at a time, so that memory follows the hits."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrnn import ManhattanHead
from fastrnn.errors import InputError
from fastrnn.training.runs.inference import rule_out_unknown
from fastrnn.training.runs.progress import progress_bar

MAX_HITS = 20_000_000
_ROWS, _COLUMNS = 512, 4096


class Encoded(NamedTuple):
    vectors: Tensor
    unknown: np.ndarray  # see Tokens


def _tiles(
    head: ManhattanHead, a: Encoded, b: Encoded, top: int, first_column: int
) -> Iterator[tuple[int, Tensor]]:
    rows = slice(top, top + _ROWS)
    for left in range(first_column, len(b.vectors), _COLUMNS):
        columns = slice(left, left + _COLUMNS)
        logits = head.all_pairs(a.vectors[rows], b.vectors[columns])
        yield left, rule_out_unknown(logits, a.unknown[rows, None], b.unknown[None, columns])


@torch.no_grad()
def nearest(
    head: ManhattanHead, queries: Encoded, corpus: Encoded, k: int, progress: bool
) -> Iterator[tuple[list[int], list[float]]]:
    """Yield each query's best `k` places in the corpus, and their probabilities."""
    with progress_bar("searching", len(queries.vectors), progress) as advance:
        for top in range(0, len(queries.vectors), _ROWS):
            best = queries.vectors[top : top + _ROWS, :0]
            places = best.long()
            for left, logits in _tiles(head, queries, corpus, top, 0):
                values, columns = logits.topk(min(k, logits.shape[1]))
                best = torch.cat([best, values], 1)
                best, order = (t[:, :k] for t in best.sort(descending=True, stable=True))
                places = torch.cat([places, columns + left], 1).gather(1, order)
            yield from zip(places.tolist(), best.double().sigmoid().tolist(), strict=True)
            advance(top + len(best), "")


@torch.no_grad()
def matching(
    head: ManhattanHead, sentences: Encoded, threshold: float, progress: bool
) -> list[tuple[int, int, float]]:
    """Return (i, j, probability) for each i < j at or over the threshold, in order."""
    # One growing buffer: a small array kept from each tile stops malloc from reusing the tiles.
    count, found = len(sentences.vectors), array("d")
    least = torch.tensor(threshold).double().sub(1e-15).clamp(min=0).logit().item() - 1e-3
    with progress_bar("comparing pairs", count * (count - 1) // 2, progress) as advance:
        for top in range(0, count, _ROWS):
            for left, logits in _tiles(head, sentences, sentences, top, top):
                i, j = (logits >= least).nonzero(as_tuple=True)
                table = torch.stack([i + top, j + left, logits[i, j].double().sigmoid()], 1).cpu()
                table = table[(table[:, 0] < table[:, 1]) & (table[:, 2] >= threshold)]
                found.frombytes(table.numpy().tobytes())
                if (hits := len(found) // 3) > MAX_HITS:
                    raise InputError(f"over {MAX_HITS:,} pairs match; raise --threshold")
            rest = max(count - top - _ROWS, 0)
            advance((count * (count - 1) - rest * (rest - 1)) // 2, f"{hits:,} found")
    first, second, probabilities = np.asarray(found).reshape(-1, 3).T
    order = np.lexsort((second, first))
    columns = first[order].astype(int), second[order].astype(int), probabilities[order]
    return list(zip(*(column.tolist() for column in columns), strict=True))
