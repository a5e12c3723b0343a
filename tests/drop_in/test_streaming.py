"""One step a call without gradients, which takes a shortcut from the second call on."""

import pytest
import torch

import fastrnn
from tests.backends import CPU
from tests.drop_in.twins import (
    CELLS,
    INPUT,
    assert_all_close,
    each_kind,
    floats,
    state_for,
    twins,
)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@each_kind
@pytest.mark.parametrize(
    ("lead", "bias", "layers", "batch_first"),
    [((1,), True, 1, False), ((3,), True, 3, True), ((3,), False, 2, False), ((), True, 2, True)],
)
def test_a_stream_equals_torchs(kind, lead, bias, layers, batch_first):
    cell = kind in CELLS
    shape = {} if cell else {"num_layers": layers, "batch_first": batch_first}
    ours, stock = twins(kind, CPU, bias=bias, **shape)
    state = exact = None
    for step in range(6):
        x = torch.randn(*lead, INPUT)
        x = x if cell else x.unsqueeze(-2 if batch_first else 0)
        if step == 1:
            state = exact = None
        if step == 4:  # nothing of the weights may be remembered
            for module in (ours, stock):
                for parameter in module.parameters():
                    parameter.data = parameter.data * 0.5
        with CPU.serves() as choices:
            result = ours(x, state)
        expected = stock(x.double(), exact)
        assert_all_close(floats(result), floats(expected))
        state, exact = (result, expected) if cell else (result[1], expected[1])
        if step in (1, 3, 4, 5):
            assert {choice.reason for choice in choices} == {"it repeats a step"}


@each_kind
def test_a_call_that_differs_is_checked_afresh(kind):
    ours, stock = twins(kind, CPU)
    x, hx = torch.randn((2, INPUT) if kind in CELLS else (1, 2, INPUT)), state_for(ours, 2)
    for _ in range(2):
        ours(x, hx)
    strided = x.mT.contiguous().mT
    assert_all_close(floats(ours(strided, hx)), floats(stock.float()(x, hx)))
    for bad in ((x[..., :1, :], hx), (x.double(), hx), (x, [*floats(hx), x])):
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            ours(*bad)
    with torch.autocast("cpu"):
        assert floats(ours(x, hx))[0].dtype == torch.bfloat16
    next(ours.parameters()).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        ours(x, hx)


def test_dropout_still_draws_in_training_mode():
    layer, x = fastrnn.GRU(INPUT, 30, 2, dropout=0.5), torch.randn(1, 2, INPUT)
    layer.eval()(x)
    assert not torch.equal(layer.train()(x)[0], layer(x)[0])
