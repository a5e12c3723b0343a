"""What the GPU back ends share: the large GEMMs around their kernels, and the choice among them."""

from fastrnn.backends.gpu.catalog import status
from fastrnn.backends.gpu.choice import run
from fastrnn.backends.gpu.rival import prefers_torch

__all__ = ["prefers_torch", "run", "status"]
