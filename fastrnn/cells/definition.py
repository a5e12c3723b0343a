"""The form in which users write a cell."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fastrnn.cells.program import Sizes
from fastrnn.cells.trace import trace

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors, Tensors, Tensors], Any]
Init = Callable[[dict[str, Tensor]], object]


class Definition:
    """What `fastrnn.cell` makes of a step. Calling it calls the step, in plain torch."""

    def __init__(self, step: Step, sizes: Sizes, init: Init | None) -> None:
        functools.update_wrapper(self, step, updated=())
        self.step, self.sizes, self.init = step, sizes, init
        self.name = getattr(step, "__name__", type(step).__name__)

    def __call__(self, x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Any:
        return self.step(x, r, state, v)

    def __repr__(self) -> str:
        return f"<cell {self.name}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a decorator, it has taken its function's name."""
        if getattr(sys.modules.get(self.__module__), self.name, None) is self:
            return self.name
        return Definition, (self.step, self.sizes, self.init)

    def program(self) -> str:
        """Trace the step, and return the text that layers keep of it."""
        return trace(self.step, self.name, self.sizes).text()


def cell(
    *,
    gates: int,
    recurrent_gates: int | None = None,
    states: int = 1,
    vectors: int = 0,
    init: Init | None = None,
) -> Callable[[Step], Definition]:
    """Make a cell for `Recurrent` of `step(x, r, state, v)`, which returns the new state.

    Each argument of the step is a tuple of tensors, and it may use only pointwise operators.

    Args:
        gates: how many blocks of `W_ih input + b_ih` are in `x`.
        recurrent_gates: how many blocks of `W_hh h + b_hh` are in `r`; `gates` by default.
        states: how many tensors are in `state`. The first is h, the output.
        vectors: how many learned values for each unit are in `v`.
        init: changes or replaces a direction's fresh parameters. It gets them by name, without
            suffix and split by gate: `parameters["bias_ih"][1]` is the second gate's.
    """
    sizes = Sizes(gates, gates if recurrent_gates is None else recurrent_gates, states, vectors)
    sizes.check()
    return lambda step: Definition(step, sizes, init)
