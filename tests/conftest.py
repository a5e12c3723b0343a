import importlib.util
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.backends.gpu.cuda.host import build

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

os.environ.setdefault("FASTRNN_CHECK", "0")  # the tests hold every kernel against float64 anyway
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "card: needs a GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("card") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded_and_exact(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.manual_seed(0)
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="session")
def host_binding(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("needs g++ on Linux")
    return build.binding(tmp_path_factory.mktemp("binding"))


@pytest.fixture(scope="session")
def host_module(host_binding, tmp_path_factory):
    """The CUDA kernels' source, built for the host."""
    return str(build.module(tmp_path_factory.mktemp("host"), host_binding, None))


@pytest.fixture
def pretend(request, tmp_path, monkeypatch):
    """Returns a function that installs a PretendCard with the given fields."""
    from tests.support.card import PretendCard

    if torch.cuda.is_available():
        pytest.skip("there is a real card")

    def install(**fields):
        if fields.get("cuda") == "host":
            fields["host_module"] = request.getfixturevalue("host_module")
        if fields.get("triton"):
            pytest.importorskip("triton")
        card = PretendCard(str(tmp_path), **fields)
        card.install(monkeypatch)
        return card

    yield install
    PretendCard.new_process()


@pytest.fixture
def defaults(tmp_path, monkeypatch):
    """A real card as a user first meets it."""
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FASTRNN_CHECK", raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr("fastrnn.ops.dispatch._decided", {})
    monkeypatch.setattr("fastrnn.backends.gpu.autotune.child._known", {})


@pytest.fixture
def instruction_set(request):
    from fastrnn.backends import native

    module = native.load("cpu")
    before = module.instruction_set()
    module.use_instruction_set(request.param)
    yield request.param
    module.use_instruction_set(before)


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """The interpreter patches triton.language again at each call of a function, which is slow."""
    if not importlib.util.find_spec("triton"):
        return
    interpreter = importlib.import_module("triton.runtime.interpreter")
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def patched_once(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", patched_once)


@pytest.fixture(scope="session", autouse=True)
def dense_atomics():
    """Before Triton 3.9, the interpreter's atomics read a broadcast value as if it were dense."""
    if not importlib.util.find_spec("triton"):
        return
    builder = importlib.import_module("triton.runtime.interpreter").InterpreterBuilder
    atomic = builder.create_atomic_rmw

    def dense(self, operation, pointer, value, *rest):
        value.data = np.ascontiguousarray(value.data)
        return atomic(self, operation, pointer, value, *rest)

    builder.create_atomic_rmw = dense
