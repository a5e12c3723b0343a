"""Runs a step on small tensors, and records the operators that it calls."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastrnn import _torch_compat as compat
from fastrnn.cells.graph import Node, constant, node, ordered
from fastrnn.cells.operators import OPERATORS, is_truth, truth
from fastrnn.cells.program import MOST_OPERATIONS, Program, Sizes

_LIBRARIES = os.path.dirname(torch.__file__) + os.sep, __file__
_ALLOWED = "A step may use only pointwise operators on its arguments, and Python's numbers."
_SURROGATE = "for a surrogate gradient, write soft + (hard - soft).detach()"
# What ATen does not see.
_UNSEEN = {
    **dict.fromkeys((Tensor.tolist, Tensor.numpy, Tensor.__array__), "reads a value into Python"),
    Tensor.register_hook: "registers a gradient hook",
    Tensor.data.__set__: f"assigns to .data; {_SURROGATE}",  # type: ignore[attr-defined]
}


class _Recorder(compat.QuietDispatchMode):
    def __init__(self, name: str, shape: tuple[int, int]) -> None:
        super().__init__()
        self.name, self.shape = name, shape
        self.nodes: dict[int, tuple[Tensor, Node]] = {}  # the tensors keep their ids their own
        self.refusal = ""

    def bind(self, tensor: Tensor, value: Node) -> Tensor:
        self.nodes[id(tensor)] = tensor, value
        return tensor

    def refuse(self, what: str) -> NoReturn:
        self.refusal = f"the cell {self.name} {what}, at {_line(traceback.extract_stack())}"
        raise ValueError(self.refusal)

    def value(self, argument: Any, op: str) -> Any:
        if isinstance(argument, list):
            return [self.value(item, op) for item in argument]
        if not isinstance(argument, Tensor):
            return constant(argument) if isinstance(argument, int | float) else argument
        if id(argument) not in self.nodes:
            self.refuse(f"gives {op} a captured tensor (learned values come through vectors=)")
        value = self.nodes[id(argument)][1]
        if argument.requires_grad or value.op in ("constant", "detach") or is_truth(value):
            return value
        return node("detach", value)  # as no_grad and detach_ leave it

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        op, named = str(func.overloadpacket), named or {}
        name = op.removeprefix("aten.").removesuffix("_")
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.refuse(f"draws at random, with {op}")
        if torch.Tag.data_dependent_output in func.tags:
            self.refuse(f"branches on a value or reads it into Python, with {op}; use torch.where")
        if name.startswith("empty"):  # as dropout does first, which is then refused by its name
            return func(*args, **named)
        if name == "lift_fresh" and args[0].numel() == 1 and not args[0].is_complex():
            return self.bind(args[0], constant(args[0].item()))
        if name == "index_put" and any(
            i is None or i.dtype != torch.bool or i.shape != args[0].shape for i in args[1]
        ):
            self.refuse(f"indexes by position, with {op}")
        if name not in OPERATORS or "out" in named:
            self.refuse(f"calls {func if name in OPERATORS else op}, which cannot be fused")
        values, keywords = [self.value(a, op) for a in args], named.items()
        try:
            value = OPERATORS[name](*values, **{k: self.value(a, op) for k, a in keywords})
        except (NotImplementedError, TypeError):
            self.refuse(f"calls {op} in a form that cannot be fused")
        if op.endswith("_") and name != "detach":
            self.check_change(args[0], op)
        results = func(*args, **named)
        result = results[0] if isinstance(results, tuple) else results
        self.bind(result, self.checked(result, value, op))
        return results

    def checked(self, result: Tensor, value: Node, op: str) -> Node:
        sizes = zip(result.shape[::-1], self.shape[::-1], strict=False)
        if result.dim() > 2 or any(size not in (1, whole) for size, whole in sizes):
            self.refuse(f"makes a tensor of another shape than the state's, with {op}")
        if result.dtype == torch.bool:
            return truth(value)
        if is_truth(value) and "bitwise" not in op and not result.is_complex():
            return value
        if value.op == "constant" and result.dtype in (torch.int64, torch.int32):
            return constant(result.flatten()[0].item())
        wide = [torch.float32, torch.float64]
        if not ("copy" in op or "bitwise" in op or "fill" in op or "put" in op):
            wide += torch.int64, torch.get_default_dtype()  # as Python's numbers become
        if result.dtype not in wide:
            self.refuse(f"makes a tensor of {result.dtype}, with {op}")
        return value

    def check_change(self, changed: Tensor, op: str) -> None:
        if changed.requires_grad and not torch.is_grad_enabled():
            self.refuse(f"hides {op} from autograd; {_SURROGATE}")
        for other, _ in self.nodes.values():
            if other is not changed and other.data_ptr() == changed.data_ptr():
                self.refuse(f"changes a tensor that has a view in place, with {op}")


class _Watcher(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        if func in _UNSEEN:
            self.recorder.refuse(_UNSEEN[func])
        return func(*args, **named or {})


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """Autograd on the CPU, whatever the caller's modes and hooks."""
    with (
        compat.without_dispatch_modes(),
        compat.autograd_in_operator(),
        torch.autograd.graph.saved_tensors_hooks(id, lambda _: torch.empty(0)),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        yield


def _record(
    step: Callable[..., Any], name: str, sizes: Sizes, shape: tuple[int, int], linked: bool
) -> Program:
    recorder = _Recorder(name, shape)
    sample = torch.full(shape, 0.5, dtype=torch.float32, requires_grad=True)
    arguments: list[Any] = [
        tuple(recorder.bind(like.clone(), n) for n in group)
        for group, like in zip(sizes.inputs(), (sample, sample, sample, sample[0]), strict=True)
    ]
    if linked:
        arguments.append(lambda u: recorder.bind(u.clone(), node("link", recorder.value(u, ""))))
    try:
        with recorder, _Watcher(recorder):
            states = step(*arguments)
    except Exception as error:
        if not recorder.refusal:
            given = ", ".join(f"{field}={size}" for field, size in sizes._asdict().items())
            line = _line(traceback.extract_tb(error.__traceback__))
            what = (
                f"raises {error!r}, at {line}" if line else f"is no step(x, r, state, v): {error}"
            )
            raise ValueError(f"the cell {name}, with {given}, {what}") from error
    if recorder.refusal:  # even if the step caught it
        raise ValueError(f"{recorder.refusal}\n{_ALLOWED}")
    for tensor, _ in recorder.nodes.values():
        if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction):
            _refuse(step, name, f"has a backward of its own, {tensor.grad_fn.name()}; {_SURROGATE}")
    states = states if isinstance(states, tuple | list) else (states,)
    if len(states) != sizes.states:
        _refuse(step, name, f"returns {len(states)} states, but has states={sizes.states}")
    if not all(id(state) in recorder.nodes for state in states):
        _refuse(step, name, "must return tensors that it made from its arguments")
    return Program(name, sizes, tuple(recorder.value(state, "") for state in states))


