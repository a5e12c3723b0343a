"""Training with each option, beside a loop over a cell and beside our plain layer."""

import pytest
import torch

import fastrnn
from benchmarks import loops
from benchmarks.platforms import SECONDS, each_platform
from fastrnn._bench import layers

STEPS, BATCH, PLAIN = 100, 16, "fastrnn, plain"
RANDOM = {"recurrent_dropout": 0.2, "weight_dropout": 0.2, "zoneout": 0.1}
ARGUMENTS = {
    "resets": {},
    **{name: {name: rate} for name, rate in RANDOM.items()},
    "mask": {},
    "cell_states": {},
    "layer_norm": {"layer_norm": True},
    "cho_gru": {"reset_after": False},
}


@pytest.fixture(autouse=True)
def allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):  # the compiled loop reads the layer's weights
        yield


@each_platform
@pytest.mark.parametrize("hidden", [64, 256])
@pytest.mark.parametrize("option", ARGUMENTS)
def test_option(report, option, hidden, platform, full):
    where = {"device": platform.device, "dtype": platform.dtype}
    kind = fastrnn.GRU if option == "cho_gru" else fastrnn.LSTM
    layer, plain = kind(hidden, hidden, **where, **ARGUMENTS[option]), kind(hidden, hidden, **where)
    x = torch.randn(STEPS, BATCH, hidden, **where, requires_grad=True)
    flags = torch.rand(STEPS, BATCH, device=platform.device) < (0.9 if option == "mask" else 0.05)
    leaves, step = [x, *layer.parameters()], getattr(loops, option)

    def ours():
        if option == "cell_states":
            out, _, cells = layer(x, cell_states=True)
            return out + cells
        return layer(x, **{option: flags} if option in ("resets", "mask") else {})[0]

    contenders = {
        layers.OURS: layers.runner(ours, leaves, platform.backend),
        PLAIN: layers.runner(lambda: plain(x)[0], [x, *plain.parameters()], platform.backend),
        "eager loop": layers.runner(lambda: loops.run(option, step, layer, x, flags), leaves),
    }
    if full:
        torch.compiler.reset()
        fused = torch.compile(step)
        contenders["compiled loop"] = layers.runner(
            lambda: loops.run(option, fused, layer, x, flags), leaves
        )
    # Random masks differ, and layer norm magnifies rounding over many steps: the tests cover those.
    if option in RANDOM or option == "layer_norm":
        result = layers.timed(contenders, SECONDS, platform.backend or "cpu")
    else:
        result = layers.compare(contenders, platform.dtype, SECONDS)
    cost = result.seconds[layers.OURS] / result.seconds[PLAIN] - 1
    report(f"Options, {platform}", f"{option} {hidden}", result, **{"over plain": f"{cost:+.0%}"})
