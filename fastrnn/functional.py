"""The layers as functions of their weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastrnn import ops
from fastrnn._torch_compat import any_autocast, is_tracing
from fastrnn.calls import AllPairs, Manhattan, Pooling, Recurrence, Stack, Weights
from fastrnn.cells.registry import CELLS
from fastrnn.ops import arguments, stack
from fastrnn.ops.arguments import Lengths
from fastrnn.ops.gaps import Gaps
from fastrnn.ops.precision import Precision, carried

__all__ = [
    "Weights",
    "attention_pooling",
    "manhattan_all_pairs",
    "manhattan_head",
    "recurrent",
    "recurrent_step",
]

RATES = "recurrent_dropout", "weight_dropout", "zoneout"
State = Tensor | tuple[Tensor, ...]


def recurrent(
    cell: str,
    input: Tensor | PackedSequence,
    hx: State | None,
    weights: Sequence[Sequence[Weights]],
    *,
    lengths: Lengths | None = None,
    resets: Tensor | PackedSequence | None = None,
    mask: Tensor | PackedSequence | None = None,
    batch_first: bool = False,
    training: bool | None = None,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    weight_dropout: float = 0.0,
    zoneout: float = 0.0,
    cell_states: bool = False,
) -> Any:
    """Run a stack of recurrent layers, as fastrnn.LSTM, GRU and RNN do.

    `cell` is "lstm", "gru", "cho_gru", "rnn_tanh" or "rnn_relu". `weights[layer][direction]` holds
    the parameters. Returns (output, state), or (output, state, cells) with `cell_states`.
    `training` turns the dropouts on. False, as in `eval()`, also says that backward is unlikely.
    """
    kind, first = CELLS[cell], weights[0][0]
    h0, c0 = (None, None) if hx is None else arguments.states(hx, kind)
    flags = None if resets is None else arguments.flags("resets", resets, input)
    kept = None if mask is None else arguments.flags("mask", mask, input)
    sizes = None if lengths is None else arguments.lengths(lengths)
    batch_sizes = order = restore = None
    batched = True
    if isinstance(input, PackedSequence):
        x, batch_sizes, order, restore = input
        if sizes is not None:
            raise ValueError("a PackedSequence has its own lengths; pass one or the other")
        if x.dim() != 2 or not batch_sizes.numel():
            raise RuntimeError(f"packed input must have 2 dimensions and a step, got {x.dim()}")
        batch = int(batch_sizes[0]) if order is None else order.shape[0]
    else:
        x = input if isinstance(input, Tensor) else arguments.tensor("input", input)
        if x.dim() == 2:
            x, batched = x.unsqueeze(1), False
            flags, kept = (t if t is None else t.unsqueeze(1) for t in (flags, kept))
            sizes = None if sizes is None else sizes.reshape(-1)
        elif x.dim() != 3:
            raise ValueError(f"Expected input to be 2D or 3D, got {x.dim()}D instead")
        elif batch_first:
            x, flags = x.transpose(0, 1), None if flags is None else flags.T
            kept = None if kept is None else kept.T
        batch = x.shape[1]

    precision = None
    if x.dtype != first.w_ih.dtype or any_autocast():
        precision = Precision(x, first.w_ih, carried(cell, x, h0, c0), layer=True)
    checking = not is_tracing()  # a trace would warn of every comparison of sizes
    if checking and x.shape[-1] != first.w_ih.shape[1]:
        raise RuntimeError(
            "input.size(-1) must be equal to input_size. "
            f"Expected {first.w_ih.shape[1]}, got {x.shape[-1]}"
        )
    if h0 is not None:
        width, rows = first.w_hh.shape[1], len(weights) * len(weights[0])
        name = "hidden" if c0 is None else "hidden[0]"
        h0 = arguments.layer_state(name, h0, (rows, batch, width) if checking else None, batched)
        if c0 is not None:
            shape = (rows, batch, first.w_ih.shape[0] // kind.gates) if checking else None
            c0 = arguments.layer_state("hidden[1]", c0, shape, batched, kind.extra_states)
        if order is not None:
            h0, c0 = (s if s is None else s.index_select(1, order) for s in (h0, c0))
    if precision is not None:
        x, h0, c0 = precision.inputs([x, h0, c0])
        weights = [[Weights(*precision.weights(w)) for w in layer] for layer in weights]
    gaps = None
    if kept is not None:
        gaps = Gaps(kept, batch, sizes, batch_sizes)
        x, sizes, batch_sizes = gaps.close(x), gaps.lengths, None
        flags = None if flags is None else gaps.close_resets(flags)
    # Backward must not read a buffer of the caller's where torch's would have read a copy.
    if checking and torch.is_grad_enabled():
        learns = first.w_ih.requires_grad and (first.w_hh.requires_grad or not kind.recurrent_gates)
        if sizes is not None or not learns:
            h0, c0, sizes = arguments.private(h0, c0, sizes)
            x = arguments.private(x)[0] if gaps is None else x
        elif batch_sizes is None:
            x = x.contiguous()
        if batch_sizes is not None and not torch.compiler.is_compiling():
            batch_sizes = batch_sizes.clone()
        flags = flags if flags is None else flags.clone()
    if recurrent_dropout or weight_dropout or zoneout:
        rates = recurrent_dropout, weight_dropout, zoneout
        recurrent_dropout, weight_dropout, zoneout = map(arguments.rate, RATES, rates)
        if (recurrent_dropout or weight_dropout) and not kind.recurrent_gates:
            raise ValueError(f"the cell {kind.name} has no W_hh for a dropout to act on")

    sequence = x, h0, c0, batch, sizes, batch_sizes, flags, bool(cell_states), float(zoneout)
    mode: tuple[Any, ...] = (training is None,)
    if training:
        mode = True, True, dropout * (len(weights) > 1), recurrent_dropout, weight_dropout
    out, h, c, cells = stack.run(Stack(cell, weights, *sequence, *mode))
    if precision is not None and first.w_hr is not None:  # a product gives h
        out, h = out.to(precision.autocast), h.to(precision.autocast)
    if gaps is not None:
        out, cells = gaps.reopen(out), gaps.reopen(cells)

    if isinstance(input, PackedSequence):
        if restore is not None:
            h, c = (s if s is None else s.index_select(1, restore) for s in (h, c))
        out, cells = (t if t is None else PackedSequence(t, *input[1:]) for t in (out, cells))
    elif not batched:
        out, h, c, cells = (t if t is None else t.squeeze(1) for t in (out, h, c, cells))
    elif batch_first:
        out, cells = out.transpose(0, 1), None if cells is None else cells.transpose(0, 1)
    state = h if c is None else (h, c)
    if kind.extra_states > 1:
        state = h, *arguments.apart(c, kind.extra_states)
        if cell_states:
            packed = isinstance(cells, PackedSequence)
            parts = arguments.apart(
                cells.data if packed else cells, kind.extra_states, len(weights[0])
            )
            cells = tuple(PackedSequence(t, *input[1:]) if packed else t for t in parts)
    return (out, state, cells) if cell_states else (out, state)


def recurrent_step(cell: str, input: Tensor, hx: State | None, weights: Weights) -> Any:
    """Run one step, as fastrnn.LSTMCell, GRUCell and RNNCell do, and return the new state."""
    kind, x = CELLS[cell], arguments.tensor("input", input)
    h, c = (None, None) if hx is None else arguments.states(hx, kind)
    if x.dim() not in (1, 2):
        raise ValueError(f"Expected input to be 1D or 2D, got {x.dim()}D instead")
    if x.shape[-1] != weights.w_ih.shape[1]:
        raise RuntimeError(
            f"input has inconsistent input_size: got {x.shape[-1]} expected {weights.w_ih.shape[1]}"
        )
    if h is not None:
        hidden = weights.w_hh.shape[1]
        h = arguments.step_state(0, h, kind.extra_states, x, hidden)
        c = None if c is None else arguments.step_state(1, c, kind.extra_states, x, hidden)
    if x.layout != torch.strided:
        x = x.to_dense()
    if input.dim() == 1:
        x = x.unsqueeze(0)
    learns = weights.w_ih.requires_grad and (weights.w_hh.requires_grad or not kind.recurrent_gates)
    if not learns and torch.is_grad_enabled():
        x, h, c = arguments.private(x, h, c)  # torch saves no factor of a frozen weight
    if x.dtype != weights.w_ih.dtype or any_autocast():
        precision = Precision(x, weights.w_ih, carried(cell, x, h, c))
        x, h, c = precision.inputs([x, h, c])
        weights = Weights(*precision.weights(weights))
    unused = None, None, None, None, None  # lengths, batch sizes, resets and masks
    call = Recurrence(x, h, c, *unused, cell, x.shape[0], 0.0, False, [weights])
    _, h, c, _ = ops.recurrence.run(call)
    if input.dim() == 1:
        h, c = h.squeeze(0), c.squeeze(0) if kind.extra_states else None
    if kind.extra_states > 1 and c is not None:
        return h, *arguments.apart(c, kind.extra_states)
    return (h, c) if kind.extra_states else h


def attention_pooling(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    vector: Tensor,
    lengths: Lengths | None = None,
    query: Tensor | None = None,
    query_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Pool x (batch, steps, dim) by softmax(vector . tanh(weight x + query_weight query + bias)).

    Returns the weighted sum (batch, dim) and the weights (batch, steps), zero in the padding.
    """
    if arguments.tensor("x", x).dim() != 3:
        raise ValueError(f"Expected input of size (batch, steps, dim), got {list(x.shape)}")
    sizes = None if lengths is None else arguments.lengths(lengths)
    precision = Precision(x, weight) if x.dtype != weight.dtype or any_autocast() else None
    if query is None:
        shift = bias
    elif query_weight is None:
        raise ValueError("a query needs weights of its own: give AttentionPooling a query_dim")
    elif not is_tracing() and query.shape != (x.shape[0], query_weight.shape[1]):
        expected = x.shape[0], query_weight.shape[1]
        raise RuntimeError(f"Expected query size {expected}, got {list(query.shape)}")
    else:
        shift = F.linear(query, query_weight, bias)
    if precision is not None:
        x = precision.inputs([x])[0]
        weight, shift, vector = precision.weights([weight, shift, vector])
    if sizes is not None and torch.is_grad_enabled() and not is_tracing():
        x, sizes = arguments.private(x, sizes)  # as masking the padding would
    return tuple(ops.pooling.run(Pooling(x, sizes, weight, shift, vector)))


