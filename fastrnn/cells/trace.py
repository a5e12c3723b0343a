"""Runs a step on small tensors, and records the operators that it calls."""

import os
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch
from torch import Tensor

from fastrnn._torch_compat import QuietDispatchMode
from fastrnn.cells.graph import Node, constant, node, ordered
from fastrnn.cells.operators import OPERATORS, truth
from fastrnn.cells.program import MOST_OPERATIONS, Program, Sizes

_LIBRARIES = os.path.dirname(torch.__file__) + os.sep, __file__
_ALLOWED = "A step may use only pointwise operators on its arguments, and Python's numbers."


class _Refusal(ValueError):
    pass


class _Recorder(QuietDispatchMode):
    def __init__(self, name: str, shape: tuple[int, int]) -> None:
        super().__init__()
        self.name, self.shape = name, shape
        self.nodes: dict[int, tuple[Tensor, Node]] = {}  # the tensors keep their ids their own
        self.refusal: _Refusal | None = None

    def bind(self, tensor: Tensor, value: Node) -> Tensor:
        self.nodes[id(tensor)] = tensor, value
        return tensor

    def refuse(self, what: str) -> NoReturn:
        frames = (
            f for f in traceback.extract_stack()[::-1] if not f.filename.startswith(_LIBRARIES)
        )
        frame = next(frames)
        line = f"{frame.filename}, line {frame.lineno}" + (f": {frame.line}" if frame.line else "")
        self.refusal = _Refusal(f"the cell {self.name} {what}, at {line}\n{_ALLOWED}")
        raise self.refusal

    def value(self, argument: Any, op: str) -> Any:
        if not isinstance(argument, Tensor):
            return constant(argument) if isinstance(argument, int | float) else argument
        if id(argument) not in self.nodes:
            self.refuse(f"gives {op} a captured tensor (learned values come through vectors=)")
        return self.nodes[id(argument)][1]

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
        if name not in OPERATORS or "out" in named:
            self.refuse(f"calls {func if name in OPERATORS else op}, which cannot be fused")
        values, keywords = [self.value(a, op) for a in args], named.items()
        try:
            value = OPERATORS[name](*values, **{k: self.value(a, op) for k, a in keywords})
        except (NotImplementedError, TypeError):
            self.refuse(f"calls {op} in a form that cannot be fused")
        results = func(*args, **named)
        result = results[0] if isinstance(results, tuple) else results
        self.check(result, op, name)
        if op.endswith("_") and name != "detach":
            self.check_alone(result, op)
        if result.dtype == torch.bool and name in ("add", "_to_copy", "full", "full_like"):
            value = truth(value)
        self.bind(result, value)
        return results

    def check(self, result: Tensor, op: str, name: str) -> None:
        sizes = zip(result.shape[::-1], self.shape[::-1], strict=False)
        if result.dim() > 2 or any(size not in (1, whole) for size, whole in sizes):
            self.refuse(f"makes a tensor of another shape than the state's, with {op}")
        integer = result.dtype == torch.int64 and name != "_to_copy" and "bitwise" not in name
        if result.dtype not in (torch.float32, torch.float64, torch.bool) and not integer:
            self.refuse(f"makes a tensor of {result.dtype}, with {op}")

    def check_alone(self, changed: Tensor, op: str) -> None:
        for other, _ in self.nodes.values():
            if other is not changed and other.data_ptr() == changed.data_ptr():
                self.refuse(f"changes a tensor that has a view in place, with {op}")


def _record(
    step: Callable[..., Any], name: str, sizes: Sizes, shape: tuple[int, int], linked: bool
) -> Program:
    recorder = _Recorder(name, shape)
    shapes = shape, shape, shape, shape[1:]
    arguments: list[Any] = [
        tuple(recorder.bind(torch.full(own, 1 / shape[0], dtype=torch.float32), n) for n in group)
        for group, own in zip(sizes.inputs(), shapes, strict=True)
    ]
    if linked:
        arguments.append(lambda u: recorder.bind(u.clone(), node("link", recorder.value(u, ""))))
    try:
        with recorder:
            states = step(*arguments)
    except Exception as error:
        if recorder.refusal:
            raise ValueError(str(recorder.refusal)) from None
        given = ", ".join(f"{field}={size}" for field, size in sizes._asdict().items())
        raise ValueError(f"the cell {name}, with {given}, {_failure(error)}") from error
    if recorder.refusal:  # the step caught it
        raise ValueError(str(recorder.refusal))
    states = states if isinstance(states, tuple | list) else (states,)
    if len(states) != sizes.states:
        _refuse(step, name, f"returns {len(states)} states, but has states={sizes.states}")
    if not all(id(state) in recorder.nodes for state in states):
        _refuse(step, name, "must return tensors that it made from its arguments")
    return Program(name, sizes, tuple(recorder.value(state, "") for state in states))


def _failure(error: Exception) -> str:
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if not f.filename.startswith(_LIBRARIES)
    ]
    if not frames:
        return f"cannot be called as step(x, r, state, v): {error}"
    return (
        f"raises {error!r}, at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}"
    )


def _refuse(step: Any, name: str, what: str) -> NoReturn:
    code = getattr(step, "__code__", None)
    where = f", at {code.co_filename}, line {code.co_firstlineno}" if code else ""
    raise ValueError(f"the cell {name} {what}{where}")


def trace(step: Callable[..., Any], name: str, sizes: Sizes, linked: bool = False) -> Program:
    """A `linked` step takes one more argument: the function that stands for work across units."""
    with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes
        first, second = thread.map(
            lambda shape: _record(step, name, sizes, shape, linked), [(2, 3), (5, 7)]
        )
    if first != second:
        _refuse(
            step, name, "differs from call to call: it reads a shape, a value or a random number"
        )
    if sum(bool(n.args) for n in ordered(first.states)) > MOST_OPERATIONS:
        _refuse(step, name, f"has more than {MOST_OPERATIONS:,} operations")
    return first
