"""Writes a cell's Triton functions, on float32 tiles. csrc/cells/cell.h explains the terms.

    gate(x, r, h, c, v) -> keep, the new c
    inner(keep, h, v) -> u
    output(keep, u, h) -> h
    output_grad(keep, u, h, grad) -> du, a part of dx, dh
    inner_grad(keep, h, v, du, d_new_c, that part) -> dx, dr, dh, dc, dv

h, u and their gradients are tiles, and the others tuples of them. The two dh are added.
"""

import functools
import hashlib
import linecache
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from fastrnn.cells.graph import ZERO, Node, inputs, ordered
from fastrnn.cells.registry import CELLS, parts
from fastrnn.cells.source import ARITHMETIC, statements

_FORMS = ARITHMETIC | {
    **{op: f"({ARITHMETIC[op]}).to(tl.float32)" for op in ("lt", "le", "eq")},
    **{op: f"tl.{op}({{}})" for op in ("abs", "floor", "sqrt", "exp", "log", "sin", "cos", "erf")},
    **{op: f"tl.{op}({{}}, {{}}, tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
    **{op: f"{op}({{}})" for op in ("sigmoid", "tanh")},
    "where": "tl.where({} != 0, {}, {})",
}
_IMPORTS = """\
import triton
import triton.language as tl
from fastrnn.backends.gpu.triton.arithmetic import sigmoid, tanh
"""


class Arithmetic(NamedTuple):
    gate: Any
    inner: Any
    output: Any
    output_grad: Any
    inner_grad: Any


@functools.cache
def arithmetic(key: str) -> Arithmetic:
    own = parts(key)
    known = inputs("part", len(own.dx))
    dx = [
        a if b is ZERO else a + part
        for a, b, part in zip(own.dx, own.output_dx, known, strict=True)
    ]
    dr = dx[: len(own.dr)] if CELLS[key].additive else own.dr
    functions = [
        _function("gate(x, r, h, c, v)", own.keep, own.new_states[1:]),
        _function("inner(keep, h, v)", *own.inner),
        _function("output(keep, u, h)", *own.output),
        _function("output_grad(keep, u, h, grad)", *own.du, own.output_dx, *own.output_dh),
        _function("inner_grad(keep, h, v, du, d, part)", dx, dr, own.ds[0], own.ds[1:], own.dv),
    ]
    module = _module("\n".join([_IMPORTS, *functions]))
    return Arithmetic(*(getattr(module, name) for name in Arithmetic._fields))


def _leaf(n: Node) -> str:
    if n.op == "constant":
        return f"tl.full((1, 1), {_number(n.value)}, tl.float32)"
    name, i = n.value
    if name in ("s", "d"):
        return ("h", "du")[name == "d"] if i == 0 else f"{'cd'[name == 'd']}[{i - 1}]"
    return name if name in ("u", "grad") else f"{name}[{i}]"


def _number(value: float) -> str:
    value = value * math.inf if abs(value) > 3.4028235e38 else value
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _function(head: str, *results: Node | Sequence[Node]) -> str:
    roots = [n for result in results for n in ([result] if isinstance(result, Node) else result)]
    lines, names = statements(roots, _FORMS, _leaf, "{} = {}")

    def tile(n: Node) -> str:  # vectors and constants have fewer rows
        whole = any(leaf.op == "input" and leaf.value[0] != "v" for leaf in ordered([n]))
        return names[n] if whole else f"tl.broadcast_to({names[n]}, h.shape)"

    listed = (
        tile(r) if isinstance(r, Node) else f"({''.join(f'{tile(n)}, ' for n in r)})"
        for r in results
    )
    return "\n    ".join([f"@triton.jit\ndef {head}:", *lines, f"return {', '.join(listed)}\n"])


def _module(source: str) -> ModuleType:
    """Triton reads a function's source, which `inspect` finds in linecache."""
    name = f"fastrnn_cell_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    module = sys.modules[name] = ModuleType(name)
    file = module.__file__ = f"{name}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), vars(module))
    return module
