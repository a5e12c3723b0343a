"""The head for all pairs beside torch.cdist, and what finding duplicates takes."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch

import fastrnn
from benchmarks.conftest import REPORT
from benchmarks.platforms import PLATFORMS, SECONDS
from fastrnn._bench import layers
from fastrnn.models.parts import similarity_head
from fastrnn.ops import log
from fastrnn.training.runs.search import Encoded, matching


@pytest.mark.parametrize(
    "shape", [(512, 4096, 768), (1000, 1000, 200), (16, 20000, 1536), (1, 100000, 256)], ids=str
)
@torch.no_grad()
def test_all_pairs(report, shape):
    rows, columns, dim = shape
    device = PLATFORMS[0].device
    head = fastrnn.ManhattanHead(dim, device=device)
    p, q = (torch.randn(n, dim, device=device).tanh() for n in (rows, columns))
    contenders = {
        layers.OURS: lambda: head.all_pairs(p, q),
        "torch.cdist": lambda: torch.cdist(p, q, p=1),
    }
    with log.record() as choices:
        head.all_pairs(p, q)
    result = layers.timed(contenders, SECONDS, choices[0].backend)
    rate = rows * columns * dim / result.seconds[layers.OURS] / 1e9
    report(
        "All pairs", " x ".join(map(str, shape)), result, **{"G elements a second": f"{rate:.0f}"}
    )


def duplicates(count, dim=768):
    """Run in a process of its own. Every tenth sentence has a twin."""
    vectors = torch.empty(count, dim).uniform_(-0.5, 0.5)
    vectors[1::10] = vectors[::10]
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    found = matching(similarity_head(dim, 48, 0.94), Encoded(vectors, np.zeros(count)), 0.5, False)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    sizes = f"{vectors.nbytes / 2**20:.0f} MB | {grown:.0f} MB"
    return f"| {count:,} | {len(found):,} | {time.perf_counter() - start:.1f} s | {sizes} |"


@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory in Linux's unit")
@pytest.mark.usefixtures("benchmark")
@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_duplicates(full):
    lines = [
        "### Duplicates",
        "",
        "| sentences | hits | time | their vectors | all else |",
        "| --- " * 5 + "|",
    ]
    for count in (10_000, 100_000)[: 1 + full]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            lines.append(pool.submit(duplicates, count).result())
    REPORT.notes += [*lines, ""]
