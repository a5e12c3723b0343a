"""Cuts a step into the parts that the kernels call, and chooses what to save for backward.

csrc/cells/cell.h explains the parts. In a step without a link, `inner` is the new h.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fastrnn.cells.gradients import gradients, lowered
from fastrnn.cells.graph import Node, inputs, ordered, rebuilt
from fastrnn.cells.program import Program

Nodes = tuple[Node, ...]


class Parts(NamedTuple):
    """Graphs of primitives. All may read the inputs s0, which is h, and v."""

    # From x, r and s:
    keep: Nodes
    new_states: Nodes  # without a link, h first; with one, only the others are right
    # From keep, and the link's result u:
    inner: Nodes
    output: Nodes
    # From those and grad, the new h's gradient:
    du: Nodes
    output_dx: Nodes
    output_dh: Nodes
    # From keep and d: the gradient of `inner`, and then those of the other new states.
    dx: Nodes
    dr: Nodes
    ds: Nodes
    dv: Nodes


def cut(program: Program) -> Parts:
    x, r, state, v = program.sizes.inputs()
    (u,), (grad,), seeds = inputs("u"), inputs("grad"), inputs("d", len(state))
    link = next((n for n in ordered(program.states) if n.op == "link"), None)
    inner = program.states[0] if link is None else link.args[0]
    (output,) = (u,) if link is None else rebuilt(program.states[:1], {link: u})
    after, before = gradients([output], [grad]), gradients([inner, *program.states[1:]], seeds)
    later = [
        *([inner], [output], [after(u)], [after(n) for n in x], [after(state[0])]),
        *([before(n) for n in group] for group in (x, r, state, v)),
    ]
    groups = [lowered(group) for group in later]
    keep = _least_to_save(
        [n for group in groups for n in group], (*x, *r, *state[1:]), (u, grad, *seeds)
    )
    saved = dict(zip(keep, inputs("keep", len(keep)), strict=True))
    new_states = lowered([inner, *program.states[1:]])
    return Parts(keep, new_states, *(rebuilt(group, saved) for group in groups))


def _least_to_save(needed: Sequence[Node], passing: Nodes, late: Nodes) -> Nodes:
    """Return the fewest values from which, with the `late` inputs, all that is needed follows.

    That is a minimum cut between it and the `passing` inputs, which backward does not have. Of all
    such cuts networkx gives the one nearest the sink, which leaves least to compute again.
    """
    import networkx

    nodes, early, later = ordered(needed), set(passing), set(late)
    for n in nodes:
        if later.intersection(n.args):
            later.add(n)
        elif early.intersection(n.args):
            early.add(n)
    wanted = {*needed, *(arg for n in later for arg in n.args)}
    flow = networkx.DiGraph()
    flow.add_nodes_from(["source", "sink"])
    for n in filter(early.__contains__, nodes):
        flow.add_edge((n, "in"), n, capacity=1)
        flow.add_edges_from((arg, (n, "in")) for arg in n.args or ["source"] if arg in flow)
        if n in wanted:
            flow.add_edge(n, "sink")
    _, (near, far) = networkx.minimum_cut(flow, "source", "sink")
    keep = (n for n in nodes if (n, "in") in near and n in far)
    return tuple(sorted(keep, key=lambda n: _last_read(n, passing)))


def _last_read(value: Node, passing: Nodes) -> int:
    """Values are saved in the order of their gates, which a GPU has the fewest registers for."""
    return max(passing.index(n) for n in ordered([value]) if n in passing)
