"""Subclasses that override a method which torch's own forward calls."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from fastrnn import functional
from fastrnn.ops import arguments

OVERRIDABLE = (
    *("check_forward_args", "check_input", "check_hidden_size", "permute_hidden"),
    *("get_expected_hidden_size", "get_expected_cell_size"),
)
_KERNELS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


def overridden(layer: Any) -> bool:
    """Whether the layer or its class has a form of its own of one of those methods."""
    kind, own = type(layer), vars(layer)
    for name in OVERRIDABLE:
        if name in own or getattr(kind, name, None) is not getattr(layer._stock, name, None):
            return True
    return False


class _Substitute(TorchFunctionMode):
    def __init__(self, *call: Any) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(self, func: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        if func not in _KERNELS:
            return func(*args, **named or {})
        cell, packed, weights, keywords, cells = self.call
        x = PackedSequence(*args[:2]) if packed else args[0]
        out, state, *rest = functional.recurrent(cell, x, args[1 + packed], weights, **keywords)
        cells.extend(rest)
        return out.data if packed else out, *([state] if isinstance(state, Tensor) else state)


def through_torchs_forward(
    layer: Any, cell: str, input: Any, hx: Any, weights: Any, keywords: dict[str, Any]
) -> Any:
    """Run torch's forward, which calls those methods, with our kernel in the place of its own."""
    packed = isinstance(input, PackedSequence)
    cells: list[Any] = []
    axis = None if packed or input.dim() == 3 else 1 - layer.batch_first  # one that torch adds
    for name in ("resets", "mask"):
        if keywords[name] is not None:
            flags = arguments.flags(name, keywords[name], input)
            keywords[name] = flags if axis is None else flags.unsqueeze(axis)
    if keywords["lengths"] is not None and axis is not None:
        keywords["lengths"] = torch.as_tensor(keywords["lengths"]).reshape(-1)
    with _Substitute(cell, packed, weights, keywords, cells):
        result = layer._stock.forward(layer, input, hx)
    if cells and packed:
        return *result, input._replace(data=cells[0].data)
    return *result, *(t if axis is None else t.squeeze(axis) for t in cells)
