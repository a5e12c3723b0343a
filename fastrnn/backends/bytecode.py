"""Assembles a user's cell for the CPU's interpreter. csrc/cpu/program.h has the format."""

import functools
import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fastrnn.backends.native import load
from fastrnn.cells.graph import Node, inputs, ordered
from fastrnn.cells.registry import CELLS, parts

STRIPS, X, R, H, C, VECTORS, KEEP, DX, DR, DV = range(10)
Place = tuple[int, int]  # a bank, and a block in it

# An operation and its argument's, which become one instruction if nothing else reads the latter.
_FUSED = {
    **{(op, "add"): f"add_{op}" for op in ("sigmoid", "tanh")},
    **{(op, "mul"): f"mul_{op}" for op in ("add", "sub", "mul")},
}
_programs: dict[str, np.ndarray] = {}  # kernels and frozen layers hold their addresses


@functools.cache
def handle(key: str) -> int:
    """Return what stands for a cell in a job."""
    if not CELLS[key].traced:
        return load("cpu").cells[key]
    return _programs.setdefault(key, _assembled(key)).ctypes.data


def _assembled(key: str) -> np.ndarray:
    cell, own = CELLS[key], parts(key)
    states = 1 + cell.extra_states
    sums = [total + dv for total, dv in zip(inputs("dv", cell.vectors), own.dv, strict=True)]
    sections = [
        _to(KEEP, own.keep) | _to(STRIPS, own.new_states),
        _to(DX, own.dx)
        | _to(DR, () if cell.additive else own.dr)
        | _to(DV, sums)
        | _to(STRIPS, own.ds),
        _to(STRIPS, own.inner),
    ]
    nodes = ordered(n for results in sections for n in results.values())
    constants = [n for n in nodes if n.op == "constant"]
    places = {n: _input_place(states, *n.value) for n in nodes if n.op == "input"}
    places |= {n: (STRIPS, 2 * states + i) for i, n in enumerate(constants)}
    codes, words, bounds = load("cpu").operations, list[int](), [0]
    strips = first = 2 * states + len(constants)
    for results in sections:
        instructions, used = _instructions(results, dict(places), first)
        for op, operands in instructions:
            operands += operands[-1:] * (4 - len(operands))
            words += codes.index(op), *(number for place in operands for number in place)
        bounds.append(bounds[-1] + len(instructions))
        strips = max(strips, used)
    sizes = cell.gates, cell.recurrent_gates, cell.extra_states, cell.vectors, cell.keeps
    head = *sizes, cell.additive, strips, len(constants), *bounds
    values = *head, *(n.value for n in constants), *words
    return np.frombuffer(
        struct.pack(f"{len(head)}q{len(constants)}d{len(words)}q", *values), np.int64
    )


def _to(bank: int, values: Sequence[Node]) -> dict[Place, Node]:
    return {(bank, i): value for i, value in enumerate(values)}


def _input_place(states: int, name: str, index: int) -> Place:
    if name == "s":
        return (C, index - 1) if index else (H, 0)
    if name == "d":
        return STRIPS, states + index
    return {"x": X, "r": R, "v": VECTORS, "keep": KEEP, "dv": DV}[name], index


def _instructions(
    results: dict[Place, Node], places: dict[Node, Place], first: int
) -> tuple[list[tuple[str, list[Place]]], int]:
    """Return the instructions that fill the results' places, and how many strips they need."""
    steps = _fused(list(results.values()))
    last_read = {arg: n for n, (_, args) in steps.items() for arg in args}
    homes = {n: place for place, n in reversed(results.items())}
    instructions, free, used = [], list[Place](), first
    for n, (op, args) in steps.items():
        free += [
            places[a]
            for a in dict.fromkeys(args)
            if last_read[a] is n and a.args and a not in homes
        ]
        if n not in homes and not free:
            free.append((STRIPS, used))
            used += 1
        places[n] = homes.get(n) or free.pop()
        instructions.append((op, [places[value] for value in (n, *args)]))
    copies = [("copy", [place, places[n]]) for place, n in results.items() if places[n] != place]
    return instructions + copies, used


def _fused(roots: list[Node]) -> dict[Node, tuple[str, tuple[Node, ...]]]:
    nodes = [n for n in ordered(roots) if n.args]
    reads = Counter([*roots, *(arg for n in nodes for arg in n.args)])
    steps: dict[Node, tuple[str, tuple[Node, ...]]] = {}
    for n in nodes:
        steps[n] = n.op, n.args
        for i, arg in enumerate(n.args):
            both = arg in steps and _FUSED.get((n.op, steps[arg][0]))
            if both and reads[arg] == 1 and (i or n.op != "sub"):
                steps[n] = both, (*steps.pop(arg)[1], *n.args[:i], *n.args[i + 1 :])
                break
    return steps
