"""fastrnn.enable(): torch's own layers on our kernels."""

import copy
import io
import warnings

import onnx
import pytest
import torch
from torch import nn
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastrnn
from fastrnn.ops import log
from tests.support.kernels import TOLERANCE
from tests.support.modules import (
    CELLS,
    HIDDEN,
    INPUT,
    assert_all_close,
    call,
    each_kind,
    each_layer,
    floats,
    loss_of,
    sample,
    state_for,
    trace,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def served(module, *inputs, use=call, by="cpu", tolerance=TOLERANCE[torch.float32]):
    expected = trace(module, inputs, use)
    with fastrnn.enable(), log.record() as choices:
        results = trace(module, inputs, use)
    assert {choice.backend for choice in choices} == {by}
    assert_all_close(results, expected, tolerance)


def subclass(kind, **arguments):
    return type("Mine", (getattr(nn, kind),), {})(INPUT, HIDDEN, **arguments)


@each_layer
@pytest.mark.parametrize("form", ["padded", "unbatched", "packed"])
@pytest.mark.parametrize("bias", [False, True])
def test_subclasses(kind, form, bias):
    shape = {"LSTM": {"proj_size": 3}, "RNN": {"nonlinearity": "relu"}}.get(kind, {})
    layer = subclass(kind, num_layers=2, bias=bias, batch_first=True, bidirectional=True, **shape)
    x = sample(kind)
    packed = pack_padded_sequence(x, [1, 2, 2], batch_first=True, enforce_sorted=False)
    x = {"padded": x, "unbatched": x[0], "packed": packed}[form]
    served(layer, x, state_for(layer, *[3] * (form != "unbatched")))


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("bias", [False, True])
def test_cells(kind, bias):
    served(subclass(kind, bias=bias), sample(kind))


@each_kind
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(kind, mode):
    module, x = subclass(kind), sample(kind)
    with mode():
        expected = floats(module(x))
        with fastrnn.enable():
            assert fastrnn.explain(module, x).backends == {"cpu"}
            assert_all_close(floats(module(x)), expected)


def test_dropout_draws_torchs_masks():
    def use(module, x):
        torch.manual_seed(1)
        return module(x)

    served(nn.GRU(INPUT, HIDDEN, 3, dropout=0.4), sample("GRU"), use=use)


def test_a_parametrized_layer():
    served(
        nn.utils.parametrizations.weight_norm(nn.LSTM(INPUT, HIDDEN), "weight_hh_l0"), sample("")
    )


@each_kind
def test_a_scripted_model(kind):
    script = torch.jit.script(Holder(getattr(nn, kind)(INPUT, HIDDEN)))
    for _ in range(3):  # TorchScript optimises after a few calls
        served(script, sample(kind))


def test_a_direct_call():
    def use(layer, x, h):
        return torch._VF.gru(x, h, layer.all_weights[0], True, 1, 0.0, True, False, False)

    layer = nn.GRU(INPUT, HIDDEN)
    served(layer, sample("GRU"), state_for(layer, 2), use=use)


def test_second_derivatives():
    def use(module, x):
        return torch.autograd.grad(loss_of(module(x)), x, create_graph=True)

    layer, x = nn.GRU(INPUT, HIDDEN), sample("GRU")
    with fastrnn.enable():
        results = trace(layer, (x,), use)
    assert_all_close(results, trace(layer, (x,), use))


@pytest.mark.parametrize("card", [{"cuda": "host"}, {"architecture": 75}], ids=["ours", "torch"])
@pytest.mark.parametrize("kind", ["GRU", "LSTMCell"])
def test_on_a_gpu(pretend, card, kind):
    pretend(**card)
    by = "cuda" if "cuda" in card else "torch"
    served(subclass(kind), sample(kind), by=by, tolerance=TOLERANCE[torch.float16])


def test_our_own_call_of_torchs_layer_is_left_to_torch(pretend):
    pretend(architecture=75)
    with fastrnn.enable():
        assert len(fastrnn.explain(fastrnn.GRU(INPUT, HIDDEN), sample("GRU"), lengths=[3, 1])) == 1


def test_what_we_decline_goes_to_torch():
    class Tagged(torch.Tensor):
        pass

    layer, x = nn.GRU(INPUT, HIDDEN), sample("GRU")
    expected = layer(x)[0]

    def loss(parameters):
        return torch.func.functional_call(layer, parameters, x)[0].sum()

    gradients = torch.func.grad(loss)(dict(layer.named_parameters()))
    with fastrnn.enable(), log.record() as choices:
        assert torch.equal(layer(x.as_subclass(Tagged))[0], expected)
        torch.testing.assert_close(torch.func.grad(loss)(dict(layer.named_parameters())), gradients)
        with pytest.raises(RuntimeError, match="mat1 and mat2|size"):
            torch.gru(
                x[..., 1:],
                state_for(layer, 2),
                layer.all_weights[0],
                True,
                1,
                0,
                0 > 1,
                False,
                False,
            )
    assert [choice.backend for choice in choices] == ["torch"] * 3


def is_on():
    return bool(fastrnn.explain(nn.RNN(INPUT, 2), sample("RNN")))


def test_it_nests_and_leaves_nothing_behind():
    def table():
        return [torch._C._dispatch_dump_table(f"aten::{n}") for n in ("lstm.data", "gru_cell")]

    before = table()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fastrnn.enable()
        with pytest.raises(KeyError), fastrnn.enable():
            with fastrnn.enable():
                fastrnn.disable()
            raise KeyError
        out = nn.RNN(INPUT, 2)(sample("RNN"))[0]
        assert is_on()
        for _ in range(2):
            fastrnn.disable()
            assert not is_on()
    out.sum().backward()
    assert table() == before


def with_and_without(work):
    with fastrnn.enable():
        enabled = work()
    return enabled, work()


def operators(graph):
    return [str(node.target) for node in graph.nodes]


@each_kind
@pytest.mark.parametrize("how", ["export", "strict", "decomposed", "make_fx", "trace", "compile"])
def test_tracers_see_torchs_operators(kind, how):
    model, x = Holder(getattr(nn, kind)(INPUT, HIDDEN)).eval(), sample(kind)

    def work():
        if how == "trace":
            return [node.kind() for node in torch.jit.trace(model, x).inlined_graph.nodes()]
        if how == "make_fx":
            return operators(make_fx(model)(x).graph)
        if how == "compile":
            torch.compiler.reset()
            recorder = AotEagerAndRecordGraphs()
            with torch._dynamo.config.patch(allow_rnn=True), torch.no_grad():  # or torch fails
                torch.compile(model, backend=recorder, fullgraph=True)(x)
            return operators(recorder.fw_graphs[0].graph)
        program = torch.export.export(model, (x,), strict=how == "strict")
        return operators((program.run_decompositions() if how == "decomposed" else program).graph)

    enabled, plain = with_and_without(work)
    assert enabled == plain and "fastrnn" not in str(plain)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_onnx_is_as_without_it(kind, dynamo):
    model, x = Holder(getattr(nn, kind)(INPUT, HIDDEN)).eval(), sample(kind)

    def work():
        file = io.BytesIO()
        program = torch.onnx.export(model, (x,), None if dynamo else file, dynamo=dynamo)
        graph = (program.model_proto if dynamo else onnx.load_from_string(file.getvalue())).graph
        return [node.op_type for node in graph.node]

    enabled, plain = with_and_without(work)
    assert enabled == plain and kind in plain


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_is_as_without_it():
    model, x = Holder(nn.LSTM(INPUT, HIDDEN)), sample("LSTM")
    quantize = torch.ao.quantization.quantize_dynamic
    enabled, plain = with_and_without(lambda: quantize(copy.deepcopy(model))(x)[0])
    assert torch.equal(enabled, plain) and not torch.equal(plain, model(x)[0])


def test_explain_names_each_layer():
    model = Holder(nn.Sequential(Holder(subclass("GRUCell")), fastrnn.RNNCell(HIDDEN, 2)))
    with fastrnn.enable():
        explanation = fastrnn.explain(model, sample("GRUCell"))
    assert [choice.layer for choice in explanation] == ["inner.0.inner", "inner.1"]
    assert str(explanation).startswith("inner.0.inner: recurrence_forward: cpu")


def test_convert_says_when_it_changed_nothing():
    with pytest.warns(UserWarning, match=r"changed nothing.*fastrnn\.enable\(\)"):
        fastrnn.convert(nn.Linear(2, 3))
    with pytest.warns(UserWarning, match=r"1.inner \(scripted\).*fastrnn\.enable\(\)"):
        fastrnn.convert(nn.Sequential(nn.GRU(2, 3), torch.jit.script(Holder(nn.GRU(2, 3)))))


def test_a_checkpoint_whose_forward_pass_alone_is_counted():
    layer, x = nn.GRU(INPUT, HIDDEN), sample("GRU").requires_grad_()
    expected = torch.autograd.grad(layer(x)[0].sum(), x)
    with fastrnn.enable():
        with FlopCounterMode(display=False) as counter:
            loss = checkpoint(layer, x, use_reentrant=False)[0].sum()
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
    assert counter.get_total_flops()


def test_compiled_autograd():
    cell, x = nn.GRUCell(INPUT, HIDDEN), sample("GRUCell").requires_grad_()
    expected = torch.autograd.grad(cell(x).sum(), x)[0]
    with fastrnn.enable(), torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="aot_eager")(cell(x).sum())
    torch.testing.assert_close(x.grad, expected)


def test_a_block_may_be_entered_again():
    block, layer = fastrnn.enable(), nn.GRU(INPUT, HIDDEN)
    for _ in range(2):
        with block:
            assert fastrnn.explain(layer, sample("GRU")).backends == {"cpu"}
    assert not fastrnn.explain(layer, sample("GRU"))