def _line(frames: traceback.StackSummary) -> str:
    """The innermost that is the user's."""
    own = next((f for f in frames[::-1] if not f.filename.startswith(_LIBRARIES)), None)
    return f"{own.filename}, line {own.lineno}: {own.line}".rstrip(": ") if own else ""


def _refuse(step: Any, name: str, what: str) -> NoReturn:
    code = getattr(getattr(step, "forward", step), "__code__", None)
    where = f", at {code.co_filename}, line {code.co_firstlineno}" if code else ""
    raise ValueError(f"the cell {name} {what}{where}")


@contextlib.contextmanager
def _in_the_other_mode(step: Any) -> Iterator[None]:
    owner = getattr(step, "__self__", step)
    modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
    try:
        for module in modules:
            module.training ^= True
        yield
    finally:
        for module in modules:
            module.training ^= True


def trace(step: Callable[..., Any], name: str, sizes: Sizes, linked: bool = False) -> Program:
    """A `linked` step takes one more argument: the function that stands for work across units."""
    with _plain_torch():
        program = _record(step, name, sizes, (2, 3), linked)
        if sum(bool(n.args) for n in ordered(program.states)) > MOST_OPERATIONS:
            _refuse(step, name, f"has more than {MOST_OPERATIONS:,} operations")
        with _in_the_other_mode(step):
            if _record(step, name, sizes, (5, 1031), linked) != program:
                cause = "it reads a shape, a random number or a module's mode"
                _refuse(step, name, f"differs from call to call: {cause}")
    return program
