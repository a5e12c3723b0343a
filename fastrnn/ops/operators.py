"""Turns a kind of call into a differentiable operator."""

import weakref
from collections.abc import Container, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fastrnn import _torch_compat as compat
from fastrnn.backends import cpu, reference, stock
from fastrnn.backends.gpu.catalog import KernelError, dropped
from fastrnn.calls import HALF, Call, Tensors
from fastrnn.ops import dispatch, log
from fastrnn.ops.dispatch import Route
from fastrnn.ops.forcing import AUTO
from fastrnn.ops.gradients import differentiate, spread

_library = torch.library.Library("fastrnn", "DEF")
_TENSORS, _NUMBERS = {Tensor, torch.nn.Parameter}, {str, int, float, bool}
# The route that filled each `saved`, where an operator chose it while running on a GPU.
_filled: weakref.WeakKeyDictionary[Any, Route] = weakref.WeakKeyDictionary()


def _unobserved(args: Sequence[Any]) -> bool:
    """Whether torch's dispatcher has no work: no mode, no tensor subclass and no negated view."""
    for arg in args:
        if arg is not None and (
            arg.is_neg() if type(arg) in _TENSORS else type(arg) not in _NUMBERS
        ):
            return False
    return not compat.dispatch_modes()


class Operator:
    """Registers torch.ops.fastrnn.NAME and NAME_backward, and calls them.

    Plain eager calls skip torch's dispatcher, whose cost is several times that of a small kernel.
    Both ways share the functions below, and whatever traces, compiles or exports sees the operator.
    """

    def __init__(self, kind: type[Call]) -> None:
        self.kind, self.name = kind, kind.name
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

        @compat.never_compiled
        def backward(ctx: Any, *d_outputs: Any) -> Any:  # compiled autograd refuses a method
            return self._gradients(ctx, *d_outputs)

        methods = {"forward": staticmethod(self._start), "backward": staticmethod(backward)}
        function = type(f"Fast{kind.__name__}", (torch.autograd.Function,), methods)
        self.apply_eagerly = compat.quick_apply(function)

    def run(self, call: Call, given: Route | None = None) -> Any:
        """Return the call's results. One that it lacks is None or empty."""
        route, args = given or dispatch.route(call.x, call), call.args
        if route.kernel is not None and (call.frozen or _unobserved(args)):
            try:
                if torch.is_grad_enabled() and compat.any_requires_grad(*args):
                    return self.apply_eagerly(route, call, *args)
                return self._forward(route, call, False)[:-1]
            except KernelError as error:
                if given is not None:
                    raise
                dispatch.drop(route, error)
                return self.run(call)
        if route.kernel is not None or route.backend == dispatch.OPERATOR:
            wanted = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
            return self.forward_op(route.name, wanted and torch.is_grad_enabled(), *args)[:-1]
        compiling = torch.compiler.is_compiling()
        if compiling or not compat.is_tracing():  # a trace would warn of every comparison of sizes
            call.check(values=not (compiling or compat.transforming() or call.x.is_meta))
        if not compiling and log.open_records:
            log.note("forward", route, call)
        return self._on_torch(route, call)

    def _on_torch(self, route: Route, call: Call) -> Tensors:
        function = getattr(stock if route.backend == "torch" else reference, self.name)
        if route.backend == "torch" or not compat.any_autocast() or call.x.is_meta:
            return function(call)
        with torch.autocast(call.x.device.type, enabled=False):
            return function(call)

    def _launch(
        self, direction: str, route: Route, call: Call, *buffers: Any, seen: bool = False
    ) -> None:
        name = f"{self.name}_{direction}"
        if compat.profiling() and not seen:
            with compat.profiled(f"fastrnn::{name}"):
                return self._launch(direction, route, call, *buffers, seen=True)
        if route.kernel is cpu:
            call.bfloat16 |= route.name == dispatch.CPU_BFLOAT16
            getattr(cpu, name)(call, *buffers)
        else:
            before = compat.exchange_device(call.x.get_device())
            try:
                getattr(route.kernel, direction)(call, *buffers)
            finally:
                compat.restore_device(before)
        if log.open_records:
            log.note(direction, route, call)

    def _forward(self, route: Route, given: Call, save: bool, zero: bool = False) -> Tensors:
        given.check()
        narrow = route.kernel is cpu and given.x.dtype in HALF
        call = self._widened(given, given.read_narrow()) if narrow else given
        outputs = call.allocate(save)
        if zero and call.lengths is not None and outputs[-1] is not None:
            outputs[-1].zero_()  # an operator's result may not hold unset memory
        if call.batch:
            self._launch("forward", route, call, outputs)
        if call is given:
            return outputs
        return *(t if t is None else t.to(given.x.dtype) for t in outputs[:-1]), outputs[-1]

    def _backward(
        self,
        route: Route,
        given: Call,
        saved: Any,
        d_outputs: Tensors,
        needs: Sequence[bool],
        joint: bool = False,
    ) -> Tensors:
        """With `joint`, gradients may share a buffer, which an operator's results may not."""
        given.check()
        call = self._widened(given) if route.kernel is cpu and given.x.dtype in HALF else given
        grads: list[Any] = [None] * len(needs)
        new = torch.empty_like if call.batch else torch.zeros_like
        for i in compress(range(len(needs)), needs):
            grads[i] = new(call.args[i], memory_format=torch.contiguous_format)
        for i, j in call.twins if joint and call.batch and route.kernel is not cpu else ():
            if needs[i] and needs[j] and grads[i].dtype == grads[j].dtype:
                shape, grads[i], grads[j] = grads[i].shape, None, None
                both = call.args[i].new_empty(2, *shape)
                grads[i], grads[j] = both[0], both[1]
        if call.batch:
            seeds = d_outputs if call is given else list(map(reference.wide, d_outputs))
            self._launch("backward", route, call, saved, seeds, grads)
        if call is given:
            return grads
        return [g if g is None else g.to(given.args[i].dtype) for i, g in enumerate(grads)]

    def _widened(self, call: Call, kept: Container[int] = ()) -> Call:
        """The CPU's kernels take 16-bit calls in float32, but for the arguments in `kept`."""
        wide = self.kind.of(
            *(a if i in kept else reference.wide(a) for i, a in enumerate(call.args))
        )
        wide.bfloat16 = call.x.dtype == torch.bfloat16
        return wide

    def _start(self, ctx: Any, route: Route, call: Call | Tensor, *args: Any) -> Any:
        """Run a call, unless an operator has and this is its `saved`; keep what backward needs."""
        *outputs, saved = self._forward(route, call, True) if isinstance(call, Call) else [call]
        first, last = self.kind.constants
        ctx.set_materialize_grads(False)
        ctx.route, ctx.constants, ctx.complete = route, args[first:last], True
        ctx.save_for_backward(saved, *args[:first], *args[last:])
        return tuple(outputs)

    def _setup_op(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        self._start(ctx, Route(dispatch.OPERATOR, name=inputs[0]), output[-1], *inputs[2:])
        ctx.mark_non_differentiable(output[-1])
        ctx.complete = inputs[1]

    def _gradients(self, ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, *args = ctx.saved_tensors
        args[self.kind.constants[0] : self.kind.constants[0]] = ctx.constants
        seeds, saved = d_outputs[: self.kind.results], saved if ctx.complete else None
        return None, None, *self.gradients(ctx.route, args, saved, seeds, ctx.needs_input_grad[2:])

    def gradients(self, route: Route, args: Any, saved: Any, seeds: Tensors, needs: Any) -> Tensors:
        """Return the gradient of each argument that `needs` one, on the forward pass's route."""
        if compat.needs_formulas(seeds):
            route = Route("reference", "the gradient is batched or will be differentiated")
        elif route.kernel is not None and _unobserved((*args, *seeds)):
            try:
                return self._backward(route, self.kind.of(*args), saved, seeds, needs, joint=True)
            except KernelError as error:
                dispatch.drop(route, error)
                route = Route("reference", str(error))
        else:
            if saved is None:  # say, exported under no_grad and then trained
                saved = self.forward_op(route.name, True, *args)[-1]
            return spread(
                self.backward_op(route.name, saved, list(seeds), list(needs), *args), needs
            )
        return self._differentiate(route, args, seeds, needs)

    def _differentiate(self, route: Route, args: Any, seeds: Tensors, needs: Any) -> Tensors:
        log.note("backward", route, self.kind.of(*args))
        return differentiate(lambda a: self._on_torch(route, self.kind.of(*a)), args, needs, seeds)

    def _define(self, schema: str, kernel: Any) -> Any:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, lambda *args: kernel(True, *args), "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastrnn::{name}", lambda *a: kernel(False, *a), lib=_library)
        return getattr(torch.ops.fastrnn, name).default

    def _blank(self, backend: str, call: Call, save: bool, values: bool) -> list[Any]:
        """Check an operator's call, and return its outputs unset."""
        call.check(values)
        *outputs, saved = call.allocate(save)
        on_cpu = call.x.is_cpu and backend in dispatch.ON_CPU
        return [*outputs, reference.wide(saved) if on_cpu else saved]

    def _forward_op(self, real: bool, backend: str, save: bool, *args: Any) -> tuple[Tensor, ...]:
        call = self.kind.of(*args)
        route = dispatch.route(call.x, call, told=backend, saving=save) if real else None
        if route is not None and route.kernel is not None:
            try:
                outputs = self._forward(route, call, save, zero=True)
            except KernelError as error:
                dispatch.drop(route, error, backend)
                return self._forward_op(real, backend, save, *args)
            if outputs[-1] is not None and route.kernel is not cpu:
                _filled[outputs[-1].untyped_storage()] = route
        else:
            outputs = self._blank(backend, call, save, real)
            if route is not None:
                log.note("forward", route, call)
                _fill(outputs, [*self._on_torch(route, call), None])
        return tuple(call.x.new_empty(0) if output is None else output for output in outputs)

    def _backward_op(self, real: bool, backend: str, saved: Tensor, *rest: Any) -> Tensors:
        d_outputs, needs, *args = rest
        args += [None] * (len(needs) - len(args))
        # Anyone may call an operator, so check what autograd would have guaranteed.
        call, given = self.kind.of(*args), []
        blanks = self._blank(backend, call, True, False)
        for tensor, like in zip((*d_outputs, saved), blanks, strict=True):
            if like is not None:
                call.expect([("a gradient or saved tensor", tensor, tuple(like.shape), like.dtype)])
            given.append(None if like is None or tensor is None else tensor.resolve_neg())
        *seeds, kept = given
        del blanks, like
        filled = _filled.get(saved.untyped_storage()) if real else None
        route = filled or real and dispatch.route(call.x, call, told=backend, saving=True)
        if not route or route.kernel is None:
            grads = [arg.new_empty(arg.shape) for arg in compress(args, needs)]
            if route:
                _fill(grads, list(compress(self._differentiate(route, args, seeds, needs), needs)))
            return grads
        try:
            if not (filled or route.kernel is cpu or kept is None) and (backend == AUTO or dropped):
                kept = self._forward(route, call, True)[-1]  # torch may have served the first time
            return list(compress(self._backward(route, call, kept, seeds, needs), needs))
        except KernelError as error:
            dispatch.drop(route, error, backend)
            _filled.pop(saved.untyped_storage(), None)
            return self._backward_op(real, backend, saved, *rest)


def _fill(targets: Tensors, values: Tensors) -> None:
    """An operator's results are contiguous, share no memory, and are never left unset."""
    for target, value in zip(targets, values, strict=True):
        if target is not None:
            target.zero_() if value is None else target.copy_(value)
