"""The CPU layers under other conditions: threads, bfloat16, denormals, length and memory."""

import os
import sys
from dataclasses import replace

import pytest
import torch

import fastrnn
from benchmarks.conftest import REPORT
from benchmarks.memory import in_own_process, megabytes
from benchmarks.test_layers import WORKLOADS
from fastrnn._bench import layers
from fastrnn.backends import native

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU is timed instead")
SHORT = layers.Workload("LSTM", 128, 128, batch=32, steps=500, train=False)


@pytest.mark.parametrize("name", ["bike", "denoise", "pyannet-infer"])
@pytest.mark.parametrize("count", [1, 4 * (os.cpu_count() or 1)])
def test_threads(report, name, count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        result = layers.measure(WORKLOADS[name], seconds=1)
        report("One thread, and more threads than cores", f"{name} on {count}", result)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["bsla", "word-lm", "bsla-infer"])
def test_bfloat16(report, name):
    if not torch.cpu._is_avx512_bf16_supported():
        pytest.skip("this processor has no bfloat16 products")
    result = layers.measure(WORKLOADS[name], dtype=torch.bfloat16)
    gain = layers.measure(WORKLOADS[name]).seconds[layers.OURS] / result.seconds[layers.OURS]
    table = f"bfloat16 on {native.load('cpu').instruction_set()}"
    report(table, name, result, **{"against our float32": f"{gain:.2f}x"})


def test_vanishing_gradients(report):
    """A loss on the last step alone, whose gradient shrinks into denormals on its way back."""
    work = layers.Workload("LSTM", 32, 64, batch=8, steps=2000)
    ours, stock = work.module(fastrnn), work.module(torch.nn)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(work.steps, work.batch, work.input)

    def contender(module, steps):
        return layers.runner(lambda: module(x)[0][steps], list(module.parameters()))

    contenders = {
        layers.OURS: contender(ours, -1),
        "fastrnn, a loss on every step": contender(ours, slice(None)),
        layers.STOCK: contender(stock, -1),
    }
    report("Vanishing gradients", "LSTM 64, 2,000 steps", layers.compare(contenders, x.dtype, 2))


@pytest.mark.parametrize("steps", [500, 5000])
def test_length(report, steps):
    result = layers.measure(replace(SHORT, steps=steps), seconds=1)
    report("Ten times the steps", f"inference, {steps:,} steps", result)


def peak_megabytes(library, work):
    """Run in a process of its own: how far one call raises the resident memory."""
    module = work.module(sys.modules[library])
    x = torch.randn(work.steps, work.batch, work.input, requires_grad=work.train)
    with torch.set_grad_enabled(work.train):
        for given in (x[:1, :1], x):  # the first loads the libraries' code
            before = megabytes("VmRSS")
            out = module(given)[0]
            if work.train:
                torch.autograd.grad(out.sum(), [given, *module.parameters()])
    return megabytes("VmHWM") - before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("benchmark")
@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_memory(full):
    if not full:
        pytest.skip("needs --full")
    rows = {name: WORKLOADS[name] for name in ("bsla", "bsla-gru", "word-lm", "dprnn", "denoise")}
    rows |= {"inference, 500 steps": SHORT, "inference, 5,000 steps": replace(SHORT, steps=5000)}
    lines = ["### Peak memory of one call", "", "| | fastrnn | torch.nn |", "| --- | --- | --- |"]
    for name, work in rows.items():
        sizes = [in_own_process(peak_megabytes, who, work) for who in ("fastrnn", "torch.nn")]
        lines.append(f"| {name} | {sizes[0]:.0f} MB | {sizes[1]:.0f} MB |")
    REPORT.notes += [*lines, ""]
