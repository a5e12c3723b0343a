"""A step as a graph of pointwise operations. Equal expressions are one node.

Every value is a float, and a truth value is 0 or 1.
"""

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# Each operation with its number of arguments. Every back end has these; see csrc/cpu/program.h.
PRIMITIVES = {
    **dict.fromkeys(("neg", "abs", "floor", "sqrt", "exp", "log", "sin", "cos", "erf"), 1),
    **dict.fromkeys(("sigmoid", "tanh"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum", "lt", "le", "eq"), 2),
    "where": 3,
}
# These have a derivative of their own, and then become primitives.
OPERATIONS = PRIMITIVES | {"detach": 1, "log1p": 1, "expm1": 1, "softplus": 1, "atan": 1, "pow": 2}

_FOLDED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("neg", "abs", "add", "sub", "mul")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq")},
    "floor": lambda x: math.floor(x) if math.isfinite(x) else x,
}


def _binary(op: str, reflected: bool = False) -> Callable[[Any, Any], "Node"]:
    return (lambda a, b: node(op, b, a)) if reflected else (lambda a, b: node(op, a, b))


class Node:
    """An operation, a "constant" with its `value`, or an "input" whose value is (name, index)."""

    def __init__(self, op: str, args: tuple["Node", ...], value: Any) -> None:
        self.op, self.args, self.value = op, args, value

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)

    def __neg__(self) -> "Node":
        return node("neg", self)


_nodes: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def _leaf(op: str, value: Any) -> Node:
    return _nodes.setdefault((op, repr(value)), Node(op, (), value))


def constant(value: Node | float) -> Node:
    return value if isinstance(value, Node) else _leaf("constant", float(value))


def inputs(name: str, count: int = 1) -> tuple[Node, ...]:
    return tuple(_leaf("input", (name, i)) for i in range(count))


ZERO, ONE = constant(0), constant(1)


def node(op: str, *given: Node | float) -> Node:
    args = tuple(map(constant, given))
    a, b = args[0], args[-1]
    if op in _FOLDED and a.op == b.op == "constant":
        return constant(_FOLDED[op](*(arg.value for arg in args)))
    if op == "where" and a.op == "constant":
        return args[1 if a.value else 2]
    if (b is ZERO and op in ("add", "sub")) or (b is ONE and op in ("mul", "div")):
        return a
    if (a is ZERO and op == "add") or (a is ONE and op == "mul"):
        return b
    if op == "add" and b.op == "neg":
        return a - b.args[0]
    if op == "add" and a.op == "neg":
        return b - a.args[0]
    if op == "neg" and a.op == "neg":
        return a.args[0]
    return _nodes.setdefault((op, *map(id, args)), Node(op, args, None))


def where(condition: Any, a: Any, b: Any) -> Node:
    return node("where", condition, a, b)


def ordered(roots: Iterable[Node]) -> list[Node]:
    """Return all that the roots depend on, and those, each after its arguments."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in done]
        if waiting:
            stack.append(waiting[0])
        else:
            done[stack.pop()] = None
    return list(done)


def rebuilt(
    roots: Iterable[Node], replaced: Mapping[Node, Node], make: Callable[..., Node] = node
) -> tuple[Node, ...]:
    """Return the roots with some nodes replaced, and with `make` making the other operations."""
    roots, new = list(roots), dict(replaced)
    for old in ordered(roots):
        if old not in new:
            new[old] = make(old.op, *(new[arg] for arg in old.args)) if old.args else old
    return tuple(new[root] for root in roots)
