"""Scores of a binary classifier, and the choice of its threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, precision_recall_fscore_support, roc_curve


def scores(labels: Sequence[int], probabilities: np.ndarray, threshold: float) -> dict[str, float]:
    """Accuracy, precision, recall and F1, as fractions, with "same" from `threshold` up."""
    answers = (probabilities >= threshold).astype(int)
    precision, recall, f1, _ = precision_recall_fscore_support(
        labels, answers, average="binary", zero_division=0
    )
    return {
        "accuracy": float(accuracy_score(labels, answers)),
        "precision": float(precision),
        "recall": float(recall),
        "f1": float(f1),
    }


def report(labels: Sequence[int], probabilities: np.ndarray, threshold: float) -> dict[str, Any]:
    """The scores at `threshold`, and under `at_half` those at 0.5."""
    return {
        "pairs": len(labels),
        **scores(labels, probabilities, threshold),
        "threshold": threshold,
        "at_half": scores(labels, probabilities, 0.5),
    }


def best_threshold(labels: Sequence[int], probabilities: np.ndarray) -> float:
    """Return the most accurate threshold, halfway between two scores; of equals, nearest 0.5."""
    positives = sum(labels)
    if positives in (0, len(labels)):
        return 0.5
    false_rate, true_rate, cuts = roc_curve(labels, probabilities, drop_intermediate=False)
    gain = np.rint(true_rate * positives - false_rate * (len(labels) - positives))
    edges = np.concatenate([[1.0], cuts[1:], [0.0]])
    candidates = ((edges[:-1] + edges[1:]) / 2)[gain == gain.max()]
    return float(candidates[np.abs(candidates - 0.5).argmin()])
