"""How often a call launches a kernel, and how the launches share the card."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastrnn
from fastrnn import _torch_compat as compat
from fastrnn.backends.gpu import catalog
from tests.support.modules import assert_all_close


class TorchsLaunches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), keywords=None):
        if not (function.is_view or "empty" in function.__name__):
            self.names.append(function.__name__)
        return function(*args, **keywords or {})


@contextlib.contextmanager
def launches(card, monkeypatch):
    """Yields a list that gets ours, cuBLAS's and torch's."""
    found, before = [], {kind: len(card.events(kind)) for kind in ("launch", "gemm")}
    monkeypatch.setattr(compat, "dispatch_modes", int)  # or the mode would change the route
    with TorchsLaunches() as mode:
        yield found
    ours = card.events("launch")[before["launch"] :]
    prepared = ["prepare"] * ours.count("scan_backward")
    found += [
        *ours,
        *prepared,
        *["gemm"] * (len(card.events("gemm")) - before["gemm"]),
        *mode.names,
    ]


@pytest.fixture
def unchecked(pretend, monkeypatch):
    def install(**options):
        card = pretend(**options)
        monkeypatch.setenv("FASTRNN_CHECK", "0")
        return card

    return install


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("hidden", "batch"), [(64, 8), (768, 16), (768, 128)])
def test_training_takes_eight_launches(unchecked, monkeypatch, kind, bidirectional, hidden, batch):
    card = unchecked()
    layer = getattr(fastrnn, kind)(16, hidden, bidirectional=bidirectional).half()
    x = torch.randn(3, batch, 16).half().requires_grad_()
    seed = torch.empty(3, batch, hidden * (1 + bidirectional), dtype=torch.half)
    with launches(card, monkeypatch) as found:
        torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], seed)
    assert len(found) == 8, found


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "LSTMCell", "GRUCell", "RNNCell"])
def test_one_step_takes_one_launch(unchecked, monkeypatch, kind):
    card, module = unchecked(), getattr(fastrnn, kind)(16, 512)
    x = torch.randn(*[1] * ("Cell" not in kind), 2, 16)
    with torch.no_grad():
        state = module(x) if "Cell" in kind else module(x)[1]
        with launches(card, monkeypatch) as found:
            module(x, state)
    assert found == ["direct_forward"]


@pytest.mark.parametrize("steps", [1, 3])
def test_float32_weights_are_cast_on_the_way(unchecked, steps):
    layer, x = fastrnn.GRU(5, 8, bidirectional=True), torch.randn(steps, 2, 5, requires_grad=True)

    def results():
        out = layer(x)[0].float()
        return [out, *torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])]

    expected, card = results(), unchecked(cuda="host")
    with torch.autocast("cpu", torch.half):
        assert_all_close(results(), expected, 4e-3)
    assert "scan_backward" in card.events("launch")


@pytest.mark.parametrize(
    ("backend", "variables", "left"),
    [(None, {}, 132), ("gloo", {}, 132), ("nccl", {}, 100), ("nccl", {"NCCL_MAX_CTAS": "8"}, 124)],
)
def test_multiprocessors_are_left_to_nccl(monkeypatch, backend, variables, left):
    card = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132)
    group = {"is_initialized": bool(backend), "get_world_size": 2, "get_backend": backend}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    for name, value in group.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(catalog, "left_free", catalog.left_free.__wrapped__)
    assert catalog.card.__wrapped__(torch.device("cuda")).processors == left


def test_an_earlier_error_is_the_users_and_drops_no_kernel(unchecked, monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: device-side assert triggered")

    unchecked(faulty={"block": "raise"})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(RuntimeError, match="device-side assert"):
        fastrnn.LSTM(5, 8)(torch.randn(3, 2, 5))
    assert not catalog.dropped
