"""fastrnn.freeze."""

import copy
import gc
import io
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn
from fastrnn.backends import native
from tests.support import ROOT
from tests.support.kernels import assert_close
from tests.support.modules import CELLS, LAYERS, floats, state_for
from tests.support.targets import threads

KERNELS = native.load("cpu")
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1.5e-2, torch.int8: 4e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


@pytest.fixture
def processors(monkeypatch):
    """Iterating over it goes through each instruction set, with and without its dot products."""
    before = KERNELS.instruction_set()

    def each():
        for name in KERNELS.instruction_sets:
            for dot_products in (True, False):
                KERNELS.use_instruction_set(name), KERNELS.use_dot_products(dot_products)
                yield

    yield each
    KERNELS.use_instruction_set(before), KERNELS.use_dot_products(True)


def frozen(layer, dtype=torch.float32):
    return fastrnn.freeze(copy.deepcopy(layer), dtype)


@st.composite
def calls(draw):
    kind, sizes = (
        draw(st.sampled_from(LAYERS + CELLS)),
        st.integers(9, 40) | st.sampled_from([64, 150]),
    )
    inputs, hidden, batch = draw(sizes), draw(sizes), draw(st.integers(1, 14))
    options, keywords = (
        {"bias": draw(st.booleans()), "layer_norm": draw(st.integers(0, 3)) == 0},
        {},
    )
    if "GRU" in kind:
        options["reset_after"] = draw(st.booleans())
    torch.manual_seed(draw(st.integers(0, 99)))
    x = torch.randn(3, batch, inputs)
    if kind in CELLS:
        return getattr(fastrnn, kind)(inputs, hidden, **options), x[0], batch, keywords
    options |= {"num_layers": draw(st.integers(1, 2)), "bidirectional": draw(st.booleans())}
    options |= {
        "zoneout": draw(st.sampled_from([0, 0.25])),
        "dropout": 0.5 * (options["num_layers"] - 1),
    }
    if kind == "LSTM" and draw(st.booleans()):
        options["proj_size"] = hidden - 1
    form = draw(st.sampled_from(["padded", "lengths", "packed", "resets", "batch_first"]))
    lengths = torch.randint(1, 4, (batch,))
    keywords = {"lengths": {"lengths": lengths}, "resets": {"resets": x[..., 0] > 1}}.get(form, {})
    x = pack_padded_sequence(x, lengths, enforce_sorted=False) if form == "packed" else x
    x = x.transpose(0, 1) if form == "batch_first" else x
    layer = getattr(fastrnn, kind)(inputs, hidden, batch_first=form == "batch_first", **options)
    return layer.eval(), x, batch, keywords


@each_dtype
def test_cpu_against_float64(dtype, processors):
    @settings(max_examples=60)
    @given(calls())
    @torch.no_grad()
    def check(call):
        layer, x, batch, keywords = call
        hx, ours = state_for(layer, batch), frozen(layer, dtype)
        wide = tuple(t.double() for t in hx) if isinstance(hx, tuple) else hx.double()
        with fastrnn.backend("reference"):
            expected = floats(layer.double()(x.double(), wide, **keywords))
        for _ in processors():
            for result, truth in zip(floats(ours(x, hx, **keywords)), expected, strict=True):
                assert result.dtype == torch.float32
                assert_close(result, truth, TOLERANCE[dtype] * (1 + 3 * layer.layer_norm))

    check()


@each_dtype
@pytest.mark.parametrize(("batch", "hidden"), [(1, 700), (20, 330)])
@torch.no_grad()
def test_cpu_large_layers_on_any_number_of_threads(dtype, batch, hidden):
    layer, x = nn.LSTM(1100, hidden), torch.randn(4, batch, 1100)
    ours, results = frozen(layer, dtype), []
    for count in (1, 2, 5):
        with threads(count):
            results.append(ours(x)[0])
    assert_close(results[0], layer.double()(x.double())[0], TOLERANCE[dtype])
    assert results[0].equal(results[1]) and results[0].equal(results[2])


@torch.no_grad()
def test_cpu_int8_never_saturates(processors):
    cell = nn.RNNCell(4096, 3, bias=False, nonlinearity="relu")
    cell.weight_ih.fill_(1)
    x, ours = torch.ones(1, 4096), frozen(cell, torch.int8)
    x[0, 0] = 0
    for _ in processors():
        assert ours(x)[0].tolist() == pytest.approx([4095] * 3, rel=1e-5)


@torch.no_grad()
def test_cpu_an_int8_row_depends_on_no_other(processors):
    ours, x = frozen(nn.GRU(30, 70), torch.int8), torch.randn(5, 9, 30)
    x[:, 1] *= 1000
    x[0, 2, 7] = torch.nan
    for _ in processors():
        out = ours(x)[0]
        assert out[:, 0].equal(ours(x[:, 0])[0]) and out[:, 2].isnan().all()


