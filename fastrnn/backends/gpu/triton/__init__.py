"""The portable GPU kernels. Importing this raises ImportError without Triton."""

from fastrnn.backends.gpu.triton import manhattan, pooling, recurrence
from fastrnn.backends.gpu.triton.launch import INTERPRETED

KERNELS = [*recurrence.KERNELS, pooling.KERNEL, manhattan.KERNEL]

__all__ = ["KERNELS", "INTERPRETED"]
