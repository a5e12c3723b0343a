"""Reverse-mode derivatives of a graph, and its rewriting into primitives."""

import math
from collections.abc import Callable, Sequence

from fastrnn.cells.graph import ZERO, Node, node, ordered, rebuilt, where
from fastrnn.cells.operators import (
    abs_,
    cos,
    equal,
    exp,
    floor,
    log,
    maximum,
    sigmoid,
    sin,
    tanh,
)


def _extreme(g: Node, a: Node, b: Node, a_loses: Node, b_loses: Node) -> Sequence[Node]:
    shared = where(equal(a, b), 0.5 * g, g)
    return where(a_loses, 0, shared), where(b_loses, 0, shared)


def _pow(g: Node, y: Node, a: Node, b: Node) -> Sequence[Node]:
    by_exponent = where(equal(a, 0) * (b >= 0), 0, y * log(a))
    return where(equal(b, 0), 0, g * (b * node("pow", a, b - 1))), g * by_exponent


# (the result's gradient, the result, the arguments) -> the arguments' gradients; ZERO for none
_RULES: dict[str, Callable[..., Sequence[Node]]] = {
    **dict.fromkeys(("floor", "detach"), lambda g, y, x: [ZERO]),
    **dict.fromkeys(("lt", "le", "eq"), lambda g, y, a, b: [ZERO, ZERO]),
    "neg": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * ((x > 0) - (x < 0))],
    "sqrt": lambda g, y, x: [0.5 * g / y],
    "exp": lambda g, y, x: [g * y],
    "expm1": lambda g, y, x: [g * (y + 1)],
    "log": lambda g, y, x: [g / x],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "softplus": lambda g, y, x: [g * sigmoid(x)],
    "sin": lambda g, y, x: [g * cos(x)],
    "cos": lambda g, y, x: [-(g * sin(x))],
    "atan": lambda g, y, x: [g / (1 + x * x)],
    "erf": lambda g, y, x: [g * (2 / math.sqrt(math.pi) * exp(-(x * x)))],
    "sigmoid": lambda g, y, x: [g * (y - y * y)],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -(g / b * y)],
    "pow": _pow,
    "maximum": lambda g, y, a, b: _extreme(g, a, b, a < b, b < a),
    "minimum": lambda g, y, a, b: _extreme(g, a, b, a > b, b > a),
    "where": lambda g, y, condition, a, b: [ZERO, where(condition, g, 0), where(condition, 0, g)],
}


def gradients(results: Sequence[Node], seeds: Sequence[Node]) -> Callable[[Node], Node]:
    """Return what gives each input's gradient."""
    found: dict[Node, Node] = {}
    for result, seed in zip(results, seeds, strict=True):
        found[result] = found.get(result, ZERO) + seed
    for y in ordered(results)[::-1]:
        if y.args and found.get(y, ZERO) is not ZERO:
            for arg, grad in zip(y.args, _RULES[y.op](found[y], y, *y.args), strict=True):
                found[arg] = found.get(arg, ZERO) + grad
    return lambda value: found.get(value, ZERO)


def _log1p(x: Node) -> Node:
    rounded = 1 + x  # the quotient undoes the rounding (Kahan)
    return where(equal(rounded, 1), x, log(rounded) * where(x > 1, 1, x / (rounded - 1)))


def _expm1(x: Node) -> Node:
    half = tanh(0.5 * x)
    return where(x < 1, 2 * half / (1 - half), exp(x) - 1)


def _atan(x: Node) -> Node:
    z = where(abs_(x) > 1, -1 / x, x)
    y = z / (1 + 0.28 * z * z)
    for _ in range(2):  # each adds the tangent of its error, which cubes that
        y = y + (z * cos(y) - sin(y)) / (cos(y) + z * sin(y))
    return y + ((x > 1) - (x < -1)) * (math.pi / 2)


def _power(a: Node, b: Node) -> Node:
    size = where(equal(abs_(a), 1), 1, exp(b * log(abs_(a))))
    signed = where(equal(floor(b * 0.5), b * 0.5), size, -size)
    return where(equal(b, 0), 1, where(a < 0, where(equal(floor(b), b), signed, math.nan), size))


_COMPOSITES: dict[str, Callable[..., Node]] = {
    "detach": lambda x: x,
    "log1p": _log1p,
    "expm1": _expm1,
    "softplus": lambda x: maximum(x, 0) + _log1p(exp(-abs_(x))),
    "atan": _atan,
    "pow": _power,
}


def lowered(roots: Sequence[Node]) -> tuple[Node, ...]:
    return rebuilt(
        roots,
        {},
        lambda op, *args: _COMPOSITES[op](*args) if op in _COMPOSITES else node(op, *args),
    )
