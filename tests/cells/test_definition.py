"""What a step may not do, the library's cells beside others', and the generated C++."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import fastrnn
from fastrnn.cells.program import parse
from fastrnn.cells.registry import CELLS
from scripts import generate_cells

SCALE, ONE = torch.ones(3), torch.nn.Parameter(torch.tensor(1.0))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u):
        return (u > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad


REFUSED = [
    (lambda x, r, s, v: Spike.apply(x[0]), "SpikeBackward.*surrogate"),
    (lambda x, r, s, v: x[0].requires_grad and x[0].register_hook(abs), "gradient hook"),
    (lambda x, r, s, v: setattr(x[0], "data", r[0]), "assigns to .data"),
    (lambda x, r, s, v: torch.no_grad()(torch.relu_)(x[0]), "hides aten.relu_"),
    (lambda x, r, s, v: x[0].data.relu_(), "in place"),
    (lambda x, r, s, v: x[0].index_put(((r[0] > 0).long(),), torch.tensor(1.0)), "by position"),
    (lambda x, r, s, v: x[0].view(-1), "another shape"),
    (lambda x, r, s, v: x[0] if x[0].shape[1] < 100 else r[0], "reads a shape"),
    (lambda x, r, s, v: x[0] - x[0].mean(), "aten.mean"),
    (lambda x, r, s, v: x[0].softmax(-1), "aten._softmax"),
    (lambda x, r, s, v: x[0].max(), "aten.max"),
    (lambda x, r, s, v: x[0] @ torch.ones(3, 3), "another shape"),
    (lambda x, r, s, v: x[0].roll(1, -1), "aten.roll"),
    (lambda x, r, s, v: x[0][:, :1] + s[0], "aten.slice"),
    (lambda x, r, s, v: x[0] if torch.ones(()) > 0 else r[0], "branches on a value"),
    (lambda x, r, s, v: x[0] if s[0] > 0 else r[0], "Boolean value"),
    (lambda x, r, s, v: x[0] * SCALE, "aten.mul a captured tensor"),
    (lambda x, r, s, v: x[0] * ONE, "captured tensor"),
    (lambda x, r, s, v: x[0] * ONE.item(), "reads it into Python"),
    (lambda x, r, s, v: x[0] + torch.randn_like(x[0]), "random, with aten.randn_like"),
    (lambda x, r, s, v: F.dropout(x[0], 0.1), "random, with aten.bernoulli_"),
    (lambda x, r, s, v: x[0] * random.random(), "differs from call to call"),
    (lambda x, r, s, v: x[0] / x[0].shape[-1], "reads a shape"),
    (lambda x, r, s, v: x[0] * x[0].tolist()[0][0], "a value"),
    (lambda x, r, s, v: x[0].half(), "torch.float16"),
    (lambda x, r, s, v: x[0].long(), "torch.int64"),
    (lambda x, r, s, v: torch.div(x[0], 2, rounding_mode="trunc"), "aten.div in a form"),
    (lambda x, r, s, v: s[0].detach().add_(x[0]) + s[0], "in place"),
    (lambda x, r, s, v: (x[0], r[0]), "returns 2 states, but has states=1"),
    (lambda x, r, s, v: None, "must return tensors"),
    (lambda x, r, s, v: x[1], "gates=1.*IndexError"),
]


@pytest.mark.parametrize(("step", "reason"), REFUSED)
def test_a_refusal_names_its_cause_and_the_users_line(step, reason):
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match=reason) as caught:
        fastrnn.Recurrent(fastrnn.cell(gates=1)(step), 2, 3)
    assert f"{__file__}, line {step.__code__.co_firstlineno}" in str(caught.value)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_module_may_not_depend_on_its_mode():
    class Step(torch.nn.Dropout):
        def forward(self, x, r, state, v):
            return super().forward(x[0])

    with pytest.raises(ValueError, match="draws at random"):
        fastrnn.cell(gates=1)(step := Step().eval()).program()
    assert not step.training


def test_limits_and_bad_arguments():
    def long(x, r, state, v):
        return sum(x[0] * i for i in range(1500))

    with pytest.raises(ValueError, match="more than 2,000 operations"):
        fastrnn.cell(gates=1)(long).program()
    with pytest.raises(ValueError, match=r"step\(x, r, state, v\)"):
        fastrnn.cell(gates=1)(lambda x, h: x).program()
    for sizes in ({"gates": 0}, {"gates": 17}, {"gates": 1, "states": 0}, {"gates": 1.0}):
        with pytest.raises(ValueError, match="must be an integer from"):
            fastrnn.cell(**sizes)
    with pytest.raises(TypeError, match="fastrnn.cell"):
        fastrnn.Recurrent(long, 2, 3)
    for keywords, reason in [({"heads": 4}, "must divide"), ({"proj_size": 2}, "reads h itself")]:
        with pytest.raises(ValueError, match=reason):
            fastrnn.Recurrent(fastrnn.cells.ligru, 2, 6, **keywords)


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        torch._subclasses.FakeTensorMode,
    ],
)
def test_the_callers_modes_do_not_change_the_program(mode):
    expected = fastrnn.cells.slstm.program()
    with mode():
        assert fastrnn.cells.slstm.program() == expected


def test_a_program_reads_back_and_a_damaged_one_is_refused():
    text = fastrnn.cells.slstm.program()
    assert parse(text).text() == text
    for old, new in [
        ("x3", "x4"),
        ("tanh", "exec"),
        ("t0", "t99"),
        (" 4 4 4", " 4 4 3"),
        ("|", ""),
    ]:
        with pytest.raises(ValueError, match="there is no cell"):
            CELLS[text.replace(old, new)]
    with pytest.raises(RuntimeError, match="later release"):
        CELLS[re.sub("^1", "2", text)]


def test_the_generated_cpp_is_current():
    assert generate_cells.TARGET.read_text() == generate_cells.source()


@pytest.mark.parametrize(
    ("name", "theirs", "keywords"),
    [
        ("indrnn", "IndRNNCell", {"nonlinearity": "relu"}),
        ("ligru", "LiGRUCell", {}),
        ("peephole_lstm", "PeepholeLSTMCell", {}),
    ],
)
def test_beside_torchrecurrent(name, theirs, keywords):
    other = getattr(pytest.importorskip("torchrecurrent"), theirs)(5, 8, **keywords)
    layer, x, state = (
        fastrnn.Recurrent(getattr(fastrnn.cells, name), 5, 8),
        torch.randn(20, 3, 5),
        None,
    )
    for key, value in other.named_parameters():
        own = getattr(layer, ("vectors" if key in ("vector_u", "weight_ph") else key) + "_l0", None)
        value.data = torch.zeros_like(value) if own is None else own.data.view_as(value)
    for frame, out in zip(x, layer(x)[0], strict=True):
        state = other(frame, state)
        torch.testing.assert_close(out, state[0] if isinstance(state, tuple) else state)


def test_beside_xlstm():
    vanilla = pytest.importorskip("xlstm.blocks.slstm.src.vanilla")
    layer, x = fastrnn.Recurrent(fastrnn.cells.slstm, 5, 8, heads=2), torch.randn(20, 3, 5)
    by_head = layer.weight_hh_l0.view(4, 2, 4, 4).transpose(0, 1).flatten(1, 2)
    weights = by_head, layer.bias_ih_l0 + layer.bias_hh_l0
    step = vanilla.slstm_pointwise_function_registry["slstm"]
    each, last, _ = vanilla.slstm_forward(
        x @ layer.weight_ih_l0.T, torch.zeros(4, 3, 8), *weights, step
    )
    out, state = layer(x)
    torch.testing.assert_close((out, torch.cat(state)), (each[0, 1:], last))


def test_beside_mingru_pytorch():
    """Its candidate is x + 0.5 where x is positive."""
    other = pytest.importorskip("minGRU_pytorch.minGRU").minGRU(8)
    layer, x = fastrnn.Recurrent(fastrnn.cells.mingru, 8, 8, batch_first=True), torch.rand(3, 20, 8)
    with torch.no_grad():
        layer.weight_ih_l0[8:].abs_()
        layer.bias_ih_l0.copy_(torch.arange(16) // 8 / 2)
        other.to_hidden_and_gate.weight.copy_(layer.weight_ih_l0.roll(8, 0))
    torch.testing.assert_close(layer(x)[0], other(x))
