"""The head for all pairs beside torch.cdist, and what finding duplicates takes."""

import sys

import pytest
import torch

import fastrnn
from benchmarks.conftest import REPORT
from benchmarks.memory import duplicates, in_own_process
from benchmarks.platforms import PLATFORMS, SECONDS
from fastrnn._bench import layers
from fastrnn.ops import log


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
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
        hits, seconds, grown = in_own_process(duplicates, count, 768)
        sizes = f"{count * 768 * 4 / 2**20:.0f} MB | {grown:.0f} MB"
        lines.append(f"| {count:,} | {hits:,} | {seconds:.1f} s | {sizes} |")
    REPORT.notes += [*lines, ""]
