"""Tools that watch a model: the profiler, the FLOP counter, torch.fx, the compiler and editors."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch import fx, nn
from torch.utils.flop_counter import FlopCounterMode

import fastrnn
from tests.support import ROOT
from tests.support.modules import (
    CELLS,
    INPUT,
    LAYERS,
    any_module,
    assert_all_close,
    each_kind,
    each_layer,
    each_module,
    floats,
    loss_of,
    sample,
    with_stock,
)
from tests.support.targets import CPU


@each_module
@pytest.mark.parametrize("training", [False, True])
def test_the_profiler_sees_each_pass(kind, training):
    with torch.profiler.profile() as profile, torch.set_grad_enabled(training):
        loss = loss_of(any_module(kind, CPU)[0](sample(kind)))
        if training:
            loss.backward()
    ends = [e.name.rpartition("_")[2] for e in profile.events() if e.name.startswith("fastrnn::")]
    assert ends == ["forward", "backward"][: 1 + training]


def flops(module, x, backward=False):
    with FlopCounterMode(display=False) as counter:
        loss = loss_of(module(x))
        if backward:
            loss.backward()
    return counter.get_total_flops()


@each_module
def test_flops_are_counted_as_torch_counts_them(kind):
    shape = {"num_layers": 2, "bidirectional": True} if kind in LAYERS else {}
    shape |= {"proj_size": 3} if kind == "LSTM" else {}
    ours, stock = (
        with_stock(kind, CPU, **shape) if kind in LAYERS + CELLS else any_module(kind, CPU)
    )
    x = sample(kind).requires_grad_()
    assert flops(ours, x) == flops(stock, x.double())
    assert flops(ours, x, backward=True) == 3 * flops(ours, x)


def test_flops_are_counted_when_the_counter_is_imported_later():
    program = (
        "import torch, fastrnn; from torch.utils.flop_counter import FlopCounterMode\n"
        "with FlopCounterMode(display=False) as c: fastrnn.RNN(2, 3)(torch.ones(4, 2), lengths=3)\n"
        "print(c.get_total_flops())"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)) == 2 * 3 * 15


@each_module
def test_fx_traces_a_model(kind):
    model, x = nn.Sequential(any_module(kind, CPU)[0]), sample(kind)
    traced = fx.symbolic_trace(model)
    assert_all_close(floats(traced(x)), floats(model(x)))
    assert fastrnn.explain(traced, x).backends == {"cpu"}


def test_in_fx_a_layer_is_one_module_that_follows_eval():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = fastrnn.LSTM(INPUT, 4, 2, dropout=0.5, zoneout=0.5)

        def forward(self, x, lengths):
            out, (h, _) = self.rnn(x, lengths=lengths)
            return out + h[0]

    model, inputs = Model(), (sample("LSTM"), torch.tensor([3, 1]))
    traced = fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.find_nodes(op="call_module")] == ["rnn"]
    torch.testing.assert_close(traced.eval()(*inputs), model.eval()(*inputs))


@each_kind
def test_in_fx_a_hook_runs_once(kind):
    model, x = nn.Sequential(with_stock(kind, CPU)[0]), sample(kind)
    model[0].register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    assert_all_close(floats(fx.symbolic_trace(model)(x)), floats(model(x)))


@each_layer
def test_a_default_compile_does_not_trace_our_internals(kind):
    def frames(module):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        compiled = torch.compile(lambda x: module(x * 2), backend="aot_eager")
        for training in (True, False):
            with torch.set_grad_enabled(training):
                compiled(sample(kind))
        return torch._dynamo.utils.counters["frames"]["total"]

    ours, stock = with_stock(kind, CPU)
    plain = frames(stock.float())
    assert frames(ours) <= plain + 2
    with fastrnn.enable():
        assert frames(stock) <= plain + 2


@each_kind
def test_editors_see_torchs_arguments_in_torchs_order(kind):
    stock, ours = getattr(nn, kind), inspect.signature(getattr(fastrnn, kind)).parameters
    theirs = inspect.signature(stock if kind in CELLS else nn.RNNBase).parameters
    shared = [name for name in theirs if name != "mode" and (name != "proj_size" or kind == "LSTM")]
    assert [name for name in ours if name in shared] == shared and "layer_norm" in ours
    assert [ours[name].default for name in shared] == [theirs[name].default for name in shared]


def test_every_public_name_has_a_docstring_and_a_real_signature():
    from fastrnn import functional, models, training

    bare = []
    for package in (fastrnn, functional, models, training):
        for name in set(package.__all__) - {"functional"}:
            public = getattr(package, name)
            members = [v for k, v in vars(public).items() if k[0] != "_" and inspect.isfunction(v)]
            members = [member for member in members if member.__name__ != "extra_repr"]
            bare += [f"{name}.{item.__name__}" for item in (public, *members) if not item.__doc__]
            own = inspect.isfunction(public) or "__init__" in vars(public)
            assert not own or "args" not in inspect.signature(public).parameters, name
    assert bare == []
