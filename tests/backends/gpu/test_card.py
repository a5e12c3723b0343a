"""What only a card can show: every kernel of both back ends, and the default path."""

import copy
import time

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn.backends.gpu import catalog, gemm
from fastrnn.backends.gpu.autotune import child
from fastrnn.calls import Manhattan, Pooling, Problem, Recurrence
from fastrnn.ops import forcing, log
from tests.support import kernels
from tests.support.forcing import only
from tests.support.kernels import PairCase, RecurrenceCase
from tests.support.modules import assert_all_close, call, loss_of, trace

pytestmark = pytest.mark.card

LOADED = [catalog.load(backend) for backend in catalog.BACKENDS]
KERNELS = [kernel for offered in LOADED if not isinstance(offered, str) for kernel in offered]
SCANS = [kernel for kernel in KERNELS if kernel.op == "recurrence"]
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
PAIR = PairCase(5, 21, 150, 70)


def label(kernel):
    return f"{kernel.backend}-{kernel.op}-{kernel.name}"


def refusal(kernel, case, dtype):
    kind = {"recurrence": Recurrence, "pooling": Pooling, "manhattan": Manhattan}[kernel.op]
    made = kind.of(*getattr(kernels, f"{kind.name}_arguments")(case))
    problem = Problem(*made.problem())._replace(device=torch.device("cuda", 0), dtype=dtype)
    answer = kernel.binaries(problem, made.batch, made.steps)
    return answer if isinstance(answer, str) else None


def skip_if_refused(kernel, case, dtype):
    if excuse := refusal(kernel, case, dtype):
        pytest.skip(excuse)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tf32", [False, True])
def test_cublas(dtype, tf32):
    a, b = (torch.randn(37, size, device="cuda").to(dtype) for size in (150, 70))
    wide, tf32 = torch.full((150, 80), torch.nan, device="cuda"), tf32 and dtype.itemsize == 4
    for times in (1, 2):
        gemm.matmul(a.T, b, wide[:, :70], tf32, add=times == 2)
        expected = times * a.T.double() @ b.double()
        kernels.assert_close(wide[:, :70], expected, 3e-3 if tf32 else 1e-5)
    assert wide[:, 70:].isnan().all()


@pytest.mark.parametrize("kernel", SCANS, ids=label)
@pytest.mark.parametrize("name", CASES)
def test_recurrence_against_float64(kernel, name):
    case, dtype = CASES[name]
    skip_if_refused(kernel, case, dtype)
    with only(kernel):
        kernels.check_recurrence(case, kernel.backend, "cuda", dtype)


@pytest.mark.parametrize("kernel", [k for k in KERNELS if k not in SCANS], ids=label)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_small_ops_against_float64(kernel, dtype):
    skip_if_refused(kernel, PAIR, dtype)
    with only(kernel):
        getattr(kernels, f"check_{kernel.op}")(PAIR, kernel.backend, "cuda", dtype)


@pytest.fixture(params=SCANS, ids=label)
def training(request):
    """A training step on one kernel, with the input and the device lengths that it reads."""
    skip_if_refused(request.param, SMALL, torch.float16)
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


def exactly(layer, x, use):
    with fastrnn.backend("reference"):
        return trace(copy.deepcopy(layer).double(), (x,), use)


@pytest.mark.parametrize(
    ("kind", "sizes", "dtype"),
    [("GRU", (12, 64, 24, 64), None), ("LSTM", (768, 768, 25, 128), torch.bfloat16)],
    ids=["bike", "bsla"],
)
def test_default_path(kind, sizes, dtype, defaults):
    layer = getattr(fastrnn, kind)(*sizes[:2], bidirectional=True, device="cuda")
    x, state = torch.randn(*sizes[2:], sizes[0]), torch.cuda.get_rng_state()

    def use(layer, x):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            return layer(x)

    start = time.monotonic()
    with log.record() as choices:
        results = trace(layer, (x,), use)
    print(f"The first call took {time.monotonic() - start:.1f} s", *choices, child._known, sep="\n")
    (found,) = child._known.values()
    assert found.binaries and not (found.faults or found.trouble)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert_all_close(results, exactly(layer, x, call), kernels.TOLERANCE[dtype or torch.half])


@pytest.mark.parametrize("use", ["eval", "penalty", "checkpoint", "lengths", "bf16"])
@pytest.mark.parametrize("bias", [True, False])
def test_default_path_on_cudnn(use, bias, monkeypatch):
    """What the pretend card assumes of cuDNN."""
    layer = fastrnn.LSTM(8, 16, 2, bias, dropout=0.3, bidirectional=True, device="cuda")
    x, lengths = torch.randn(6, 3, 8), torch.tensor([6, 0, 2], device="cuda")

    def run(layer, x):
        torch.manual_seed(0)
        if use == "penalty":
            return torch.autograd.grad(loss_of(layer(x)), x, create_graph=True)
        if use == "checkpoint":
            return checkpoint(layer, x, use_reentrant=False)
        with torch.autocast("cuda", torch.bfloat16, enabled=use == "bf16"):
            return layer(x, lengths=lengths if use == "lengths" else None)

    layer.train(use in ("penalty", "checkpoint"))
    with fastrnn.backend("reference"):  # in float32, to draw the same masks
        expected = trace(layer, (x,), run)
    monkeypatch.setattr(forcing.thread, "name", "torch")
    with log.record() as choices:
        results = trace(layer, (x,), run)
    assert choices[0].backend == "torch"
    assert_all_close(results, expected, 3e-2 if use == "bf16" else 1e-4)
