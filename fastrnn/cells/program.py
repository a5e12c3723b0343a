"""A traced step, and the text that stands for it in operators, pickles and exported programs.

    1 name gates recurrent_gates states vectors | add x0 r0; mul t0 0.5; ... | the new states

The first number is the format's version. Operation i gives `ti`, and the inputs are x, r, s (the
state) and v.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrnn.cells.graph import OPERATIONS, Node, constant, inputs, node, ordered

VERSION = 1
MOST_OPERATIONS = 2000
# The least and the most of each size. csrc/cpu/pointwise.h has the same limit for gates.
LIMITS = {"gates": (1, 16), "recurrent_gates": (0, 16), "states": (1, 16), "vectors": (0, 32)}

_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in OPERATIONS if op != "softplus"},
    "softplus": lambda x: -F.logsigmoid(-x),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
}


class Sizes(NamedTuple):
    gates: int
    recurrent_gates: int
    states: int
    vectors: int

    def check(self) -> None:
        for (name, (least, most)), size in zip(LIMITS.items(), self, strict=True):
            if type(size) is not int or not least <= size <= most:
                raise ValueError(f"{name} must be an integer from {least} to {most}, not {size!r}")

    def inputs(self) -> list[tuple[Node, ...]]:
        return [inputs(name, size) for name, size in zip("xrsv", self, strict=True)]


class Program(NamedTuple):
    name: str
    sizes: Sizes
    states: tuple[Node, ...]

    def numbered(self) -> tuple[list[Any], list[tuple[str, list[int]]], list[int]]:
        """Return the constants, the operations and the results.

        They refer to values by their place among the inputs, the constants and the operations.
        """
        nodes = ordered(self.states)
        constants, operations = (
            [n for n in nodes if n.op == "constant"],
            [n for n in nodes if n.args],
        )
        values = [*(n for group in self.sizes.inputs() for n in group), *constants, *operations]
        place = {n: i for i, n in enumerate(values)}
        steps = [(n.op, [place[arg] for arg in n.args]) for n in operations]
        return [n.value for n in constants], steps, [place[n] for n in self.states]

    def text(self) -> str:
        constants, operations, results = self.numbered()
        names = [f"{n.value[0]}{n.value[1]}" for group in self.sizes.inputs() for n in group]
        names += [*map(repr, constants), *(f"t{i}" for i in range(len(operations)))]
        body = "; ".join(" ".join([op, *(names[i] for i in args)]) for op, args in operations)
        head = " ".join(map(str, (VERSION, re.sub(r"\W", "", self.name) or "cell", *self.sizes)))
        return f"{head} | {body} | {' '.join(names[i] for i in results)}"

    def in_torch(self) -> Callable[..., Sequence[Tensor]]:
        """Return a step function that computes it."""
        return functools.partial(_evaluate, *self.numbered())


def parse(text: str) -> Program:
    version = text.partition(" ")[0]
    if version.isdecimal() and int(version) > VERSION:
        raise RuntimeError("this cell was saved by a later release; upgrade fastrnn")
    try:
        head, body, results = text.split("|")
        _, name, *numbers = head.split()
        sizes = Sizes(*map(int, numbers))
        sizes.check()
        known = {f"{n.value[0]}{n.value[1]}": n for group in sizes.inputs() for n in group}

        def values(words: list[str], count: int) -> list[Node]:
            return [
                known.get(w) or constant(float(w)) for w, _ in zip(words, range(count), strict=True)
            ]

        for i, (op, *args) in enumerate(line.split() for line in body.split(";") if line.strip()):
            known[f"t{i}"] = node(op, *values(args, OPERATIONS[op]))
        return Program(name, sizes, tuple(values(results.split(), sizes.states)))
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"there is no cell {text[:40]!r}") from None


def _evaluate(
    constants: Any, operations: Any, results: Any, x: Any, r: Any, state: Any, v: Any, link: Any
) -> Sequence[Tensor]:
    like = x[0]
    values = [*x, *r, *state, *v, *(like.new_full((), value) for value in constants)]
    for op, args in operations:
        values.append(_IN_TORCH[op](*[values[i] for i in args]).to(like.dtype))
    return [values[i].expand_as(like) for i in results]
