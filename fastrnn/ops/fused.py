"""Turns a kind of call into a differentiable operator."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from fastrnn.backends import log, reference, selection
from fastrnn.backends.gradients import differentiate, spread
from fastrnn.calls import Call, Tensors

_library = torch.library.Library("fastrnn", "DEF")
_ORDINARY = frozenset(
    {Tensor, torch.nn.Parameter, type(None), str, int, float, bool}  # a call's argument types
)


def unobserved(args: Sequence[Any]) -> bool:
    """Whether nothing needs to see this call as an operator: no mode and no tensor subclass."""
    return (
        _ORDINARY.issuperset(map(type, args))
        and not torch._C._len_torch_dispatch_stack()
        and not (args[0].is_meta or args[0].is_neg())
    )


class FusedOp:
    """Registers torch.ops.fastrnn.NAME and NAME_backward, and calls them.

    Plain eager calls skip the dispatcher, whose cost is several times that of a small kernel. Both
    routes share the functions below, and whatever traces, compiles or exports sees the operator.
    """

    def __init__(self, kind: type[Call]) -> None:
        self.kind: Callable[..., Call] = kind
        self.name, self.results = kind.name, kind.results
        self.reference = getattr(reference, kind.name)
        self.constants = kind.constants
        outputs = ", ".join(["Tensor"] * (kind.results + 1))
        self.forward_op = self._define(
            f"{kind.name}(str backend, bool save, {kind.schema}) -> ({outputs})", self._forward_op
        )
        self.backward_op = self._define(
            f"{kind.name}_backward(str backend, Tensor saved, Tensor?[] d_outputs, bool[] needs, "
            f"{kind.schema}) -> Tensor[]",
            self._backward_op,
        )
        torch.library.register_autograd(
            self.forward_op, self._gradients, setup_context=self._setup_op, lib=_library
        )
        methods: dict[str, Any] = {"forward": self._eager_forward, "backward": self._gradients}
        function: Any = type(
            f"Fast{kind.__name__}",
            (torch.autograd.Function,),
            {name: staticmethod(method) for name, method in methods.items()},
        )
        # Function.apply only adds support for torch.func, whose calls never come here.
        self.apply_eagerly = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, *args: Any) -> Any:
        """Take the schema's arguments. A result that the call lacks is None or empty."""
        reason = selection.detour(args[0])
        if reason is not None:
            call = self.kind(*args)
            if not torch.compiler.is_compiling():
                if not selection.transforming() and not args[0].is_meta:
                    call.check_values()
                self._note_reference("forward", reason)
            return self._run_reference(call)
        backend = selection.forced.name
        if torch.compiler.is_compiling() or not unobserved(args):
            save = torch.is_grad_enabled() and any(
                isinstance(arg, Tensor) and arg.requires_grad for arg in args
            )
            return self.forward_op(backend, save, *args)[:-1]
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return self.apply_eagerly(backend, True, *args)
        return self._forward(backend, False, args)[:-1]

    def _define(self, schema: str, kernel: Callable[..., Any]) -> Any:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, lambda *args: kernel(True, *args), "CompositeExplicitAutograd")
        torch.library.register_fake(
            f"fastrnn::{name}", lambda *args: kernel(False, *args), lib=_library
        )
        return getattr(torch.ops.fastrnn, name).default

    def _call(self, backend: str, args: Sequence[Any]) -> Call:
        """Check the arguments, and return them as the back end takes them."""
        call = self.kind(*args)
        if selection.widens(backend, call.x):
            call = self.kind(*map(_wide, args))
            call.bfloat16 = args[0].dtype == torch.bfloat16
        return call

    def _forward(
        self, backend: str, save: bool, args: Sequence[Any], real: bool = True, zero: bool = False
    ) -> Tensors:
        call = self._call(backend, args)
        outputs = call.allocate(save)
        if real:
            call.check_values()
            if zero and call.lengths is not None and outputs[-1] is not None:
                outputs[-1].zero_()  # an operator's result may not hold unset memory
            if call.batch:
                selection.run(backend, "forward", call, outputs)
        if call.x is args[0]:
            return outputs
        return *(t if t is None else t.to(args[0].dtype) for t in outputs[:-1]), outputs[-1]

    def _backward(
        self,
        backend: str,
        saved: Tensor | None,
        d_outputs: Tensors,
        needs: Sequence[bool],
        args: Sequence[Any],
        real: bool = True,
    ) -> Tensors:
        call = self._call(backend, args)
        widened = call.x is not args[0]
        d_inputs: list[Any] = [None] * len(args)
        for i in compress(range(len(args)), needs):
            grad = torch.empty_like(args[i], dtype=torch.float32 if widened else None)
            d_inputs[i] = grad if grad.is_contiguous() else grad.new_empty(grad.shape)
        if real and call.batch:
            call.check_values()
            seeds = list(map(_wide, d_outputs)) if widened else d_outputs
            selection.run(backend, "backward", call, saved, seeds, d_inputs)
        elif real:
            d_inputs = [grad if grad is None else grad.zero_() for grad in d_inputs]
        if widened:
            return [g if g is None else g.to(a.dtype) for g, a in zip(d_inputs, args, strict=True)]
        return d_inputs

    def _forward_op(self, real: bool, backend: str, save: bool, *args: Any) -> tuple[Tensor, ...]:
        outputs = self._forward(backend, save, args, real, zero=True)
        return tuple(args[0].new_empty(0) if output is None else output for output in outputs)

    def _backward_op(
        self,
        real: bool,
        backend: str,
        saved: Tensor,
        d_outputs: Tensors,
        needs: list[bool],
        *args: Any,
    ) -> list[Tensor]:
        # Anyone may call an operator, so check what autograd would have guaranteed.
        call, checked = self.kind(*args), []
        dtypes = [None] * self.results + [
            torch.float32 if selection.widens(backend, call.x) else None
        ]
        for tensor, output, dtype in zip(
            (*d_outputs, saved), call.allocate(True), dtypes, strict=True
        ):
            if tensor is not None and output is not None:
                call.expect("a gradient or saved tensor", tensor, tuple(output.shape), dtype)
            checked.append(None if output is None else tensor)
        grads = self._backward(backend, checked.pop(), checked, needs, args, real)
        return [grad for grad in grads if grad is not None]

    def _eager_forward(self, ctx: Any, backend: str, save: bool, *args: Any) -> Tensors:
        outputs = self._forward(backend, save, args)
        self._remember(ctx, backend, args, outputs[-1])
        ctx.eager = ctx.complete = True
        return outputs[:-1]

    def _setup_op(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        self._remember(ctx, inputs[0], inputs[2:], output[-1])
        ctx.mark_non_differentiable(output[-1])
        ctx.eager, ctx.complete = False, inputs[1]

    def _remember(self, ctx: Any, backend: str, args: Sequence[Any], saved: Tensor | None) -> None:
        first, last = self.constants
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.constants = backend, args[first:last]
        ctx.save_for_backward(saved, *args[:first], *args[last:])

    def _gradients(self, ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *args = ctx.saved_tensors
        args[self.constants[0] : self.constants[0]] = ctx.constants
        needs, d_outputs = ctx.needs_input_grad[2:], d_outputs[: self.results]
        if torch.is_grad_enabled() or any(map(_batched, d_outputs)):
            self._note_reference("backward", "the gradient is batched or will be differentiated")
            with torch.enable_grad():
                # Aliases, so that arguments which depend on each other count once.
                args = [a.view_as(a) if need else a for a, need in zip(args, needs, strict=True)]
                outputs = self._run_reference(self.kind(*args))
            return None, None, *differentiate(outputs, d_outputs, args, needs)
        if ctx.eager and unobserved((*args, *d_outputs)):
            return None, None, *self._backward(ctx.backend, saved, d_outputs, needs, args)
        if saved is None or not ctx.complete:  # say, exported under no_grad and then trained
            saved = self.forward_op(ctx.backend, True, *args)[-1]
        grads = self.backward_op(ctx.backend, saved, list(d_outputs), list(needs), *args)
        return None, None, *spread(grads, needs)

    def _run_reference(self, call: Call) -> Tensors:
        if not torch._C._is_any_autocast_enabled() or call.x.is_meta:
            return self.reference(call)
        with torch.autocast(call.x.device.type, enabled=False):
            return self.reference(call)

    def _note_reference(self, direction: str, reason: str) -> None:
        log.note(log.Choice(f"{self.name}_{direction}", "reference", "plain torch", reason))


def _wide(value: Any) -> Any:
    return reference.wide(value) if isinstance(value, Tensor) else value


def _batched(grad: Tensor | None) -> bool:
    return grad is not None and (
        _functorch.is_legacy_batchedtensor(grad) or _functorch.is_functorch_wrapped_tensor(grad)
    )
