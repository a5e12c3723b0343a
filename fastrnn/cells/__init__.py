"""Cells for `fastrnn.Recurrent`."""

from fastrnn.cells.definition import Definition
from fastrnn.cells.library import indrnn, ligru, mingru, peephole_lstm, slstm

__all__ = ["Definition", "indrnn", "ligru", "mingru", "peephole_lstm", "slstm"]
