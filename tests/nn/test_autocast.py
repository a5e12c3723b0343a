"""Under autocast on the CPU: torch's dtypes, and no larger an error."""

import copy
from itertools import product

import pytest
import torch

import fastrnn
from tests.support.modules import (
    CELLS,
    INPUT,
    LAYERS,
    call,
    floats,
    sample,
    state_for,
    trace,
    with_stock,
)
from tests.support.targets import CPU

F32, BF16 = torch.float32, torch.bfloat16
each_form = pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *((kind, {}) for kind in CELLS),
        *((kind, {"num_layers": 2}) for kind in LAYERS),
        ("LSTM", {"proj_size": 3}),
    ],
    ids=str,
)


@pytest.fixture(autouse=True)
def plain_path():
    """What torch's oneDNN path returns depends on the machine."""
    with torch.backends.mkldnn.flags(False, allow_tf32=None):
        yield


def error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


@each_form
@pytest.mark.parametrize("autocast", [BF16, torch.float16], ids=str)
def test_dtypes_are_torchs(kind, arguments, autocast):
    ours, stock = with_stock(kind, CPU, **arguments)
    x, states = sample(kind), floats(state_for(ours, 2))
    for weights, given, *own in product([F32, autocast], repeat=2 + len(states)):
        cast = [state.to(dtype) for state, dtype in zip(states, own, strict=True)]
        for hx in (None, tuple(cast) if len(cast) == 2 else cast[0]):
            with torch.autocast("cpu", autocast):
                got, want = (floats(m.to(weights)(x.to(given), hx)) for m in (ours, stock))
            assert [t.dtype for t in got] == [t.dtype for t in want]


@each_form
def test_a_carried_state_is_no_less_accurate_than_torchs(kind, arguments):
    def stream(module, xs):
        state = None
        with torch.autocast("cpu"):
            for x in xs:
                state = module(x, state) if kind in CELLS else module(x[None], state)[1]
        return state

    ours, exact = with_stock(kind, CPU, **arguments)
    xs = (sample("LSTM", 30, 64),)
    want = trace(exact, xs, stream)
    errors = [
        sum(map(error, trace(module, xs, stream), want))
        for module in (ours, copy.deepcopy(exact).float())
    ]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize("kind", ["LSTMCell", "LSTM"])
def test_a_counter_keeps_counting(kind):
    module, state = getattr(fastrnn, kind)(1, 1).requires_grad_(False), None
    for name, parameter in module.named_parameters():
        parameter.fill_(20 * name.startswith("bias_ih"))
    with torch.autocast("cpu"):
        for _ in range(400):
            state = module(torch.zeros(1, 1), state)
            state = state[1] if kind == "LSTM" else state
    assert state[1].item() == pytest.approx(400)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_head_subtracts_before_it_rounds(backend):
    head, p = fastrnn.ManhattanHead(512), torch.randn(8, 512)
    pair = p, p + 0.01 * torch.randn(8, 512)
    want = trace(copy.deepcopy(head).double(), pair, call)
    with torch.autocast("cpu"), fastrnn.backend(backend):
        got = trace(head, pair, call)
    assert got[0].dtype == BF16 and max(map(error, got, want)) < 0.01


def test_float32_states_keep_the_speed_of_bfloat16_products():
    with torch.autocast("cpu"):
        (choice,) = fastrnn.explain(fastrnn.LSTM(INPUT, 4), sample("LSTM"))
    assert choice.backend == "cpu" and "bfloat16 factors" in choice.reason