def manhattan_head(p: Tensor, q: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return weight . exp(-|p - q|) + bias, of size (batch,).

    p and q are (batch, dim), or (batch, steps, dim), for which |p - q| is summed over the steps.
    """
    return _head(_each_pair, p, q, weight, bias)


def manhattan_all_pairs(p: Tensor, q: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `manhattan_head` of each row of p (n, dim) with each row of q (m, dim), as (n, m)."""
    return _head(_all_pairs, p, q, weight, bias)


def _head(form: Any, p: Tensor, q: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    p, q = arguments.tensor("p", p), arguments.tensor("q", q)
    saves = torch.is_grad_enabled() and not is_tracing()
    if p.dtype == weight.dtype and not any_autocast():
        return form(saves, p, q, weight, bias)
    precision = Precision(p, weight, exact=(p, q))
    logits = form(saves, *precision.inputs([p, q]), *precision.weights([weight, bias]))
    return logits.to(precision.autocast)


def _each_pair(saves: bool, p: Tensor, q: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if saves and (p.shape, p.dtype, p.device) == (q.shape, q.dtype, q.device):
        # As in the formula, backward then reads neither p nor q.
        return ops.manhattan.run(Manhattan(p - q, None, weight, bias))[0]
    return ops.manhattan.run(Manhattan(p, q, weight, bias))[0]


def _all_pairs(saves: bool, p: Tensor, q: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    p, q = arguments.private(p, q) if saves else (p, q)
    return ops.all_pairs.run(AllPairs(p, q, weight, bias))[0]


for _name in __all__[1:]:
    torch.fx.wrap(_name)  # each is one node of a torch.fx graph
