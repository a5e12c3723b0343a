"""How far a job raises the resident memory, on Linux."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from fastrnn.models.parts import similarity_head
from fastrnn.training.runs.search import Encoded, matching


def megabytes(field):
    """VmRSS is today's, VmHWM the peak. getrusage's peak would include the parent's."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def duplicates(count, dim):
    """Return the hits, seconds and megabytes, where every tenth vector has a twin."""
    torch.manual_seed(0)
    vectors = torch.empty(count, dim).uniform_(-0.5, 0.5)
    vectors[1::10] = vectors[::10]
    before, start = megabytes("VmRSS"), time.perf_counter()
    found = matching(similarity_head(dim, 48, 0.94), Encoded(vectors, np.zeros(count)), 0.5, False)
    return len(found), time.perf_counter() - start, megabytes("VmHWM") - before
