"""Train, evaluate and use sentence-pair models. Needs the `text` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastrnn.training.settings import Columns, Settings

if TYPE_CHECKING:
    from fastrnn.training.matcher import Matcher
    from fastrnn.training.pairs import Pairs, read_pairs
    from fastrnn.training.trainer import train

__all__ = ["Columns", "Matcher", "Pairs", "Settings", "read_pairs", "train"]

# The command line reads its defaults from this package, and must start without transformers.
_LAZY = {"Matcher": "matcher", "Pairs": "pairs", "read_pairs": "pairs", "train": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
