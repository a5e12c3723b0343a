"""Each CUDA kernel on a card: the host's cases, sizes that fill the card, streams and graphs."""

import pytest
import torch

import fastrnn
from fastrnn import ops
from tests.backends.gpu.cuda import cases
from tests.backends.gpu.cuda.cases import BF16, F16, F32, TF32
from tests.support import kernels
from tests.support.kernels import RecurrenceCase, run_op

pytestmark = pytest.mark.card
pytest.importorskip("fastrnn._cuda", reason="the CUDA kernels were not built")

RECURRENT = ["block", "grid", "step", "phased"]


@pytest.fixture(autouse=True)
def fit_card():
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8.0")


@pytest.mark.parametrize(("name", "dtype", "case", "wanted"), cases.RECURRENCES)
def test_small_layers(name, dtype, case, wanted):
    cases.check_recurrence("cuda", name, dtype, case, wanted)


@pytest.mark.parametrize(
    ("name", "dtype", "sizes"),
    [
        ("block", F16, {"hidden": 128, "batch": 300}),
        ("block", TF32, {"hidden": 64, "batch": 82, "cell": "gru"}),
        ("grid", F16, {"hidden": 768, "batch": 128}),
        ("grid", BF16, {"hidden": 650, "batch": 300, "cell": "gru"}),
        ("grid", F32, {"hidden": 300, "batch": 40}),
        ("step", TF32, {"hidden": 1030, "batch": 20}),
        ("phased", F32, {"hidden": 500, "batch": 70, "proj": 400, "layer_norm": True}),
        ("phased", F16, {"hidden": 256, "batch": 33, "cell": "cho_gru"}),
    ],
)
def test_large_layers(name, dtype, sizes):
    case = RecurrenceCase(steps=9, form="lengths", directions=2, resets=True, **sizes)
    cases.check_recurrence("cuda", name, dtype, case, {})


@pytest.mark.parametrize(("dtype", "case"), cases.PAIRS)
def test_pooling_and_head(dtype, case):
    cases.check_pair("cuda", dtype, case)


@pytest.mark.parametrize("name", [*RECURRENT, "pooling"])
def test_lengths_out_of_range(name):
    cases.check_lengths_out_of_range("cuda", name)


@pytest.mark.parametrize("name", RECURRENT)
def test_a_graph_replays_on_new_input(name):
    """Capture fails on any host synchronisation, and misses a launch on another stream."""
    arguments = kernels.recurrence_arguments(RecurrenceCase(hidden=96, batch=20, directions=2))
    arguments = [a.to("cuda", F16) if torch.is_tensor(a) else a for a in arguments]
    x = arguments[0].requires_grad_()

    def train():
        out = run_op(ops.recurrence, *arguments)[0]
        return out.detach(), torch.autograd.grad(out.square().sum(), x)[0]

    wanted = {"slices": 2} if name != "block" else {}
    with cases.serving(name, **wanted), fastrnn.backend("cuda"):
        train()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = train()
        for _ in range(3):
            x.detach().normal_()
            graph.replay()
            torch.testing.assert_close(replayed, train(), atol=2e-3, rtol=2e-3)
