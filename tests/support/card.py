"""A pretend GPU made of CPU tensors, on which the default path runs from the module to the launch.

Floating-point tensors claim to be on the card. The routing, the child process, the cache and the
drivers are the real ones. What stands behind them is a choice:

    cuda="host"         the kernels' own source, built for the host: real values, on a short ladder
    cuda="stub"         launches that do nothing, with the card's real limits and the whole ladder
    triton="interpret"  Triton's interpreter: real values
    triton="compile"    real compilation for the card, and launches that do nothing

torch's layers are given cuDNN's restrictions, and cuBLAS is written here from its manual. Times are
made up: this shows routes and values, never speed.
"""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import json
import os
import sys
import time
from ctypes import c_int, c_longlong, c_void_p
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from fastrnn import _torch_compat as compat
from fastrnn.backends import native
from fastrnn.backends.gpu import catalog, gemm
from fastrnn.backends.gpu.autotune import child, findings, sample, worker
from fastrnn.backends.gpu.catalog import Card
from fastrnn.ops import dispatch, forcing
from tests.support import ROOT

CARDS = {
    75: Card("pretend T4", (7, 5), 40, 65536),
    80: Card("pretend A100", (8, 0), 108, 166912),
    86: Card("pretend RTX 3090", (8, 6), 82, 101376),
    90: Card("pretend H100", (9, 0), 132, 232448),
    120: Card("pretend RTX 5090", (12, 0), 170, 101376),
}
_LAUNCHES = [
    *(f"{op}_{way}" for op in ("scan", "pooling", "manhattan") for way in ("forward", "backward")),
    *("prepare_forward", "direct_forward"),
]
_ALGORITHMS = "block", "linked", "grid", "step", "phased"
_CHILD = child.PROGRAM.replace("from ", f"import {__name__} as card; card.inherit(True); from ")


