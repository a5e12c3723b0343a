"""Sentence-pair models, as plain modules for any training loop."""

from fastrnn.models.base import PairModel
from fastrnn.models.bsla import BSLA

__all__ = ["BSLA", "PairModel"]
