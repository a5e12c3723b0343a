"""Fused recurrent layers for PyTorch."""

import pkgutil

# Inside a checkout Python finds the source folder, which lacks the installed, compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

import importlib
from types import ModuleType

from fastrnn import cells, functional
from fastrnn.cells.definition import cell
from fastrnn.nn.cells import GRUCell, LSTMCell, RNNCell
from fastrnn.nn.convert import convert, revert
from fastrnn.nn.custom import Recurrent, RecurrentCell
from fastrnn.nn.enable import disable, enable
from fastrnn.nn.explain import explain
from fastrnn.nn.freezing import freeze
from fastrnn.nn.frozen import FrozenCell, FrozenLayer
from fastrnn.nn.manhattan import ManhattanHead
from fastrnn.nn.pooling import AttentionPooling
from fastrnn.nn.recurrent import GRU, LSTM, RNN
from fastrnn.ops.forcing import backend

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AttentionPooling",
    "FrozenCell",
    "FrozenLayer",
    "GRUCell",
    "LSTMCell",
    "ManhattanHead",
    "RNNCell",
    "Recurrent",
    "RecurrentCell",
    "backend",
    "cell",
    "cells",
    "convert",
    "disable",
    "enable",
    "explain",
    "freeze",
    "functional",
    "revert",
]


def __getattr__(name: str) -> ModuleType | str:
    if name == "models":  # needs the [text] extra, so it is imported on first use
        return importlib.import_module("fastrnn.models")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("fastrnn")
    raise AttributeError(f"module 'fastrnn' has no attribute {name!r}")
