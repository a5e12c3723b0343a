"""Frozen layers beside the inference runtimes, and the conditions that a server meets."""

import statistics
import subprocess
import sys
import time

import pytest
import torch

import fastrnn
from benchmarks.platforms import SECONDS
from benchmarks.test_layers import read_workloads
from fastrnn._bench import layers
from fastrnn._bench.timing import duration

SERVING = read_workloads("serving.csv", "cpu")
ALL = SERVING | read_workloads("workloads.csv", "cpu")
UNTUNED = {
    "LSTM 80-200, batch 3, 50 steps": layers.Workload("LSTM", 80, 200, 1, 2, 3, 50, train=False),
    "GRU 384, batch 16, 4 steps": layers.Workload("GRU", 384, 384, 2, 1, 16, 4, train=False),
    "LSTM 320, batch 2, one step": layers.Workload("LSTM", 320, 320, 1, 1, 2, 1, train=False),
}


@pytest.mark.parametrize("name", [*SERVING, *UNTUNED])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_frozen(report, dtype, name):
    work = (SERVING | UNTUNED)[name]
    result = layers.measure(work, seconds=SECONDS, runtimes=True, frozen=getattr(torch, dtype))
    columns = {}
    if result.errors:
        theirs = min(error for peer, error in result.errors.items() if "int8" in peer)
        columns = {
            "error": f"{result.errors[layers.OURS]:.2%}",
            "least of int8 peers": f"{theirs:.2%}",
        }
    report(f"Serving, {dtype}", name, result, **columns)


def contender(work, library, threads=None, dtype=torch.float32, **keywords):
    layer = work.module(library, dtype=dtype).train(work.train)
    x = torch.randn(work.steps, work.batch, work.input, dtype=dtype, requires_grad=work.train)
    state = layer(x)[1] if work.steps < 10 else None
    run = layers.runner(
        lambda: layer(x, state, **keywords)[0], [x, *layer.parameters()] * work.train
    )
    return run if threads is None else lambda: (torch.set_num_threads(threads), run())


@pytest.mark.parametrize(
    "name", ["vocoder-step", "denoise-infer", "pyannet", "tagger", "bike", "word-lm"]
)
def test_shared_cores(report, name):
    work, threads = ALL[name], torch.get_num_threads()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            with torch.set_grad_enabled(work.train):
                contenders = {
                    "fastrnn, one thread": contender(work, fastrnn, 1),
                    layers.OURS: contender(work, fastrnn, threads),
                    layers.STOCK: contender(work, torch.nn, threads),
                }
                result = layers.timed(contenders, 2 * SECONDS, "cpu")
        finally:
            busy.kill()
            torch.set_num_threads(threads)
    extra = result.seconds[layers.OURS] / result.seconds["fastrnn, one thread"] - 1
    with torch.set_grad_enabled(work.train):
        report("Shared cores", name, result, **{"over one thread": f"{extra:+.0%}"})


@pytest.mark.parametrize("name", ["vad-step", "rnnt-step"])
@torch.no_grad()
def test_forms_of_a_step(report, name):
    work = SERVING[name]
    contenders = {
        layers.OURS: contender(work, fastrnn),
        "fastrnn, bfloat16": contender(work, fastrnn, dtype=torch.bfloat16),
        "fastrnn, float16": contender(work, fastrnn, dtype=torch.float16),
        "fastrnn, lengths=": contender(work, fastrnn, lengths=[1]),
        layers.STOCK: contender(work, torch.nn),
    }
    result, cold = layers.timed(contenders, SECONDS, "cpu"), {}
    for who in (layers.OURS, layers.STOCK):
        times = []
        for _ in range(100):
            time.sleep(0.01)
            start = time.perf_counter()
            contenders[who]()
            times.append(time.perf_counter() - start)
        cold[f"{who}, every 10 ms"] = duration(statistics.median(times))
    report("16-bit weights and other forms of a step", name, result, **cold)


@pytest.mark.parametrize(
    ("kind", "size", "batch", "autocast"),
    [
        ("RNN", 64, 16, 0),
        ("LSTM", 64, 16, 0),
        ("GRU", 256, 32, 0),
        ("LSTM", 512, 32, 0),
        ("RNN", 64, 16, 1),
        ("LSTM", 128, 16, 1),
    ],
)
def test_loop_over_a_cell(report, kind, size, batch, autocast):
    frames = list(torch.randn(30, batch, size))

    def looping(library):
        cell = getattr(library, f"{kind}Cell")(size, size)

        def forward(state=None):
            with torch.autocast("cpu", enabled=bool(autocast)):
                for x in frames:
                    state = cell(x, state)
            return state[0] if kind == "LSTM" else state

        return layers.runner(forward, list(cell.parameters()))

    result = layers.timed(
        {layers.OURS: looping(fastrnn), layers.STOCK: looping(torch.nn)}, SECONDS, "cpu"
    )
    report("Loops over cells", f"{kind}Cell {size}, batch {batch}{', autocast' * autocast}", result)
