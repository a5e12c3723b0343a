"""The portable GPU kernels. Importing this raises ImportError without Triton."""

from fastrnn.backends.gpu.triton import manhattan, pooling, recurrence
from fastrnn.backends.gpu.triton.launch import INTERPRETED

DESIGNS = [*recurrence.DESIGNS, pooling.DESIGN, manhattan.DESIGN]

__all__ = ["DESIGNS", "INTERPRETED"]
