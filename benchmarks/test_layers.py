"""The layers on shapes from real models, and the cells for one step."""

import csv
from pathlib import Path

import pytest
import torch

import fastrnn
from benchmarks.platforms import PLATFORMS, SECONDS, each_platform
from fastrnn._bench import layers, peers, timing
from fastrnn.backends import native
from fastrnn.ops import forcing

SIZES = ["input", "hidden", "layers", "directions", "batch", "steps", "shortest"]


def read_workloads(name, device):
    with (Path(__file__).parent / name).open() as file:
        return {
            row["name"]: layers.Workload(
                row["cell"], *(int(row[k]) for k in SIZES), row["mode"] == "train"
            )
            for row in csv.DictReader(file)
            if device in row["devices"].split()
        }


WORKLOADS = read_workloads("workloads.csv", PLATFORMS[0].device)


def peak_flops():
    arguments = torch.get_num_threads(), 10_000_000
    loop = native.load("cpu").multiply_adds
    return loop(*arguments) / timing.medians({"peak": lambda: loop(*arguments)}, 0.3)["peak"]


@each_platform
@pytest.mark.parametrize("name", WORKLOADS)
def test_layer(report, name, platform):
    work = WORKLOADS[name]
    result = layers.measure(work, *platform, SECONDS, runtimes=not work.train)
    rate = work.flops / result.seconds[layers.OURS]
    columns = {"GFLOP/s": f"{rate / 1e9:.0f}"}
    if platform.device == "cpu":
        columns["of peak"] = f"{rate / peak_flops():.0%}"
    mode = "training" if work.train else "inference"
    report(f"Layers, {mode}, {platform}", name, result, **columns)


@each_platform
@pytest.mark.parametrize(
    ("kind", "size", "batch", "train"),
    [
        ("LSTM", 128, 1, False),
        ("GRU", 512, 1, False),
        ("LSTM", 64, 16, True),
        ("GRU", 256, 64, True),
    ],
)
def test_cell(report, kind, size, batch, train, platform):
    where = {"device": platform.device, "dtype": platform.dtype}
    stock, ours = (getattr(m, f"{kind}Cell")(size, size, **where) for m in (torch.nn, fastrnn))
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(batch, size, **where, requires_grad=train)
    with torch.no_grad():
        state = stock(x)

    def contender(cell, backend):
        def forward():
            new = cell(x, state)
            return new[0] if kind == "LSTM" else new

        return layers.runner(forward, [x, *cell.parameters()] * train, backend)

    contenders = {
        layers.OURS: contender(ours, platform.backend),
        layers.STOCK: contender(stock, None),
    }
    with torch.set_grad_enabled(train):
        if platform.device == "cpu" and not train:  # as a layer, which they have fused kernels for
            layer = getattr(torch.nn, kind)(size, size)
            layer.load_state_dict({f"{k}_l0": v for k, v in stock.state_dict().items()})
            contenders |= peers.runtimes(layer, x[None], layer(x[None])[1])
        result = layers.compare(contenders, platform.dtype, SECONDS, settle=len(contenders) > 2)
    row = f"{kind}Cell {size}, batch {batch}, {'training' if train else 'inference'}"
    report(f"Cells, {platform}", row, result)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch's layer serves only on a GPU")
@pytest.mark.parametrize("name", ["bike", "word-lm", "word-lm, dropout", "bsla", "vad-step"])
def test_torchs_route(report, name, monkeypatch):
    """What a user pays for fastrnn where none of our kernels serves. These rows are not ours."""
    monkeypatch.setattr(forcing.thread, "name", "torch")
    work, rate = WORKLOADS[name.partition(",")[0]], 0.3 * ("dropout" in name)
    x = torch.randn(work.steps, work.batch, work.input, device="cuda", requires_grad=work.train)

    def contender(library):
        layer = work.module(library, device="cuda", dropout=rate).train(work.train)
        return layers.runner(lambda: layer(x)[0], [x, *layer.parameters()] * work.train)

    with torch.set_grad_enabled(work.train):
        contenders = {layers.OURS: contender(fastrnn), layers.STOCK: contender(torch.nn)}
        result = layers.timed(contenders, SECONDS, "torch")
    report("torch's layer behind fastrnn's dispatcher, float32", name, result)
