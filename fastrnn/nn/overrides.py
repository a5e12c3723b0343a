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


def through_torchs_forward(
    layer: Any, cell: str, input: Any, hx: Any, weights: Any, keywords: dict[str, Any]
) -> Any:
    """Run torch's forward, which calls those methods, with our kernel in the place of its own."""
    packed, cells = isinstance(input, PackedSequence), []
    axis = None if packed or input.dim() == 3 else 1 - layer.batch_first  # one that torch adds
    if keywords["resets"] is not None and axis is not None:
        keywords["resets"] = keywords["resets"].unsqueeze(axis)
    if keywords["lengths"] is not None and axis is not None:
        keywords["lengths"] = torch.as_tensor(keywords["lengths"]).reshape(-1)
    if isinstance(keywords["resets"], PackedSequence):
        keywords["resets"] = arguments.resets(keywords["resets"], input)

    class Substitute(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), named: Any = None) -> Any:
            if func not in _KERNELS:
                return func(*args, **named or {})
            x = PackedSequence(*args[:2]) if packed else args[0]
            out, state, *rest = functional.recurrent(cell, x, args[1 + packed], weights, **keywords)
            cells.extend(rest)
            return out.data if packed else out, *([state] if isinstance(state, Tensor) else state)

    with Substitute():
        result = layer._stock.forward(layer, input, hx)
    if cells and packed:
        return *result, input._replace(data=cells[0].data)
    return *result, *(t if axis is None else t.squeeze(axis) for t in cells)