@dataclass
class PretendCard:
    folder: str  # for the cache, and for the events of every process
    architecture: int = 90
    cuda: str | None = "stub"
    triton: str | None = None
    host_module: str | None = None
    ours: float = 0.5  # our kernels' time, as a share of torch's
    slower_from: int = 1 << 30  # the batch from which ours take twice torch's time
    fault: str | None = None  # of the machine, as the child finds it
    faulty: dict = field(default_factory=dict)  # by kernel; see `launcher` and `seconds`
    batches: tuple = ()  # the ladder's, if not the usual ones
    capturing: bool = False
    syncs: int = 0  # how often lengths came to the host
    in_child: bool = False

    def record(self, kind, what=""):
        with open(Path(self.folder, "events"), "a") as file:
            file.write(json.dumps([kind, what, self.in_child]) + "\n")

    def events(self, kind, in_child=None):
        file = Path(self.folder, "events")
        lines = map(json.loads, file.read_text().splitlines() if file.exists() else [])
        return [what for k, what, child in lines if k == kind and in_child in (None, child)]

    @property
    def children(self):
        return len(self.events("child"))

    @property
    def stored(self):
        files = Path(self.folder, "cache").rglob("*.json")
        return [json.loads(file.read_text())["value"] for file in files]

    @staticmethod
    def lengths(values):
        """Lengths that are on the card."""
        tensor = torch.tensor(values)
        tensor.on_card = True
        return tensor

    @staticmethod
    def new_process():
        """Forget all that a process remembers."""
        for known in (dispatch._decided, child._known, catalog.dropped):
            known.clear()
        gemm._gemm.cache_clear()
        caches = {
            "cuda.device": "limits",
            "cuda.recurrence": "_plan",
            "triton.recurrence": "_plans",
        }
        for name, cached in caches.items():
            if module := sys.modules.get(f"fastrnn.backends.gpu.{name}"):
                getattr(module, cached).cache_clear()

    def publish(self, patch):
        """Let the processes that this one starts find the card."""
        patch.setenv("PRETEND_CARD", json.dumps(asdict(self)))
        if self.triton == "compile":
            patch.setenv("TRITON_INTERPRET", "0")
            patch.setenv("TRITON_CACHE_DIR", str(Path(self.folder, "triton")))

    def install(self, patch):
        self.new_process()
        self.publish(patch)
        patch.setenv("FASTRNN_CACHE_DIR", str(Path(self.folder, "cache")))
        patch.delenv("FASTRNN_CHECK", raising=False)
        patch.syspath_prepend(ROOT)
        patch.setattr(child, "PROGRAM", _CHILD)
        patch.setattr(child, "QUICK_SECONDS", 170)  # no test may depend on the machine's speed
        self._tensors(patch)
        self._runtime(patch)
        self._cudnn(patch)
        self._back_ends(patch)
        self._autotuning(patch)

    def _tensors(self, patch):
        def on_card(tensor):
            return tensor.is_floating_point() or getattr(tensor, "on_card", False)

        def to_host(tensor):
            if not getattr(tensor, "on_card", False):
                return tensor
            assert not self.capturing, "operation not permitted when stream is capturing"
            self.syncs += 1
            return torch.clone(tensor)

        def clone(tensor, **options):
            copy = torch.clone(tensor, **options)
            if getattr(tensor, "on_card", False):
                copy.on_card = True
            return copy

        patch.setattr(torch.Tensor, "is_cuda", property(on_card), raising=False)
        patch.setattr(torch.Tensor, "is_cpu", property(lambda t: not on_card(t)), raising=False)
        if variables := sys.modules.get("torch._dynamo.variables"):  # it does not read properties
            for name, truth in (("is_cuda", True), ("is_cpu", False)):

                def read(tensor, tracer, truth=truth):
                    return variables.ConstantVariable.create(
                        tensor.dtype.is_floating_point == truth
                    )

                patch.setattr(variables.TensorVariable, f"method_attr_{name}", read, raising=False)
        patch.setattr(torch.Tensor, "cpu", to_host, raising=False)
        patch.setattr(torch.Tensor, "clone", clone, raising=False)
        patch.setattr(torch.nn.RNNBase, "flatten_parameters", lambda self: None)

    def _runtime(self, patch):
        def set_device(device):
            if self.fault == "exclusive":
                raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

        def handle():
            if self.fault == "cublas":
                raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED from `cublasCreate`")
            return 1

        def gemm_call(function, *args):
            self.record("gemm")
            return function(*args) if self.values else 0

        def library(name, *args, real=ctypes.CDLL, **options):
            if str(name).startswith("libcublas"):
                return SimpleNamespace(
                    cublasGemmEx=_GEMM(partial(gemm_call, _cublas)),
                    cublasGemmStridedBatchedEx=_BATCHED(partial(gemm_call, _cublas_batched)),
                )
            return real(name, *args, **options)

        patch.setattr(catalog, "card", lambda device: CARDS[self.architecture])
        patch.setattr(torch.cuda, "set_device", set_device)
        patch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
        patch.setattr(torch.cuda, "synchronize", lambda: None)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)
        patch.setattr(compat, "exchange_device", int)
        patch.setattr(compat, "restore_device", int)
        patch.setattr(compat, "raw_stream", lambda index: 0)
        patch.setattr(compat, "blas_handle", handle)
        patch.setattr(ctypes, "CDLL", library)

    @property
    def values(self):
        return self.cuda == "host" or (self.cuda is None and self.triton == "interpret")

    def _cudnn(self, patch):
        def restricted(real):
            def layer(x, *args):
                packed = torch.is_tensor(args[0]) and not args[0].is_floating_point()
                hx, weights, biases, layers, dropout, training = args[packed:][:6]
                self.record("cudnn", [biases, layers])
                states = hx if isinstance(hx, list | tuple) else [hx]
                assert all(state.is_contiguous() for state in states), "rnn: hx is not contiguous"
                assert not dropout, "no recomputation can draw cuDNN's masks again"
                if torch.is_autocast_enabled("cpu"):
                    x, states, weights = (
                        x.half(),
                        [s.half() for s in states],
                        [w.half() for w in weights],
                    )
                assert len({t.dtype for t in (x, *states, *weights)}) == 1, "dtypes are mixed"
                hx = states if len(states) == 2 else states[0]
                with (
                    torch.autocast("cpu", enabled=False),
                    torch.backends.mkldnn.flags(False, allow_tf32=None),
                ):
                    results = real(x, *args[:packed], hx, weights, *args[packed + 2 :])
                return _OnceDifferentiable.apply(training, *results)

            return layer

        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            patch.setattr(torch, name, restricted(getattr(torch, name)))

    def _back_ends(self, patch):
        module = self._cuda_module()
        with patch.context() as importing:  # the real module need not have been built
            importing.setattr(native, "load", lambda name: module)
            from fastrnn.backends.gpu import cuda
        patch.setattr(cuda.device, "module", module)
        if self.triton == "compile":
            self._triton_driver()
        offered = {"cuda": cuda.KERNELS if self.cuda else "the cuda kernels were not built"}
        load = catalog.load

        def loaded(backend):
            return offered.get(backend) or (load(backend) if self.triton else "it is not installed")

        patch.setattr(catalog, "load", loaded)

    def _cuda_module(self):
        limits = CARDS[self.architecture]
        if self.cuda == "host":
            spec = importlib.util.spec_from_file_location("host._cuda", self.host_module)
            behind = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(behind)
        else:
            behind = SimpleNamespace(**dict.fromkeys(_LAUNCHES, len))

        def launcher(name):
            def launch(fields):
                self.record("launch", name)
                kernel = _ALGORITHMS[fields[50]] if name.startswith(("scan", "prepare")) else name
                fault = self.faulty.get(kernel.removesuffix("_forward"))
                if fault == "raise":
                    raise RuntimeError("fastrnn: CUDA error: too many resources for launch")
                if fault == "refused":
                    raise RuntimeError("fastrnn: CUDA error: too many blocks in cooperative launch")
                if fault == "wrong when long" and fields[12] > 3:
                    fault = "wrong"
                if fault == "crash":
                    ctypes.string_at(0)
                if fault == "hang":
                    time.sleep(1000)
                if not (fault == "wrong" and name.endswith("backward")):
                    getattr(behind, name)(fields)

            return launch

        module = ModuleType("fastrnn._cuda")
        blocks = 4 if self.cuda == "host" else limits.processors
        module.limits, module.CELLS = (
            lambda index, stream, most: (blocks, limits.shared_bytes),
            native.load("cpu").cells,
        )
        vars(module).update({name: launcher(name) for name in _LAUNCHES})
        return module

    def _triton_driver(self):
        """For a process that has not imported Triton's interpreter."""
        import triton
        from triton.backends.compiler import GPUTarget

        def current_device():
            if self.fault == "no-compiler":
                raise RuntimeError("Failed to find C compiler. Please specify via CC")
            return 0

        def compiled(*, src, metadata, cache_hit, **_):
            if not cache_hit:
                self.record("compilation", metadata["name"])

        def launcher(source, metadata):
            self.record("binary", metadata.hash)
            return lambda *args: None

        triton.knobs.compilation.listener = compiled
        shared = CARDS[self.architecture].shared_bytes
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=current_device,
                get_current_stream=lambda device: 0,
                get_current_target=lambda: GPUTarget("cuda", self.architecture, 32),
                launcher_cls=launcher,
                utils=SimpleNamespace(
                    get_device_properties=lambda device: {"max_shared_mem": shared},
                    load_binary=lambda *args: (1, 1, 0, 0, 1024),
                    unload_module=lambda module: None,
                ),
            )
        )

    def _autotuning(self, patch):
        made = SimpleNamespace(batch=0)

        def inputs(problem, module, batch, steps, real=sample.Inputs):
            if self.fault == "full":
                raise torch.OutOfMemoryError("CUDA out of memory")
            made.batch = batch
            return real(problem, module, batch, min(steps, 4))

        def seconds(run):
            route = forcing.thread.name  # of the run that was checked just now
            if self.faulty.get(route.partition("/")[2]) == "crash when timed":
                ctypes.string_at(0)
            ours = self.ours if made.batch < self.slower_from else 2
            later = route.endswith(("linked", "grid", "step", "wide")) + route.endswith("step")
            return 1e-3 * (1 if route == "torch" else ours + later / 1000)

        patch.setattr(sample, "Inputs", inputs)
        patch.setattr(worker, "_seconds", seconds)
        patch.setattr(worker, "card_is_busy", lambda device: self.fault == "busy")
        if self.batches or self.values:
            patch.setattr(findings, "BATCHES", tuple(self.batches) or (4,))
        if self.values:
            patch.setattr(findings, "STEPS", (8, 8))
        else:
            patch.setattr(sample, "_error", lambda result, truth: 0.0)


