"""Train, evaluate and use sentence-pair models. Needs the `text` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastrnn.training.settings import Columns, Settings

if TYPE_CHECKING:
    from fastrnn.training.data.columns import read_columns
    from fastrnn.training.data.pairs import Pairs, read_pairs
    from fastrnn.training.data.vectors import read_vectors
    from fastrnn.training.experiment.comparison import compare
    from fastrnn.training.runs.matcher import Hit, Matcher, Prediction
    from fastrnn.training.runs.trainer import train

__all__ = [
    "Columns",
    "Hit",
    "Matcher",
    "Pairs",
    "Prediction",
    "Settings",
    "compare",
    "read_columns",
    "read_pairs",
    "read_vectors",
    "train",
]

# The command line reads its defaults from this package, and must start without transformers.
_LAZY = {
    **dict.fromkeys(("Hit", "Matcher", "Prediction"), "runs.matcher"),
    "Pairs": "data.pairs",
    "compare": "experiment.comparison",
    "read_columns": "data.columns",
    "read_pairs": "data.pairs",
    "read_vectors": "data.vectors",
    "train": "runs.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
