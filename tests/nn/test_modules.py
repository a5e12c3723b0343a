"""The layers as objects: their types, their state, and weights that are changed from outside."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import fastrnn
from tests.support.modules import (
    CELLS,
    HIDDEN,
    INPUT,
    any_module,
    compare,
    each_kind,
    each_layer,
    each_module,
    sample,
    state_for,
    with_stock,
)
from tests.support.targets import CPU, each_target


def recurrent_name(kind):
    return "weight_hh" if kind in CELLS else "weight_hh_l0"


@each_kind
def test_the_same_seed_gives_the_same_start(kind):
    modules = []
    for library in (fastrnn, nn):
        torch.manual_seed(3)
        modules.append(getattr(library, kind)(INPUT, HIDDEN))
        modules.append(torch.rand(1))
    ours, our_next_draw, stock, next_draw = modules
    assert isinstance(ours, type(stock)) and repr(ours) == repr(stock)
    assert list(ours.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert our_next_draw == next_draw
    ours.load_state_dict(stock.state_dict())
    stock.load_state_dict(ours.state_dict())


@each_target
@each_layer
def test_subclass_that_looks_inside(target, kind):
    def subclass(library):
        class Mine(getattr(library, kind)):
            def forward(self, x, h):
                self.flatten_parameters()
                scale = len(self._flat_weights_names) * self.all_weights[1][0].mean()
                return scale * super().forward(x, hx=h)[0]

        return Mine(INPUT, HIDDEN, 2)

    ours, stock = subclass(fastrnn).to(target.device), subclass(nn).double()
    stock.load_state_dict(ours.state_dict())
    compare(target, ours, stock, sample(kind), state_for(ours, 2))


@each_kind
@pytest.mark.filterwarnings("ignore:Mine sets a")
def test_attributes_of_a_subclass_are_never_taken_for_our_options(kind):
    def subclass(library):
        class Mine(getattr(library, kind)):
            def __init__(self):
                super().__init__(INPUT, HIDDEN)
                self.layer_norm, self.cell = nn.LayerNorm(INPUT), "mine"
                self.weight_dropout = self.zoneout = 0.5

            def forward(self, x):
                return super().forward(self.layer_norm(x))

        return Mine()

    ours, stock = subclass(fastrnn), subclass(nn).double()
    stock.load_state_dict(ours.state_dict())
    compare(CPU, ours, stock, sample(kind))


def test_a_rate_can_be_changed_between_calls():
    layer, x = fastrnn.GRU(INPUT, HIDDEN), sample("GRU")
    layer.zoneout = 1.0
    assert not layer(x)[0].any()


def test_the_names_that_saved_files_depend_on():
    """Pickled modules name their class, and checkpoints their parameters."""
    modules = {
        "fastrnn.nn.recurrent.LSTM": fastrnn.LSTM(2, 3, bias=False, layer_norm=True),
        "fastrnn.nn.cells.GRUCell": fastrnn.GRUCell(2, 3, bias=False, layer_norm=True),
        "fastrnn.nn.pooling.AttentionPooling": fastrnn.AttentionPooling(2, query_dim=3),
        "fastrnn.nn.manhattan.ManhattanHead": fastrnn.ManhattanHead(2),
    }
    assert [f"{type(m).__module__}.{type(m).__name__}" for m in modules.values()] == list(modules)
    assert [" ".join(module.state_dict()) for module in modules.values()] == [
        "weight_ih_l0 weight_hh_l0 gain_ih_l0 gain_hh_l0 gain_c_l0",
        "weight_ih weight_hh gain_ih gain_hh",
        "weight bias vector query_weight",
        "weight bias",
    ]


def _through_safetensors(module):
    clone = copy.deepcopy(module)
    clone.reset_parameters()
    tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    clone.load_state_dict(safetensors.torch.load(safetensors.torch.save(tensors)), assign=True)
    return clone.to(next(module.parameters()).device)


@each_target
@each_module
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _through_safetensors]
)
def test_copies(target, kind, clone):
    ours, exact = any_module(kind, target)
    compare(target, clone(ours), exact, sample(kind))


@each_target
@each_module
def test_weights_edited_or_swapped_between_calls(target, kind):
    modules = any_module(kind, target)
    compare(target, *modules, sample(kind))
    for module in modules:
        for parameter in module.parameters():
            parameter.data.add_(0.25)
    compare(target, *modules, sample(kind))
    for module in modules:  # views of one flat buffer at odd offsets, as FSDP makes them
        flat = nn.utils.parameters_to_vector(module.parameters()).detach()
        nn.utils.vector_to_parameters(torch.cat([flat[:1], flat * 0.5])[1:], module.parameters())
    compare(target, *modules, sample(kind))


@each_target
@each_kind
@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
    ],
    ids=["weight_norm", "parametrization", "prune"],
)
def test_reparametrised_weights(target, kind, wrap):
    modules = [wrap(module, recurrent_name(kind)) for module in with_stock(kind, target)]
    for _ in range(2):
        compare(target, *modules, sample(kind))
        for module in modules:
            torch.optim.SGD(module.parameters(), 0.1).step()


@each_target
@each_kind
def test_weight_dropout_from_outside(target, kind):
    name = recurrent_name(kind)
    modules = with_stock(kind, target)
    for module in modules:
        module.raw = nn.Parameter(getattr(module, name).data)
        delattr(module, name)
    for _ in range(2):
        mask = torch.rand(modules[0].raw.shape) < 0.5

        def use(module, x, mask=mask):
            setattr(module, name, module.raw * mask.to(x.device))
            return module(x)

        compare(target, *modules, sample(kind), use=use)


@each_target
@each_layer
def test_tied_frozen_and_transposed_weights(target, kind):
    modules = with_stock(kind, target, bidirectional=True)
    for module in modules:
        module.weight_hh_l0_reverse = module.weight_hh_l0
        module.weight_ih_l0.requires_grad_(False)
        module.weight_ih_l0_reverse.data = module.weight_ih_l0_reverse.data.T.contiguous().T
    compare(target, *modules, sample(kind))
    assert modules[0].weight_ih_l0.grad is None


@each_target
@each_module
def test_functional_call(target, kind):
    def use(module, x):
        halved = {name: 0.5 * parameter for name, parameter in module.named_parameters()}
        return torch.func.functional_call(module, halved, x), module(x)

    compare(target, *any_module(kind, target), sample(kind), use=use)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(INPUT, HIDDEN)
        self.again = self.lstm
        self.rest = nn.ModuleList([nn.GRU(HIDDEN, HIDDEN), nn.RNNCell(HIDDEN, 2)])

    def forward(self, x):
        return self.rest[1](self.rest[0](self.again(x)[0])[0][-1])


def test_convert_after_the_optimizer_was_built_and_revert():
    stock = Tagger().eval()
    model, calls = copy.deepcopy(stock), []
    model.lstm.register_forward_hook(lambda *_: calls.append(1))
    optimizers = [torch.optim.Adam(m.parameters(), 0.01) for m in (model, stock)]
    parameters = list(model.parameters())

    assert fastrnn.convert(model) is model
    assert type(model.lstm) is fastrnn.LSTM and model.again is model.lstm
    assert [type(m) for m in model.rest] == [fastrnn.GRU, fastrnn.RNNCell]
    assert not model.lstm.training
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    x = sample("LSTM")
    with CPU.serves():
        for _ in range(3):
            for trained, optimizer in zip((model, stock), optimizers, strict=True):
                optimizer.zero_grad()
                trained(x).square().sum().backward()
                optimizer.step()
    assert len(calls) == 3

    assert fastrnn.revert(model) is model
    assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]
    torch.testing.assert_close(model(x), stock(x))


def test_convert_takes_a_bare_layer_and_reports_subclasses():
    class Mine(nn.GRU):
        pass

    assert type(fastrnn.convert(nn.LSTMCell(2, 3))) is fastrnn.LSTMCell
    model = nn.ModuleDict({"mine": Mine(2, 3), "ours": fastrnn.GRU(2, 3)})
    with pytest.warns(UserWarning, match=r"alone: mine \(Mine\)\. fastrnn.enable"):
        fastrnn.convert(model)
    assert type(model.mine) is Mine


@pytest.mark.filterwarnings("ignore")
def test_revert_is_the_way_to_dynamic_quantisation():
    model = fastrnn.revert(fastrnn.convert(Tagger()))
    quantised = torch.ao.quantization.quantize_dynamic(model, {nn.GRU})
    assert type(quantised.rest[0]) is torch.ao.nn.quantized.dynamic.GRU


def test_explain_names_each_kernel_and_changes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(), fastrnn.convert(Tagger()))
    x = sample("LSTM")
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    explanation = fastrnn.explain(model, x)
    assert len(explanation) == 3 and explanation.backends == {"cpu"}
    assert "because the tensors are on the CPU" in str(explanation)
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), generator)
    with fastrnn.backend("reference"):
        assert fastrnn.explain(model, x).backends == {"reference"}


def test_a_forced_backend_that_cannot_run_the_call_raises():
    layer = fastrnn.GRU(INPUT, HIDDEN)
    with fastrnn.backend("cuda"), pytest.raises(RuntimeError, match="cuda"):
        layer(sample("GRU"))
    with fastrnn.backend("cpu"), pytest.raises(RuntimeError, match="torch.func"):
        torch.vmap(layer)(sample("GRU"))
    with pytest.raises(ValueError, match="unknown"), fastrnn.backend("tpu"):
        pass