def inherit(in_child=False):
    """Install the card of the process that started this one."""
    pretend = PretendCard(**json.loads(os.environ["PRETEND_CARD"]) | {"in_child": in_child})
    if in_child:
        pretend.record("child")
    pretend.install(pytest.MonkeyPatch())
    return pretend


class _OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, training, *results):
        ctx.training = training
        ctx.set_materialize_grads(False)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx, *grads):
        if any(grad is not None for grad in grads):
            assert ctx.training, "cudnn RNN backward can only be called in training mode"
            assert not torch.is_grad_enabled(), "double backwards is not supported for CuDNN RNNs"
        return None, *grads


_MATRIX = c_void_p, c_int, c_int
_GEMM = ctypes.CFUNCTYPE(
    c_int, c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, c_int, c_int
)
_STRIDED = *_MATRIX, c_longlong
_BATCHED = ctypes.CFUNCTYPE(
    c_int, c_void_p, *[c_int] * 5, c_void_p, *_STRIDED * 2, c_void_p, *_STRIDED, *[c_int] * 3
)


def _cublas_batched(*args):
    """The same for each of a batch, whose matrices lie a stride of elements apart."""

    def matrix(first, i):
        address, kind, ld, stride = args[first : first + 4]
        return address + i * stride * (2 if kind else 4), kind, ld

    return max(
        _cublas(*args[:7], *matrix(7, i), *matrix(11, i), args[15], *matrix(16, i), *args[21:])
        for i in range(args[20])
    )


