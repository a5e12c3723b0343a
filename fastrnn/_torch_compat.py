"""Every use of a private torch name, each with its reason.

Most are aliases of C functions, since they run on every call and a wrapper would cost more than
they do.
"""

import contextlib
from collections.abc import Callable, Iterator
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
from torch import _C, nn
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["is_fake", "tree_leaves", "tree_map_only"]  # none has a public counterpart

# What watches or changes a call. Only tracing has a public test, which is three times as slow.
is_tracing = _C._get_tracing_state
dispatch_modes = _C._len_torch_dispatch_stack
function_modes = _C._len_torch_function_stack
any_autocast = _C._is_any_autocast_enabled
any_requires_grad = _C._any_requires_grad
deterministic = _C._get_deterministic_algorithms
in_transform = _C._functorch.peek_interpreter_stack  # true even below the transform's own layer
compiler_watching = _C._dynamo.eval_frame.get_eval_frame_callback  # for the frames that we call

# The profiler. record_function would cost microseconds even when that is off.
profiling = _C._autograd._profiler_enabled
profiled = _C._profiler._RecordFunctionFast

# torch.backends.cpu does not report it.
cpu_has_bfloat16 = torch.cpu._is_avx512_bf16_supported
CLAMP_IS_CLOSED = torch.__version__ < "2.14"  # whether its gradient passes at the bounds

# One launch for many copies.
copy_all = torch._foreach_copy_

# torch.cuda's public forms build Python objects. A CPU build of torch lacks the last two.
exchange_device, restore_device = torch.cuda._exchange_device, torch.cuda._maybe_exchange_device
raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
blas_handle: Any = getattr(_C, "_cuda_getCurrentBlasHandle", None)

# Autograd's nodes, by which a checkpoint's recomputation is matched with its forward pass.
running_node = _C._current_autograd_node
node_number = methodcaller("_sequence_nr")
next_node_number = _C._autograd._get_sequence_nr

# torch.compiler.disable, without the second that importing Dynamo takes.
not_compiled = torch._disable_dynamo


def constant_when_compiled(function: Any) -> Any:
    """torch.compiler.assume_constant_result, likewise."""
    function._dynamo_marked_constant = True
    return function


@constant_when_compiled
def tf32_allowed(switch: str) -> bool:
    """For "rnn" or "matmul". The public switches raise once their two spellings have been mixed."""
    return _C._get_fp32_precision_getter("cuda", switch) == "tf32"


without_dispatch_modes = _disable_current_modes


class QuietDispatchMode(TorchDispatchMode):
    """A mode that sees ATen's operators, without the second that importing Dynamo takes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def unpack_hook() -> Any:
    """What gives back the tensors that autograd saves now, such as a checkpoint's; or None."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[1]


def modes_only_count_or_cache() -> bool:
    """Whether each dispatch mode is the FLOP counter's or a selective checkpoint's."""
    modes = map(_C._get_dispatch_stack_at, range(dispatch_modes()))
    harmless = "torch.utils.flop_counter", "torch.utils.checkpoint"
    return all(type(mode).__module__ in harmless for mode in modes)


def transforming() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is under way."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_formulas(gradients: Any) -> bool:
    """In a backward pass: whether it will be differentiated, or its gradients are batched."""
    if torch.is_grad_enabled():
        return True
    functorch = _C._functorch
    for g in gradients:
        if g is not None and (
            functorch.is_legacy_batchedtensor(g) or functorch.is_functorch_wrapped_tensor(g)
        ):
            return True
    return False


def quick_apply(function: Any) -> Callable[..., Any]:
    """Function.apply without its support for torch.func, which is most of its cost."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@contextlib.contextmanager
def autograd_in_operator() -> Iterator[None]:
    """Turn autograd on inside an operator, where the dispatcher has excluded it."""
    keys, guard = _C.DispatchKey, _C._SetExcludeDispatchKeyGuard
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        guard(keys.AutogradFunctionality, False),
        guard(keys.ADInplaceOrView, False),
    ):
        yield


@contextlib.contextmanager
def unset_memory_as_nan() -> Iterator[None]:
    """torch.use_deterministic_algorithms does this, but imports the compiler."""
    before = deterministic()
    _C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        _C._set_deterministic_algorithms(before, warn_only=False)


@constant_when_compiled
def may_break_graph() -> bool:
    """While Dynamo traces: whether the user allows graph breaks. torch offers no way to ask."""
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    return tracer is None or not (tracer.one_graph or tracer.error_on_graph_break)


def allow_rnn() -> Any:
    """A context in which Dynamo traces subclasses of torch.nn's recurrent layers."""
    return torch._dynamo.config.patch(allow_rnn=True)


def layer_weights(layer: nn.RNNBase, traced: bool) -> list[Any]:
    """The weights that torch's own forward would use, in its order, after any outside change."""
    names = layer._flat_weights_names
    if traced or not all(map(is_, layer._flat_weights, map(layer._parameters.get, names))):
        if torch.compiler.is_compiling():
            return [getattr(layer, name) for name in names]
        layer._update_flat_weights()  # slow, and seldom needed
    return layer._flat_weights


def attributes(module: nn.Module, names: tuple[str, ...]) -> list[Any]:
    """getattr for each name, but several times as fast for a parameter."""
    own = module._parameters
    return [own[name] if name in own else getattr(module, name) for name in names]


buffers = attrgetter("_buffers")  # several times as fast as an attribute


def drop_parameters(module: nn.Module, chosen: Callable[[str], object]) -> None:
    """Let go of every reference that a recurrent module has to these. A shallow copy keeps them."""
    module._parameters = {name: p for name, p in module._parameters.items() if not chosen(name)}
    module._buffers = dict(module._buffers)
    for name in ("_flat_weights", "_flat_weight_refs", "_flat_weights_names", "_all_weights"):
        vars(module).pop(name, None)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def never_compiled(function: Any) -> Any:
    """Keep Dynamo from a function that C++ calls, and from all that it calls, at no cost."""
    frames = _C._dynamo.eval_frame
    skip: Any = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unregister(library: torch.library.Library, operators: Any) -> None:
    """A Library has no public way to take back its kernels, and the compiler remembers them."""
    library._destroy()
    for operator in operators:
        operator._dispatch_cache.clear()


def torchs_kernel(operator: Any, key: str, keys: Any, *args: Any) -> Any:
    """Run an operator that torch builds from others, as if we had registered nothing for it."""
    if key == "BackendSelect":
        return operator.redispatch(keys.remove(_C.DispatchKey.BackendSelect), *args)
    if _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PythonDispatcher):
        return operator.decompose(*args)  # the compiler's form of it, in Python
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args)


def script_as(module: nn.Module, stock: type) -> None:
    """From __prepare_scriptable__: give the module another class while TorchScript compiles it.

    Returning another module would not do, since torch puts that one into the user's own model.
    """
    recursive = torch.jit._recursive
    create = recursive.create_script_module

    def create_once(*args: Any, **keywords: Any) -> Any:
        recursive.create_script_module = create
        own, module.__class__ = type(module), stock
        try:
            return create(*args, **keywords)
        finally:
            module.__class__ = own

    recursive.create_script_module = create_once


def children(module: nn.Module) -> Any:
    """named_children(), but a child that has two names comes under both."""
    return module._modules.items()
