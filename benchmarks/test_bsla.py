"""A whole BSLA training step on a randomly initialised BERT-base, an ingredient at a time."""

import math

import torch

from benchmarks.bsla_contenders import contenders
from benchmarks.conftest import REPORT
from fastrnn._bench import layers, timing
from fastrnn.ops import log
from fastrnn.training.runs.allocator import keep_freed_memory

TRAINING_PAIRS = {"LCQMC": 238_766, "Quora": 404_000 * 9 // 11}
# Table 5 of the paper: the seconds that BERT alone adds to 20 epochs, on hardware not stated.
PAPER_SECONDS = {"LCQMC": 32_473, "Quora": 95_397}


def test_bsla_step(report, full):
    keep_freed_memory()  # as `fastrnn train` does; here every contender has it
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps = contenders(full, device)
    with log.record() as choices:
        steps["fastrnn"]()
    seconds = timing.medians(steps, seconds=0 if device == "cpu" else 3)
    best_stock = min(time for name, time in seconds.items() if "stock" in name)
    lines = [
        f"### BSLA step, BERT-base, 64 pairs, {device}",
        "",
        "| | step | against paper-style | against best stock | 20 epochs of LCQMC, projected "
        "| of Quora, projected |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, time in seconds.items():
        ratios = [f"{mark / time:.2f}x" for mark in (seconds["paper-style"], best_stock)]
        totals = [f"{20 * math.ceil(n / 64) * time:,.0f} s" for n in TRAINING_PAIRS.values()]
        lines.append("| " + " | ".join([name, timing.duration(time), *ratios, *totals]) + " |")
    paper = [f"over {total:,} s" for total in PAPER_SECONDS.values()]
    lines.append("| the paper's Table 5, on other hardware | | | | " + " | ".join(paper) + " |")
    served_by = ", ".join(sorted({choice.backend for choice in choices}))
    note = f"Projections use LCQMC's sentence lengths for both sets. Served by: {served_by}."
    REPORT.notes += [*lines, "", note]
    times = {"fastrnn": seconds["fastrnn"], "stock": best_stock}
    report(None, None, layers.Result(times, served_by, steps["fastrnn"]))
