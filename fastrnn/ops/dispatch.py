"""The one place that decides what serves a call: `route`."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrnn import _torch_compat as compat
from fastrnn.backends import cpu
from fastrnn.backends.gpu import catalog
from fastrnn.calls import HALF, Problem, Stack
from fastrnn.ops import forcing
from fastrnn.ops.forcing import AUTO


class Route(NamedTuple):
    backend: str  # as `explain` names it; or "onnx", OPERATOR or UNCOMPILED
    reason: str = ""
    kernel: Any = None  # ours, if it is one of ours that serves the call
    name: str = AUTO  # what tells an operator to take this route
    forced: bool = False  # whether a kernel's failure is the user's to see


OPERATOR = "operator"  # the call has no values yet: its operator asks again when it runs
UNCOMPILED = "uncompiled"  # break the compiled graph, and ask again
CPU_BFLOAT16 = "cpu/bfloat16"
REFERENCE = Route("reference", "it was forced")

_CPU_DTYPES = (torch.float32, torch.float64, *HALF)
ON_CPU = {
    AUTO: Route("cpu", "the tensors are on the CPU", cpu),
    "cpu": Route("cpu", "it was forced", cpu, "cpu"),
    CPU_BFLOAT16: Route(
        "cpu", "autocast lets its products take bfloat16 factors", cpu, CPU_BFLOAT16
    ),
}
FROZEN = Route("cpu", "the layer is frozen", cpu)
_UNKNOWN = Route(OPERATOR)
_decided: dict[tuple[Any, ...], Route] = {}


def route(
    x: Tensor,
    call: Any,
    stack: Stack | None = None,
    told: str = "",
    saving: bool = False,
    plain: Any = None,
) -> Route:
    """Decide what serves `call`, whose input is `x`, and the rest of `stack` if it starts one.

    An operator passes the back end that it was `told`, and whether it is `saving` for backward.
    A shortcut has no `call`. It may give the start of a key in `_decided` as `plain`.
    """
    if call is not None and call.frozen:
        return FROZEN
    compiling = not told and torch.compiler.is_compiling()
    forced = told or forcing.thread.name
    if not (told or compiling) and (forced != AUTO or forcing.blocks):
        forced = forcing.current(x)

    # What only torch's own operators can do.
    if _writing_onnx() if compiling else compat.is_tracing():
        backend = "reference" if stack is None else "onnx" if compiling else "torch"
        return _without_kernels(backend, "a traced or ONNX model must run without fastrnn", forced)
    if forced == "reference":
        return REFERENCE
    if not told and compat.transforming():
        return _without_kernels("reference", "torch.func and forward mode need formulas", forced)

    if x.is_cpu and forced in ON_CPU:
        if x.dtype not in _CPU_DTYPES:
            return _without_kernels("reference", f"there are no kernels for {x.dtype}", forced)
        if not told and compat.any_autocast() and x.dtype == torch.float32:
            rounds = torch.is_autocast_enabled("cpu") and not (compiling and _exporting())
            if rounds and torch.get_autocast_dtype("cpu") == torch.bfloat16:
                forced = CPU_BFLOAT16
        return Route(OPERATOR, name=forced) if compiling else ON_CPU[forced]
    if call is None and compiling:
        return _UNKNOWN
    if call is None:
        return _decided.get((*(plain or ()), forced, compat.deterministic(), False), _UNKNOWN)
    if x.is_meta or (compiling and (forced != AUTO or _exporting())):
        return Route(OPERATOR, name=forced)
    if not compiling and type(x) is not Tensor and compat.is_fake(x):
        return Route(OPERATOR, name=forced)

    # On a GPU, torch's layer serves unless a kernel of ours has earned its place.
    problem, training = call.problem(stack), saving
    if "/" in told and catalog.dropped:
        forced = AUTO  # the kernel that a compiled graph names may be gone
    if not told and torch.is_grad_enabled():
        training = compiling or compat.any_requires_grad(*call.args)
    if stack is not None and (stack.dropout or stack.weight_dropout):
        training = True  # a reentrant checkpoint must draw the same masks with and without grad
    if compiling:
        return _compiled(problem, call, training)
    captured = (
        call.lengths is not None
        and (call.is_layer or call.lengths.is_cpu)
        and x.is_cuda
        and torch.cuda.is_current_stream_capturing()
    )
    fixed = compat.deterministic()
    key = problem, call.batch, call.steps, training, forced, fixed, captured
    found = _decided.get(key)
    if found is None:
        call.check(values=False)  # a bad call is not worth a wait
        if len(_decided) > 10_000:
            _decided.clear()  # the same answers come again
        found = _decided[key] = _on_gpu(*key)
    return found


def _on_gpu(
    fields: tuple[Any, ...],
    batch: int,
    steps: int,
    training: bool,
    forced: str,
    fixed: bool,
    captured: bool,
) -> Route:
    from fastrnn.backends.gpu import autotune  # slow to import, and of no use to a CPU program

    problem = Problem(*fields)
    if forced == "cpu":
        return _without_kernels("", f"it is on {problem.device}", forced)
    if forced == "torch":  # for timing it
        return Route("torch", "it was forced")
    if batch == 0:
        return Route("reference", "the batch is empty")
    lacks = ", ".join(problem.options) or "lengths inside a CUDA graph" * captured
    if fixed and forced == AUTO and not lacks:
        return Route("torch", "deterministic algorithms are on")
    backend = None if forced == AUTO else forced
    kernel, faster, reason = autotune.choose(problem, batch, steps, training, backend, fixed)
    if kernel is not None and (faster or lacks or backend):
        need = "it was forced; " if backend else f"torch has no {lacks}; " if lacks else ""
        name = f"{kernel.backend}/{kernel.name}"
        return Route(kernel.backend, need + reason, kernel, name, forced=bool(backend))
    if not lacks or backend:
        return _without_kernels("torch", reason, forced)
    reason = f"torch has no {lacks}, and {reason}"
    warnings.warn(f"fastrnn runs a slow loop: {reason}", RuntimeWarning, stacklevel=1)
    return Route("reference", reason)


def _compiled(problem: tuple[Any, ...], call: Any, training: bool) -> Route:
    """torch's layer has no fast form in a graph, so like torch.nn's it stays out where it may."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    lacks = problem[-1] if call.name == "recurrence" else ()
    if not (call.is_layer or lacks):
        return Route("torch", "the compiler fuses its operators")
    name, key = AUTO, (*problem, call.batch, call.steps)
    if all(has_static_value(v) for v in key if isinstance(v, int | torch.SymInt)):
        *fields, batch, steps = (int(v) if isinstance(v, torch.SymInt) else v for v in key)
        name = _kernel_name(tuple(fields), batch, steps, training)
    if name == AUTO and not lacks and compat.may_break_graph():
        return Route(UNCOMPILED)
    return Route(OPERATOR, name=name)


@compat.constant_when_compiled
def _kernel_name(problem: tuple[Any, ...], batch: int, steps: int, training: bool) -> str:
    fixed = compat.deterministic()
    return _on_gpu(problem, batch, steps, training, AUTO, fixed, False).name


def _without_kernels(backend: str, reason: str, forced: str) -> Route:
    if forced not in (AUTO, "reference"):
        raise RuntimeError(f"the {forced} back end cannot run this call: {reason}")
    return Route(backend, reason)


@compat.constant_when_compiled
def _exporting() -> bool:
    return torch.compiler.is_exporting()


@compat.constant_when_compiled
def _writing_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def drop(failed: Route, error: Exception, told: str = "") -> None:
    """Do without a kernel that failed to launch, or raise if the user forced its route."""
    if failed.forced and "/" not in told:
        raise error
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()  # raises if earlier work has failed, which every launch reports
    catalog.dropped[failed.kernel] = str(error)[:300]
    _decided.clear()
    warnings.warn(f"fastrnn dropped {failed.name}: {error}", RuntimeWarning, stacklevel=1)