def _cublas(handle, transa, transb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, *rest):
    """C = alpha op(A) op(B) + beta C, with every matrix stored by columns."""
    beta, c, c_type, ldc, compute, _ = rest
    shapes = (k, m) if transa else (m, k), (n, k) if transb else (k, n), (m, n)
    if any(ld < rows for ld, (rows, _) in zip((lda, ldb, ldc), shapes, strict=True)):
        return 7  # invalid value
    if (
        a_type != b_type
        or c_type not in (a_type, 0)
        or compute not in (68, 69, 77 - 9 * bool(a_type))
    ):
        return 15  # not supported

    def matrix(address, kind, ld, shape):
        dtype = {0: torch.float32, 2: torch.float16, 14: torch.bfloat16}[kind]
        size = ((shape[1] - 1) * ld + shape[0]) * dtype.itemsize
        memory = (ctypes.c_char * size).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, (1, ld))

    a, b, c = map(matrix, (a, b, c), (a_type, b_type, c_type), (lda, ldb, ldc), shapes)
    if compute == 77:  # TF32 keeps ten bits
        a, b = ((t.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32) for t in (a, b))
    alpha, beta = (ctypes.c_float.from_address(scalar).value for scalar in (alpha, beta))
    product = alpha * ((a.T if transa else a).double() @ (b.T if transb else b).double())
    c.copy_(product + beta * c if beta else product)
    return 0