@each_dtype
def test_it_pickles_and_its_state_dict_loads(dtype):
    layer, x, file = frozen(nn.LSTM(5, 7, 2), dtype), torch.randn(3, 5), io.BytesIO()
    other = frozen(nn.LSTM(5, 7, 2), dtype)
    other(x), other.load_state_dict(layer.state_dict())
    torch.save(layer, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert layer(x)[0].equal(other(x)[0]) and layer(x)[0].equal(loaded(x)[0])
    with pytest.raises(RuntimeError, match="another layer or dtype"):
        frozen(nn.LSTM(6, 7, 2), dtype).load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match="another layer or dtype"):
        both_ways = frozen(nn.GRU(4, 4, bidirectional=True), dtype)
        both_ways.load_state_dict(frozen(nn.GRU(4, 4, 2), dtype).state_dict())
    with pytest.raises(RuntimeError, match="before fastrnn.freeze"):
        other.load_state_dict(nn.LSTM(5, 7, 2).state_dict())
    with pytest.raises(RuntimeError, match="upgrade"):
        other.load_state_dict({"words": layer.words + 1})


def test_format_1_loads_on_every_processor(processors):
    """Written by the first release that had freeze. Never make it again."""
    stored = torch.load(ROOT / "tests/stored/frozen-v1.pt", weights_only=False)
    for dtype, (pickled, state, expected) in stored["layers"].items():
        fresh = frozen(fastrnn.LSTM(5, 18, proj_size=3, layer_norm=True), dtype)
        fresh.load_state_dict(state)
        for _ in processors():
            for layer in (pickled, fresh):
                assert_close(layer(stored["x"])[0], expected, 1e-3)


def test_the_weights_are_let_go():
    layer = nn.LSTM(64, 64)
    weight, size = weakref.ref(layer.weight_hh_l0), sum(p.nbytes for p in layer.parameters())
    assert fastrnn.freeze(layer, torch.int8) is layer
    assert [(p.numel(), p.dtype) for p in layer.parameters()] == [(0, torch.float32)]
    gc.collect()
    assert weight() is None and layer.words.nbytes < 0.31 * size
    assert fastrnn.explain(layer, torch.ones(2, 64))[0].reason == "the layer is frozen"


@pytest.mark.parametrize("kind", LAYERS + CELLS)
def test_it_is_still_of_its_kind_and_keeps_what_else_it_had(kind):
    original = getattr(nn, kind)(3, 4)
    original.start = nn.Parameter(torch.ones(4))
    names = list(original.state_dict())
    layer = fastrnn.freeze(copy.copy(original)).to("cpu").train()
    assert isinstance(layer, type(original)) and layer.start is original.start
    assert list(original.state_dict()) == names
    assert type(copy.deepcopy(fastrnn.convert(layer))) is type(layer)
    with pytest.raises(AttributeError, match="zoneout is fixed"):
        layer.zoneout = 0.5
    with pytest.raises(AttributeError, match="packed"):
        layer.weight_ih_l0  # noqa: B018


@pytest.mark.parametrize("scale", [1e-4, 1e4, torch.inf])
@torch.no_grad()
def test_cpu_int8_takes_features_of_any_scale(scale, processors):
    layer, x = nn.GRU(8, 64), torch.randn(20, 4, 8)
    if scale == torch.inf:
        x[0, 0, 0] = -scale
        layer.weight_ih_l0[:, 0] = layer.weight_ih_l0[:, 0].sign() / 16
    else:
        x[..., 0] *= scale
        layer.weight_ih_l0[:, 0] /= scale
    ours = frozen(layer, torch.int8)
    for _ in processors():
        assert_close(ours(x)[0], layer(x)[0], 8e-3)


def test_gradients_are_refused():
    model = fastrnn.freeze(nn.Sequential(nn.Linear(3, 4), nn.GRUCell(4, 5)))
    out = model(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="frozen layer has no gradients"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.GRU(2, 3, device="meta"), "on meta"),
        (lambda: nn.GRU(2, 3).double(), "float64"),
        (lambda: type("Mine", (nn.GRU,), {})(2, 3), "Mine is a subclass"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.GRU(2, 3), "weight_hh_l0"), "subclass"),
        (lambda: nn.utils.weight_norm(nn.GRU(2, 3), "weight_hh_l0"), "hook"),
        (lambda: torch.jit.script(nn.GRU(2, 3)), "scripted"),
        (lambda: frozen(nn.GRU(2, 3)), "already"),
    ],
)
def test_a_refusal_changes_nothing(make, reason):
    model = nn.ModuleList([nn.LSTM(2, 3), make()])
    with pytest.raises(ValueError, match=f"cannot freeze 1: .*{reason}"):
        fastrnn.freeze(model, torch.int8)
    assert type(model[0]) is nn.LSTM and len(list(model[0].parameters())) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_tools_get_the_right_result_or_an_error():
    layer, x = frozen(nn.GRU(4, 5)), torch.randn(3, 2, 4)
    expected = layer(x)[0]
    assert torch.compile(layer, backend="eager")(x)[0].equal(expected)
    assert layer(torch._neg_view(-x))[0].equal(expected)
    with torch.autocast("cpu"), fastrnn.backend("reference"), torch.profiler.profile():
        assert layer(x)[0].equal(expected)
        assert layer(x.bfloat16())[0].equal(layer(x.bfloat16().float())[0])
    for tool in (torch.jit.trace, torch.export.export, lambda m, _: torch.jit.script(m)):
        with pytest.raises(Exception, match="frozen layer cannot be traced or exported"):
            tool(layer, (x,))
    with pytest.raises(ValueError, match="dtype"):
        layer(x.double())
    with pytest.raises(RuntimeError, match="input_size"):
        layer(x[..., :3])
