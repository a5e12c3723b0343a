"""Lay sentences end to end in full rows, so that an encoder does no work on padding."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# A token attends to its whole row, so rows are as narrow as a tight fill allows.
_NARROWEST = 36
_WIDTHS_TRIED = 12
# Compiled graphs want few shapes: LCQMC's batches of 64 pairs fall into about three of these.
_BUCKET_WIDTH = 64
_BUCKET_ROWS = 2


class Packing(NamedTuple):
    """Where each token of a batch lies in the packed rows."""

    sentence: Tensor  # (rows, width): the sentence in each slot, -1 in a spare one
    position: Tensor  # (rows, width): the token's place in that sentence
    slot: Tensor  # (sentences, steps): the flat slot of each token, 0 past a sentence's end


def pack(lengths: list[int], steps: int, *, bucketed: bool = False) -> Packing:
    """Plan the rows for sentences that are padded to `steps`.

    `bucketed` rounds the shape up so that a whole training run meets only a few.
    """
    if not all(0 <= length <= steps for length in lengths):
        raise ValueError(f"lengths must lie between 0 and the number of steps, {steps}")
    if bucketed:
        width = _round_up(steps, _BUCKET_WIDTH)
        rows = _fill(lengths, width)
        rows += [[]] * (-len(rows) % _BUCKET_ROWS)
    else:
        width, rows = _tightest(lengths)
    return lay_out(lengths, steps, rows, width)


def lay_out(lengths: list[int], steps: int, rows: list[list[int]], width: int) -> Packing:
    """Build the index tensors for `rows`, each a list of the sentences that it holds."""
    starts = [0] * len(lengths)
    for number, row in enumerate(rows):
        start = number * width
        for member in row:
            starts[member] = start
            start += lengths[member]
    owner, place = np.nonzero(np.arange(steps) < np.array(lengths)[:, None])
    slots = np.array(starts)[owner] + place
    sentence = np.full((len(rows), width), -1, dtype=np.int64)
    position = np.zeros_like(sentence)
    slot = np.zeros((len(lengths), steps), dtype=np.int64)
    sentence.flat[slots], position.flat[slots], slot[owner, place] = owner, place, slots
    return Packing(*map(torch.from_numpy, (sentence, position, slot)))


def _tightest(lengths: list[int]) -> tuple[int, list[list[int]]]:
    """Return the width, and its rows, that leave the fewest spare slots."""
    total = max(sum(lengths), 1)
    narrowest = max(*lengths, min(total, _NARROWEST))
    widths = sorted(range(narrowest, narrowest + _WIDTHS_TRIED), key=lambda w: _round_up(total, w))
    best_width, best_rows = widths[0], _fill(lengths, widths[0])
    for width in widths[1:]:
        slots = best_width * len(best_rows)
        if _round_up(total, width) >= slots:
            break
        rows = _fill(lengths, width)
        if width * len(rows) < slots:
            best_width, best_rows = width, rows
    return best_width, best_rows


def _fill(lengths: list[int], width: int) -> list[list[int]]:
    """Start each row with the longest sentence left, and complete it by an exact subset sum."""
    waiting = sorted(range(len(lengths)), key=lambda i: -lengths[i])
    rows = []
    while waiting:
        row = [waiting.pop(0)]
        room = width - lengths[row[0]]
        fits = (2 << room) - 1
        # Bit n of sums[k] says that some of the first k waiting sentences add up to n.
        sums = [1]
        for member in waiting:
            if sums[-1] >> room:
                break
            sums.append((sums[-1] | sums[-1] << lengths[member]) & fits)
        target = sums[-1].bit_length() - 1
        for k in reversed(range(len(sums) - 1)):
            if not sums[k] >> target & 1:
                row.append(waiting.pop(k))
                target -= lengths[row[-1]]
        rows.append(row)
    return rows


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
