"""Each cell's definition."""

from fastrnn.cells.builtin import CELLS, NORM_EPSILON, Cell

__all__ = ["CELLS", "NORM_EPSILON", "Cell"]
