"""What a GPU back end offers: a list named DESIGNS, in its order of preference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastrnn.calls import Tensors


@dataclass(frozen=True)
class Design:
    """One way to run an op. All share the layout of `saved`, so the two passes may differ."""

    backend: str  # "cuda" or "triton"
    name: str
    op: str  # a Call's name
    refuses: Callable[[Any], str | None]  # (call) -> why it cannot run that call, or None
    forward: Callable[[Any, Tensors], None]  # as fastrnn.calls describes them
    backward: Callable[[Any, Tensor | None, Tensors, Tensors], None]
    batches: tuple[int, ...] = ()  # further sizes to check on first use, where it runs other code
