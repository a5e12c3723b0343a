"""The operators' matrix products, for torch.utils.flop_counter.

Importing that module imports Triton, so the formulas are registered when somebody else does.
"""

from typing import Any

import torch

from fastrnn._startup.import_hook import after_import
from fastrnn.calls import Call, Manhattan, Pooling, Recurrence


def _products(call: Call) -> list[tuple[int, int, int | None]]:
    """Return each product's multiply-adds, and the places of its weight and of any input."""
    if isinstance(call, Manhattan):
        return []  # torch does not count a product with a vector
    if isinstance(call, Pooling):
        rows = call.batch * call.steps
        return [(rows * call.dim * call.units, 2, 0), (rows * call.dim, 4, 0)]
    assert isinstance(call, Recurrence)
    rows = call.rows
    if call.lengths is not None and type(call.lengths) is torch.Tensor and call.lengths.is_cpu:
        rows = sum(call.lengths.tolist())
    matrices = enumerate(call.args[call.first_weight :], call.first_weight)
    inputs = {call.first_weight, call.first_weight + len(call.weights[0])}
    return [
        (rows * weight.numel(), i, 0 if i in inputs else None)
        for i, weight in matrices
        if weight is not None and weight.dim() == 2
    ]


def _register(counter: Any) -> None:
    for kind in (Recurrence, Pooling, Manhattan):

        def forward(*args: Any, kind: Any = kind, **_: Any) -> int:
            return sum(2 * size for size, _, _ in _products(kind.of(*args[2:])))

        def backward(*args: Any, kind: Any = kind, **_: Any) -> int:
            needs, products = args[3], _products(kind.of(*args[4:]))
            return sum(2 * n * (needs[w] + (x is None or needs[x])) for n, w, x in products)

        for name, formula in ((kind.name, forward), (f"{kind.name}_backward", backward)):
            counter.register_flop_formula(getattr(torch.ops.fastrnn, name), get_raw=True)(formula)


def register() -> None:
    after_import("torch.utils.flop_counter", _register)
