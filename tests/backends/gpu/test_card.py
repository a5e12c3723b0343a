"""What only a card can show, for every design of both back ends."""

import copy

import pytest
import torch

import fastrnn
from fastrnn.backends import log
from fastrnn.backends.gpu import catalog, choice
from fastrnn.calls import Manhattan, Pooling, Recurrence
from tests.backends.gpu.forcing import only
from tests.support import kernels
from tests.support.kernels import PairCase, RecurrenceCase

pytestmark = pytest.mark.card

LOADED = [catalog.load(module) for module in catalog.MODULES.values()]
DESIGNS = [design for designs in LOADED if not isinstance(designs, str) for design in designs]
SCANS = [design for design in DESIGNS if design.op == "recurrence"]
OPTIONS = dict(layer_norm=True, resets=True, input_mask=True, zoneout="mask", form="lengths")
SMALL = RecurrenceCase(steps=5, batch=19, hidden=48, directions=2, form="lengths")
CASES = {
    "small": (SMALL, torch.float16),
    "small-gru": (RecurrenceCase("gru", 4, 3, hidden=23, form="packed"), torch.float32),
    "step": (RecurrenceCase("gru", 1, 2, hidden=200, form="step"), torch.bfloat16),
    "bsla": (RecurrenceCase("lstm", 25, 128, 64, 768, directions=2), torch.float16),
    "lstm-options": (RecurrenceCase(hidden=56, proj=40, cell_states=True, **OPTIONS), torch.half),
    "cho-options": (RecurrenceCase("cho_gru", hidden=30, **OPTIONS), torch.float32),
}


def label(design):
    return f"{design.backend}-{design.op}-{design.name}"


def call_on_card(kind, case, dtype):
    args = getattr(kernels, f"{kind.name}_arguments")(case)
    for i, arg in enumerate(args):
        if torch.is_tensor(arg) and not (kind is Recurrence and i == 4):  # batch_sizes
            args[i] = arg.to("cuda", dtype if arg.is_floating_point() else None)
    return kind(*args)


def skip_if_refused(design, call):
    if (excuse := design.refuses(call)) is not None:
        pytest.skip(excuse)


@pytest.mark.parametrize("design", SCANS, ids=label)
@pytest.mark.parametrize("name", CASES)
def test_recurrence_against_float64(design, name):
    case, dtype = CASES[name]
    skip_if_refused(design, call_on_card(Recurrence, case, dtype))
    with only(design):
        kernels.check_recurrence(case, design.backend, "cuda", dtype)


@pytest.mark.parametrize("design", [d for d in DESIGNS if d not in SCANS], ids=label)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_small_ops_against_float64(design, dtype):
    kind, case = {"pooling": Pooling, "manhattan": Manhattan}[design.op], PairCase(5, 21, 150, 70)
    skip_if_refused(design, call_on_card(kind, case, dtype))
    with only(design):
        getattr(kernels, f"check_{design.op}")(case, design.backend, "cuda", dtype)


@pytest.fixture(params=SCANS, ids=label)
def training(request):
    """A training step on one design, with the input and the device lengths that it reads."""
    skip_if_refused(request.param, call_on_card(Recurrence, SMALL, torch.float16))
    layer = fastrnn.LSTM(5, 48, bidirectional=True, device="cuda", dtype=torch.float16)
    x = torch.randn(5, 19, 5, device="cuda", dtype=torch.float16)
    lengths = torch.randint(0, 6, (19,), device="cuda")

    def step(lengths=lengths):
        out = layer(x, lengths=lengths)[0]
        return out.detach(), *torch.autograd.grad(out.square().sum(), list(layer.parameters()))

    with only(request.param), fastrnn.backend(request.param.backend):
        step()
        yield step, x, lengths


def test_graph_replay(training):
    step, x, lengths = training
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(3):
        x.normal_(), lengths.random_(0, 6)
        graph.replay()
        torch.testing.assert_close(captured, step())


def test_side_stream(training):
    step, x, _ = training
    expected, values, side = step(), x.clone(), torch.cuda.Stream()
    x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would now read zeros
        x.copy_(values)
        results = step()
    side.synchronize()
    torch.testing.assert_close(results, expected)


def test_no_host_synchronisation(training):
    step, _, lengths = training
    on_host = lengths.cpu()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(), step(on_host)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("error:fastrnn dropped")
def test_the_whole_choice_under_default_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("FASTRNN_CHECK", raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(choice, "_on_cards", choice.Chooser(catalog.MODULES, careful=True))
    layer, x = fastrnn.GRU(12, 64, device="cuda"), torch.randn(24, 64, 12, device="cuda")
    state = torch.cuda.get_rng_state()
    with log.record() as choices:
        out = layer(x)[0]
        out.square().sum().backward()
    assert choices and "reference" not in {chosen.backend for chosen in choices}
    assert torch.equal(torch.cuda.get_rng_state(), state)
    with fastrnn.backend("reference"):
        kernels.assert_close(out, copy.deepcopy(layer).double()(x.double())[0], 1e-2)
