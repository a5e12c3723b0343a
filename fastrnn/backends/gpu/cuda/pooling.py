"""Attention pooling's kernels, between the GEMMs."""

import torch

from fastrnn.backends.gpu.cuda import device
from fastrnn.backends.gpu.pooling import Backward, Forward
from fastrnn.backends.native import Pointers


def _launch(kernel: str, job: Forward | Backward) -> None:
    scores = job.x.new_empty(job.x.shape[:2], dtype=torch.float32)
    pointers = Pointers()
    device.launch(kernel, job.x, *job.x.shape, len(job.vector), *pointers.dense(scores, *job))


def forward(job: Forward) -> None:
    _launch("pooling_forward", job)


def backward(job: Backward) -> None:
    _launch("pooling_backward", job)
