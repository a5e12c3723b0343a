"""Writes a graph as statements, for C++ and for Triton."""

from collections.abc import Callable, Mapping, Sequence

from fastrnn.cells.graph import Node, ordered

ARITHMETIC = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}"},
}


def statements(
    roots: Sequence[Node], forms: Mapping[str, str], leaf: Callable[[Node], str], assignment: str
) -> tuple[list[str], dict[Node, str]]:
    """Return an assignment for each operation, and the name of every value."""
    lines, names = list[str](), dict[Node, str]()
    for n in ordered(roots):
        names[n] = f"t{len(lines)}" if n.args else leaf(n)
        if n.args:
            value = forms[n.op].format(*(names[arg] for arg in n.args))
            lines.append(assignment.format(names[n], value))
    return lines, names
