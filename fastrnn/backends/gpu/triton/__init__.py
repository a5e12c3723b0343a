"""The portable GPU kernels. Importing this raises ImportError without Triton."""

from fastrnn.backends.gpu.triton import all_pairs, manhattan, pooling, recurrence
from fastrnn.backends.gpu.triton.launch import INTERPRETED

KERNELS = [*recurrence.KERNELS, pooling.KERNEL, manhattan.KERNEL, all_pairs.KERNEL]

__all__ = ["KERNELS", "INTERPRETED"]
