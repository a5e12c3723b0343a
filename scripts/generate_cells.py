"""Writes csrc/cells/generated.h from the steps in fastrnn/cells/built_in.py."""

import re
from pathlib import Path

from fastrnn.cells.graph import ZERO, Node, inputs, rebuilt
from fastrnn.cells.registry import BUILT_IN, Cell, parts
from fastrnn.cells.source import ARITHMETIC, statements

TARGET = Path(__file__).parents[1] / "csrc/cells/generated.h"
FORMS = ARITHMETIC | {
    "where": "{} ? {} : {}",
    **{op: f"Math<V>::{op}({{}})" for op in ("sigmoid", "tanh")},
}
SCALARS = {("s", 0): "h", ("s", 1): "c", ("u", 0): "u", ("grad", 0): "grad", ("d", 0): "du"}
TYPES = {"const V*": "x r", "V": "c h u grad du", "V*": "dx dr", "V&": "dh dc"}
TYPE_OF = {name: kind for kind, names in TYPES.items() for name in names.split()}
PROLOGUE = """\
// Made by scripts/generate_cells.py from fastrnn/cells/built_in.py. Change those, and not this.
// clang-format off
#pragma once

#include "cells/cell.h"

namespace fastrnn::cells {
"""


def leaf(n: Node) -> str:
    if n.op == "constant":
        return "V{}" if n is ZERO else f"(V{{}} + {n.value:g})"
    return SCALARS.get(n.value) or "{}[{}]".format(*n.value)


def function(name: str, parameters: str, effects: dict[str, Node]) -> list[str]:
    """`effects` has the start of a statement for each result, such as "dh +=" or "return"."""
    effects = {k: n for k, n in effects.items() if not (k.endswith("+=") and n is ZERO)}
    lines, names = statements(list(effects.values()), FORMS, leaf, "const auto {} = {};")
    lines += [f"{start} {names[n]};" for start, n in effects.items()]
    used = set(re.findall(r"\w+", " ".join(lines)))
    types = TYPE_OF | {"keep": "V*" if name == "gate" else "const V*"}
    listed = ", ".join(types[p] + f" {p}" * (p in used) for p in parameters.split())
    head = f"static FASTRNN_INLINE {'V' if 'return' in effects else 'void'} {name}({listed}) {{"
    return ["", "template <class V>", head, *(f"  {line}" for line in lines), "}"]


def struct(cell: Cell) -> str:
    own = parts(cell.name)
    # An LSTM's `inner` is its new cell state, whose gradient the kernels add to du.
    dx, dr, ds = (rebuilt(g, {inputs("d", 2)[1]: ZERO}) for g in (own.dx, own.dr, own.ds))
    additive = own.dx[: cell.direct_gates] == own.dr or cell.direct_gates < cell.gates
    assert (len(own.keep), additive) == (cell.keeps, cell.additive), f"correct {cell.name}'s Cell"
    known = {f"dx[{g}] =": n for g, n in enumerate(own.output_dx) if n is not ZERO}
    grads = {
        f"dx[{g}] {'=' if own.output_dx[g] is ZERO else '+='}": n for g, n in enumerate(dx)
    } | {f"dr[{g}] =": n for g, n in enumerate(() if additive else dr)}
    grads |= dict(zip(("dh +=", "dc ="), ds, strict=False))
    numbers = ("gates", "direct_gates", "norm_split", "keeps")
    flags = f"cell_state = {bool(cell.extra_states)}, additive = {additive}".lower()
    lines = [
        f'static constexpr const char* name = "{cell.name}";',
        f"static constexpr int {', '.join(f'{n} = {getattr(cell, n)}' for n in numbers)};",
        f"static constexpr bool {flags};",
        *function("gate", "x r c keep", {f"keep[{i}] =": n for i, n in enumerate(own.keep)}),
        *function("inner", "keep h", {"return": own.inner[0]}),
        *function("output", "keep u h", {"return": own.output[0]}),
        *function(
            "output_grad",
            "keep u h grad dx dh",
            {**known, "dh +=": own.output_dh[0], "return": own.du[0]},
        ),
        *function("inner_grad", "keep h du dx dr dh dc", grads),
    ]
    body = "\n".join(line and f"  {line}" for line in lines)
    return f"\nstruct {struct_name(cell)} {{\n{body}\n}};\n"


def struct_name(cell: Cell) -> str:
    return cell.name.title().replace("_", "")


def source() -> str:
    cells = BUILT_IN.values()
    listed = f"\nusing All = List<{', '.join(map(struct_name, cells))}>;\n"
    return PROLOGUE + "".join(map(struct, cells)) + listed + "\n}  // namespace fastrnn::cells\n"


if __name__ == "__main__":
    TARGET.write_text(source())
