"""Divide and sample pairs, by seed."""

import numpy as np

from fastrnn.errors import InputError
from fastrnn.training.data.pairs import Pairs, Source, labelled_pairs
from fastrnn.training.settings import Columns, Settings


def sample(pairs: Pairs, limit: int | None, rng: np.random.Generator) -> Pairs:
    return pairs.take(np.sort(rng.permutation(len(pairs))[:limit]))


def run_splits(
    train: Source, dev: Source | None, columns: Columns | None, settings: Settings
) -> dict[str, Pairs]:
    """Return the pairs that a run trains on, and those that choose its epoch and threshold."""
    rng = np.random.default_rng(settings.seed)
    training = labelled_pairs(train, columns)
    if dev is not None:
        held = labelled_pairs(dev, columns)
    else:
        # A few pairs to train on should not wait for a tenth of a large file to be scored.
        used = min(len(training), settings.max_pairs or len(training))
        count = max(round(settings.holdout * used), 1)
        order = rng.permutation(len(training))
        training, held = training.take(order[count:]), training.take(order[:count])
    training = sample(training, settings.max_pairs, rng)
    if len(set(training.labels or ())) < 2:
        raise InputError(f"the {len(training):,} pairs to train on must include both labels")
    return {"train": training, "dev": sample(held, settings.max_dev_pairs, rng)}


def paper_split(pairs: Pairs, held: list[str], seed: int) -> dict[str, Pairs]:
    """Draw a balanced set for each name in `held`, a ninth as large as what is left to train on."""
    rng, labels = np.random.default_rng(seed), np.array(pairs.labels)
    classes = [rng.permutation(np.flatnonzero(labels == label)) for label in (0, 1)]
    rarest = min(map(len, classes))
    # Training keeps at least half of a rare label.
    half = min(max(round(len(pairs) / (9 + len(held)) / 2), 1), rarest // (2 * len(held)))
    if not half:
        raise InputError(
            f"too few pairs to split: one label has only {rarest}; give more, or --dev and --test"
        )
    shares = {name: slice(i * half, (i + 1) * half) for i, name in enumerate(held)}
    shares["train"] = slice(len(held) * half, None)
    return {
        name: pairs.take(np.sort(np.concatenate([members[share] for members in classes])))
        for name, share in shares.items()
    }
