"""A stack in a file that runs without fastrnn, at any length and batch size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrnn.backends.stock import initial_states
from fastrnn.calls import Recurrence, Stack, Tensors

# For each cell: the node, torch's gates in ONNX's order, and the node's attributes.
NODES: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "cho_gru": ("GRU", [1, 0, 2], {"linear_before_reset": 0}),
    "rnn_tanh": ("RNN", [0], {"activations": ["Tanh"]}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}


def refuse_options(stack: Stack, first: Recurrence, onnx: bool) -> None:
    """Raise if the stack, whose first layer is `first`, has an option that the file would lose."""
    options = [*first.options, *["cell_states"] * stack.cell_states]
    options += ["weight_dropout"] * bool(stack.weight_dropout)
    for option in options:
        if not (onnx and option == "reset_after=False"):  # ONNX has both GRUs
            raise RuntimeError(
                f"{'ONNX' if onnx else 'A trace'} cannot hold fastrnn's {option}; "
                "torch.export keeps every option"
            )


def onnx_nodes(stack: Stack) -> Tensors:
    """Return the output and the final states, from ONNX's own LSTM, GRU and RNN nodes."""
    if stack.weights[0][0].w_hr is not None or stack.batch_sizes is not None:
        raise RuntimeError("ONNX has no proj_size, and no packed input (pass lengths= instead)")
    node, order, attributes = NODES[stack.cell]
    x, states = stack.x, initial_states(stack)
    directions, hidden = len(stack.weights[0]), states[0].shape[-1]
    attributes = {k: v * directions if isinstance(v, list) else v for k, v in attributes.items()}
    attributes |= {"hidden_size": hidden, "direction": ("forward", "bidirectional")[directions - 1]}
    lengths = None if stack.lengths is None else stack.lengths.to(x.device, torch.int32)

    def reordered(tensors: Any) -> Tensor:
        gates = torch.stack(tensors).split(hidden, 1)
        return torch.cat([gates[i] for i in order], 1)

    finals = []
    for layer, weights in enumerate(stack.weights):
        if layer and stack.dropout:
            x = F.dropout(x, stack.dropout)
        w_ih, w_hh, b_ih, b_hh, *_ = zip(*weights, strict=True)
        bias = None if b_ih[0] is None else torch.cat([reordered(b_ih), reordered(b_hh)], 1)
        first = [state[layer * directions : (layer + 1) * directions] for state in states]
        out, *last = torch.onnx.ops.symbolic_multi_out(
            f"::{node}",
            [x, reordered(w_ih), reordered(w_hh), bias, lengths, *first],
            attributes,
            dtypes=[x.dtype] * (1 + len(first)),
            shapes=[(x.shape[0], directions, stack.batch, hidden), *(s.shape for s in first)],
        )
        if lengths is not None:  # ONNX leaves the state of an empty sequence open
            last = [
                a.where((lengths == 0).unsqueeze(1), b) for a, b in zip(first, last, strict=True)
            ]
        x = torch.cat(out.unbind(1), 2)
        finals.append(last)
    return x, *(torch.cat(state) for state in zip(*finals, strict=True))
