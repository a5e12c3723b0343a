"""torch.nn's layers under fastrnn.enable(), beside fastrnn's own."""

import pytest
import torch

import fastrnn
from benchmarks.platforms import PLATFORMS, SECONDS
from benchmarks.test_layers import WORKLOADS
from fastrnn._bench import layers
from fastrnn.ops import log


@pytest.mark.parametrize("name", ["bike", "dprnn", "pyannet-infer", "bike-infer", "vad-step"])
def test_enable(report, name):
    work, device = WORKLOADS[name], PLATFORMS[0].device
    x = torch.randn(work.steps, work.batch, work.input, device=device, requires_grad=work.train)

    def contender(library):
        layer = work.module(library, device=device).train(work.train)
        state = layer(x)[1] if work.steps == 1 else None
        return layers.runner(lambda: layer(x, state)[0], [x, *layer.parameters()] * work.train)

    with fastrnn.enable(), torch.set_grad_enabled(work.train):
        contenders = {layers.OURS: contender(torch.nn), "the class": contender(fastrnn)}
        with log.record() as choices:
            contenders[layers.OURS]()
        result = layers.timed(contenders, SECONDS, choices[0].backend)
        extra = result.seconds[layers.OURS] - result.seconds["the class"]
        report(
            "enable(), against fastrnn's own class", name, result, extra=f"{extra * 1e6:+.0f} µs"
        )
