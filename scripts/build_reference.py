"""Build the API reference from docstrings, into FOLDER or build/reference. A warning fails it."""

import os
import sys
import warnings
from pathlib import Path

import pdoc

import fastrnn
from fastrnn import training

if __name__ == "__main__":
    # pdoc reads a module's dictionary, which lacks the names that are imported on first use.
    vars(training).update({name: getattr(training, name) for name in training.__all__})
    for name in (
        "LSTM",
        "GRU",
        "RNN",
        "LSTMCell",
        "GRUCell",
        "RNNCell",
        "Recurrent",
        "RecurrentCell",
    ):
        layer = getattr(fastrnn, name)
        layer.forward = layer.forward  # it would also leave out what a private class defines
        layer.__init__.__doc__ = "The arguments are described above."
    warnings.filterwarnings("error", module="pdoc")
    pdoc.render.configure(docformat="google")
    folder = Path(sys.argv[1] if sys.argv[1:] else "build/reference").resolve()
    os.chdir(Path(__file__).parent)  # pdoc warns of a folder with the installed package's name
    modules = "fastrnn", "fastrnn.models", "fastrnn.training", "fastrnn.errors"
    pdoc.pdoc(*modules, output_directory=folder)
