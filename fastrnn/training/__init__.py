"""Train, evaluate and use sentence-pair models. Needs the `text` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastrnn.training.settings import Columns, Settings

if TYPE_CHECKING:
    from fastrnn.training.columns import read_columns
    from fastrnn.training.comparison import compare
    from fastrnn.training.matcher import Matcher
    from fastrnn.training.pairs import Pairs, read_pairs
    from fastrnn.training.trainer import train
    from fastrnn.training.vectors import read_vectors

__all__ = [
    "Columns",
    "Matcher",
    "Pairs",
    "Settings",
    "compare",
    "read_columns",
    "read_pairs",
    "read_vectors",
    "train",
]

# The command line reads its defaults from this package, and must start without transformers.
_LAZY = {
    "Matcher": "matcher",
    "Pairs": "pairs",
    "compare": "comparison",
    "read_columns": "columns",
    "read_pairs": "pairs",
    "read_vectors": "vectors",
    "train": "trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
