"""The ATen operators that a step may use, each as a graph. Gradients at kinks follow torch's."""

import functools
import math
from collections.abc import Callable
from typing import Any

from fastrnn._torch_compat import CLAMP_IS_CLOSED
from fastrnn.cells.graph import ONE, OPERATIONS, Node, constant, node, where

abs_, floor, sqrt, exp, log, sin, cos, erf, sigmoid, tanh, expm1, softplus = (
    functools.partial(node, op)
    for op in "abs floor sqrt exp log sin cos erf sigmoid tanh expm1 softplus".split()  # noqa: SIM905
)
maximum, minimum, equal = (functools.partial(node, op) for op in ("maximum", "minimum", "eq"))


def is_truth(x: Node) -> bool:
    return x.op in ("lt", "le", "eq")


def truth(x: Node) -> Node:
    return x if is_truth(x) else equal(equal(x, 0), 0)


def _power(x: Node, exponent: Node) -> Node:
    n = exponent.value if exponent.op == "constant" else math.nan
    if abs(n) == 0.5:
        return sqrt(x) if n > 0 else 1 / sqrt(x)
    if not (abs(n) <= 32 and n == int(n)):
        return node("pow", x, exponent)
    result = ONE
    for bit in f"{abs(int(n)):b}":
        result = result * result * (x if bit == "1" else ONE)
    return result if n >= 0 else 1 / result


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise NotImplementedError
    return a / b


def _round(x: Node, decimals: Node | None = None) -> Node:
    if decimals is not None:
        raise NotImplementedError
    below = floor(x)
    half_way = below + (below - 2 * floor(below * 0.5))  # to the even neighbour
    return where(equal(x - below, 0.5), half_way, below + (x - below > 0.5))


def _closed_clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    """At a bound, x gets all the gradient; or else none at a number, and half at a tensor."""
    if CLAMP_IS_CLOSED:
        return _closed_clamp(x, min, max)
    if min is not None:
        x = where(x <= min, min, x) if min.op == "constant" else maximum(x, min)
    if max is not None:
        x = where(x >= max, max, x) if max.op == "constant" else minimum(x, max)
    return x


def _hardtanh(x: Node, low: Any = -1, high: Any = 1) -> Node:
    return where(x <= low, low, where(x >= high, high, x))


def _elu(x: Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Node:
    return scale * where(x > 0, x, alpha * expm1(where(x > 0, 0, x) * input_scale))


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _lerp(a: Node, b: Node, weight: Node) -> Node:
    return (a - weight * a) + weight * b  # exact at both ends


def _put(x: Node, masks: list[Any], value: Node, accumulate: Node | None = None) -> Node:
    if value.op != "constant" or accumulate is ONE:
        raise NotImplementedError
    return where(masks[0], value, x)


def _same(x: Node, *_: Any, **__: Any) -> Node:
    return x


def _filled(value: float) -> Callable[..., Node]:
    return lambda *_, **__: constant(value)


def _full(place: int) -> Callable[..., Node]:
    return lambda *args, **_: args[place]


_LOGIC: dict[str, Callable[..., Node]] = {
    "not": lambda a: equal(a, 0),
    "and": lambda a, b: truth(a) * truth(b) > 0,
    "or": lambda a, b: truth(a) + truth(b) > 0,
    "xor": lambda a, b: equal(truth(a) + truth(b), 1),
}

# Numbers arrive as constants. An entry raises NotImplementedError for a form that it lacks.
OPERATORS: dict[str, Callable[..., Node]] = {
    **{op: functools.partial(node, op) for op in OPERATIONS},  # but for those that follow
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "lerp": _lerp,
    "pow": _power,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": lambda a, b: where(a < b, b + softplus(a - b), a + softplus(b - a)),
    "tan": lambda x: sin(x) / cos(x),
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0) - (x < 0)),
    "ceil": lambda x: -floor(-x),
    "round": _round,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "ne": lambda a, b: equal(equal(a, b), 0),
    "isnan": lambda x: equal(equal(x, x), 0),
    "heaviside": lambda x, at_zero: where(equal(x, 0), at_zero, x > 0),
    **{
        f"{kind}_{name}": function
        for kind in ("logical", "bitwise")
        for name, function in _LOGIC.items()
    },
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: where(x <= 0, 0, x),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardshrink": lambda x, limit=0.5: where(abs_(x) <= limit, 0, x),
    "softshrink": lambda x, limit=0.5: x - _closed_clamp(x, -limit, limit),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * tanh(softplus(x)),
    "softplus": lambda x, beta=1, limit=20: where(x * beta > limit, x, softplus(x * beta) / beta),
    "log_sigmoid_forward": lambda x: -softplus(-x),
    **dict.fromkeys(("clone", "alias", "expand", "_to_copy"), _same),
    **dict.fromkeys(("view", "_unsafe_view", "unsqueeze", "squeeze"), _same),
    "copy": _full(1),
    "index_put": _put,
    "remainder": lambda a, b: a - b * floor(a / b),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled(1)),
    "scalar_tensor": _full(0),
    **dict.fromkeys(("full", "full_like", "fill"), _full(1)),
    "new_full": _full(2),
}
