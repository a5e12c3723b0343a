"""When other work keeps the pool from running, one thread gives the very same bits."""

import pytest
import torch

import fastrnn
from fastrnn.backends import native
from tests.support.modules import floats
from tests.support.targets import threads


@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("kind", "hidden", "batch", "steps", "options"),
    [
        ("LSTM", 600, 1, 20, {}),
        ("LSTM", 530, 9, 40, {"proj_size": 70, "bidirectional": True}),
        ("LSTM", 200, 2, 150, {"layer_norm": True}),
        ("GRU", 48, 13, 90, {}),
        ("GRU", 400, 3, 120, {"reset_after": False}),
    ],
)
def test_cpu_results_repeat(kind, hidden, batch, steps, options, autocast, count):
    layer = getattr(fastrnn, kind)(520, hidden, **options)
    x, found = torch.randn(steps, batch, 520, requires_grad=True), []
    lengths = torch.linspace(steps, steps // 2, batch).long()
    for rest in (10**11, 0):
        with threads(count), torch.autocast("cpu", enabled=autocast):
            native.load("cpu").rest_threads(rest)
            outputs = floats(layer(x, lengths=lengths))
            native.load("cpu").rest_threads(rest)
            found.append(
                [*outputs, *torch.autograd.grad(outputs, [x, *layer.parameters()], outputs)]
            )
    torch.testing.assert_close(*found, rtol=0, atol=0)
