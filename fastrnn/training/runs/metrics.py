"""Scores of a binary classifier, and the choice of its threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, average_precision_score, precision_recall_fscore_support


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
        "average_precision": float(average_precision_score(labels, probabilities))
        if any(labels)
        else 0.0,
        "threshold": threshold,
        "at_half": scores(labels, probabilities, 0.5),
    }


def choose_threshold(labels: Sequence[int], logits: np.ndarray) -> float:
    """Return the threshold with the best expected Matthews correlation, between two scores.

    That is near the most accurate one where the labels are balanced, and near the best for F1 where
    matches are rare. Expecting the labels from a logistic fit keeps a few pairs from deciding it.
    """
    cuts, counts = (values[::-1] for values in np.unique(logits, return_counts=True))
    if len(set(labels)) < 2 or len(cuts) < 2:
        return 0.5
    low, high = np.quantile(logits, [0.01, 0.99], method="nearest")  # no outlier sets the scale
    scaled = ((v.clip(low, high)[:, None] - low) / ((high - low) or 1) for v in (logits, cuts))
    fit = LogisticRegression(C=1e4).fit(next(scaled), labels)
    found, taken = np.cumsum(fit.predict_proba(next(scaled))[:, 1] * counts), np.cumsum(counts)
    excess, taken = (found - taken * found[-1] / len(labels))[:-1], taken[:-1]
    best = np.argmax(excess / np.sqrt(taken * (len(labels) - taken)))
    return float(expit(cuts[best : best + 2].mean()))
