"""Where the benchmarks run: the GPU if there is one, with our kernels forced, else the CPU."""

import os
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch


class Platform(NamedTuple):
    device: str
    dtype: torch.dtype
    backend: str | None

    def __str__(self):
        return f"{self.backend or self.device} {str(self.dtype).removeprefix('torch.')}"


if torch.cuda.is_available():
    # Each row is checked against its peer, and a child for each would take a quarter of an hour.
    os.environ.setdefault("FASTRNN_CHECK", "0")
    _backend = "cuda" if find_spec("fastrnn._cuda") else "triton"
    PLATFORMS = [Platform("cuda", t, _backend) for t in (torch.half, torch.bfloat16, torch.float)]
else:
    PLATFORMS = [Platform("cpu", torch.float32, None)]

SECONDS = 0.4 if torch.cuda.is_available() else 2.0
each_platform = pytest.mark.parametrize("platform", PLATFORMS, ids=str)
