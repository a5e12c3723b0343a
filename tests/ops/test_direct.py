"""Inference without gradients, which C++ checks and runs in one call."""

import gc
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrnn
from fastrnn.backends import native
from fastrnn.ops.direct import ROUTE
from tests.support.kernels import TOLERANCE
from tests.support.modules import (
    CELLS,
    INPUT,
    LAYERS,
    assert_all_close,
    each_kind,
    floats,
    state_for,
    with_stock,
)
from tests.support.targets import CPU


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def directly(module, *inputs):
    with CPU.serves() as choices:
        result = module(*inputs)
    assert {choice.reason for choice in choices} == {ROUTE.reason}
    return result


def doubled(state):
    return tuple(map(doubled, state)) if isinstance(state, tuple) else state.double()


@given(
    kind=st.sampled_from(LAYERS),
    layers=st.integers(1, 3),
    steps=st.integers(1, 4),
    lead=st.sampled_from([(), (1,), (3,)]),
    flags=st.fixed_dictionaries(
        dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
    ),
    projected=st.booleans(),
    stateful=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_layers_equal_torchs(kind, layers, steps, lead, flags, projected, stateful, dtype):
    projection = {"proj_size": 4} if projected and kind == "LSTM" else {}
    ours, stock = with_stock(kind, CPU, num_layers=layers, **flags, **projection)
    shape = (*lead, steps) if flags["batch_first"] else (steps, *lead)
    x = torch.randn(*shape, 2 * INPUT, dtype=dtype)[..., 1 : 1 + INPUT]
    hx = state_for(ours, *lead) if stateful else None
    exact = hx if hx is None else doubled(hx)
    result = directly(ours.to(dtype), x, exact if dtype == torch.float64 else hx)
    expected = stock(x.double(), exact)
    assert_all_close(floats(result), floats(expected))
    assert result[0].is_contiguous() == expected[0].is_contiguous()


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize(("lead", "bias"), [((1,), True), ((3,), False), ((), True)])
def test_a_stream_through_a_cell_equals_torchs(kind, lead, bias):
    ours, stock = with_stock(kind, CPU, bias=bias)
    state = exact = None
    for _ in range(4):
        x = torch.randn(*lead, INPUT)
        state, exact = directly(ours, x, state), stock(x.double(), exact)
        assert_all_close(floats(state), floats(exact))
        for parameter in (*ours.parameters(), *stock.parameters()):
            parameter.data = parameter.data * 0.5  # nothing of the weights may be remembered


@each_kind
def test_unusual_calls_take_the_route_with_the_checks(kind):
    ours, stock = with_stock(kind, CPU)
    x, hx = torch.randn((2, INPUT) if kind in CELLS else (1, 2, INPUT)), state_for(ours, 2)
    strided = x.mT.contiguous().mT
    assert_all_close(floats(ours(strided, hx)), floats(stock.float()(x, hx)))
    assert floats(ours(x[..., :0, :]))[0].numel() == 0
    wrong_inputs = x[..., :1, :], x[..., 1:], x[None, None], x.sum(), x.double(), x.long()
    wrong_states = [*floats(hx), x], doubled(hx), state_for(ours), (None, None), "state"
    for bad in [(y, hx) for y in wrong_inputs] + [(x, state) for state in wrong_states]:
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            ours(*bad)
    with torch.autocast("cpu"):
        assert floats(ours(x.bfloat16()))[0].dtype == torch.bfloat16
    next(ours.parameters()).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        ours(x, hx)


@each_kind
def test_every_weight_is_checked(kind):
    arguments = {} if kind in CELLS else {"num_layers": 2, "bidirectional": True}
    ours, _ = with_stock(kind, CPU, **arguments)
    x = torch.randn(2, INPUT)
    for parameter in ours.parameters():
        whole = parameter.data
        parameter.data = whole[:-1]
        with pytest.raises(RuntimeError):
            ours(x)
        parameter.data = whole


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "weight_dropout", "zoneout"])
def test_options_keep_their_effect(option):
    layer, x = (
        fastrnn.GRU(INPUT, 30, 2, reset_after=False, **{option: 0.5}),
        torch.randn(3, 2, INPUT),
    )
    assert not torch.equal(layer(x)[0], layer(x)[0])
    with fastrnn.backend("reference"):
        expected = layer.eval()(x)
    assert_all_close(floats(layer(x)), floats(expected))


def test_nothing_leaks():
    layer, x = fastrnn.LSTM(INPUT, 8, 2, batch_first=True), torch.randn(2, 3, INPUT)
    state = layer(x)[1]
    gc.collect()
    references, blocks = sys.getrefcount(x), sys.getallocatedblocks()
    for _ in range(2000):
        state = layer(x, state)[1]
    assert sys.getrefcount(x) == references
    assert sys.getallocatedblocks() - blocks < 200


@pytest.mark.parametrize("lengths", [[3, 0, 2], torch.tensor([1, 3, 3])], ids=["list", "tensor"])
def test_lengths(lengths):
    layer, x = fastrnn.LSTM(INPUT, 6, 2, bidirectional=True), torch.randn(3, 3, INPUT)
    with fastrnn.backend("reference"):
        expected = floats(layer(x, lengths=lengths))
    assert_all_close(floats(directly(layer, x, None, lengths)), expected)


@pytest.mark.parametrize("instruction_set", native.load("cpu").instruction_sets, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("steps", [1, 40])
def test_16_bit_weights_are_read_as_they_are(instruction_set, dtype, steps):
    layer, x = (
        fastrnn.LSTM(37, 21, 2, proj_size=9, dtype=dtype),
        torch.randn(steps, 2, 37).to(dtype),
    )
    layer.weight_ih_l0[0, :3] = torch.tensor([6e-8, -3e-5, 0.0])
    results = floats(directly(layer, x))
    assert {t.dtype for t in results} == {dtype}
    assert_all_close(results, floats(layer.double()(x.double())), TOLERANCE[dtype])


def test_cpu_every_float16_is_widened_exactly():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    kernels = native.load("cpu")
    for part in values[values.isfinite()].split(64):
        weights = [part[:, None].abs(), part.new_zeros(len(part), len(part))]
        form = kernels.cells["rnn_relu"], 0, 1, False, False, False, 1
        assert kernels.infer(*form, torch.ones(1), None, weights, None).equal(part.abs().float())


@pytest.mark.parametrize("kind", CELLS)
def test_a_training_loop_over_a_cell_equals_torchs(kind):
    ours, stock = with_stock(kind, CPU)
    x, found = torch.randn(4, 3, INPUT, requires_grad=True), []
    with torch.enable_grad():
        for cell, frames in ((ours, x), (stock, x.double())):
            state = None
            for frame in frames:
                state = cell(frame, state)
            assert ("_Step" in floats(state)[0].grad_fn.name()) == (cell is ours)
            found.append(torch.autograd.grad(floats(state)[-1].sum(), [x, *cell.parameters()]))
    assert_all_close(*found)
