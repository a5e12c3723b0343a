"""Every use of a private torch name, each with its reason.

Most are aliases of C functions, since they run on every call and a wrapper would cost more than
they do.
"""

import contextlib
from collections.abc import Callable, Iterator
from operator import is_, methodcaller
from typing import Any

import torch
from torch import _C, nn
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

__all__ = ["is_fake", "tree_map_only"]  # neither has a public counterpart

# What watches or changes a call. Only tracing has a public test, which is three times as slow.
is_tracing = _C._get_tracing_state
dispatch_modes = _C._len_torch_dispatch_stack
function_modes = _C._len_torch_function_stack
any_autocast = _C._is_any_autocast_enabled
any_requires_grad = _C._any_requires_grad
deterministic = _C._get_deterministic_algorithms

# torch.backends.cpu does not report it.
cpu_has_bfloat16 = torch.cpu._is_avx512_bf16_supported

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


def saved_tensors_hooked() -> bool:
    """Whether something, such as a checkpoint, takes the tensors that autograd saves."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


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


def layer_weights(layer: nn.RNNBase) -> list[Any]:
    """The weights that torch's own forward would use, in its order, after any outside change."""
    names = layer._flat_weights_names
    if torch.compiler.is_compiling():
        return [getattr(layer, name) for name in names]
    if not all(map(is_, layer._flat_weights, map(layer._parameters.get, names))):
        layer._update_flat_weights()  # slow, and seldom needed
    return layer._flat_weights


def attributes(module: nn.Module, names: tuple[str, ...]) -> list[Any]:
    """getattr for each name, but several times as fast for a parameter."""
    own = module._parameters
    return [own[name] if name in own else getattr(module, name) for name in names]


def children(module: nn.Module) -> Any:
    """named_children(), but a child that has two names comes under both."""
    return module._modules.items()
