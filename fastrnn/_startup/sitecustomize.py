"""Turns fastrnn on when the program imports torch, in it and in every Python that it starts."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

from import_hook import after_import


def _import_fastrnn(torch: object) -> None:
    if find_spec("fastrnn"):  # a child may be another installation's Python
        import_module("fastrnn")


del sys.modules["import_hook"]
sys.path.remove(os.path.dirname(__file__))
after_import("torch", _import_fastrnn)
after_import("fastrnn", lambda _: import_module("fastrnn.nn.tally").start())

# This file hides any other of its name.
if (_hidden := PathFinder.find_spec(__name__)) and _hidden.loader:
    _hidden.loader.exec_module(module_from_spec(_hidden))
