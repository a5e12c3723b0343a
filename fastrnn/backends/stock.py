"""Every op as torch.nn would run it: the default on a GPU, where a layer is cuDNN's."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fastrnn import _torch_compat as compat
from fastrnn.backends import reference
from fastrnn.calls import AllPairs, Call, Manhattan, Pooling, Recurrence, Stack, Tensors
from fastrnn.calls.stack import with_all_biases
from fastrnn.cells.registry import CELLS

# cuDNN copies weights that were cast, masked or cut from a stack. No flatten_parameters() can help.
warnings.filterwarnings("ignore", "RNN module weights are not part of", module=__name__)


class _Thread(threading.local):
    running = False  # whether torch's layer is running for us, which fastrnn.enable() must allow


thread = _Thread()


def for_us(function: Callable[..., Any], *args: Any) -> Any:
    thread.running = True
    try:
        return function(*args)
    finally:
        thread.running = False


def initial_states(stack: Stack) -> list[Tensor]:
    cell, (gate_rows, width) = CELLS[stack.cell], stack.weights[0][0].w_hh.shape
    lead, new = (len(stack.weights) * len(stack.weights[0]), stack.batch), stack.x.new_zeros
    h = new((*lead, width)) if stack.h0 is None else stack.h0.contiguous()
    if not cell.extra_states:
        return [h]
    return [h, new((*lead, gate_rows // cell.gates)) if stack.c0 is None else stack.c0.contiguous()]


def layers(stack: Stack) -> Tensors:
    """Return the output and the final states of a stack without options or dropout."""
    if stack.lengths is not None:
        return packed(stack, layers)
    x, states, first = stack.x, initial_states(stack), stack.weights[0][0]
    flat = [t for layer in stack.weights for w in layer for t in w[:5] if t is not None]
    count, directions = len(stack.weights), len(stack.weights[0])
    biases = len(flat) - count * directions * (2 + (first.w_hr is not None))
    if 0 < biases < 2 * count * directions:
        return layers(stack._replace(weights=list(map(with_all_biases, stack.weights))))
    # cuDNN's autocast is to float16, whatever was asked for, and other devices have none.
    autocast = compat.any_autocast() and torch.is_autocast_enabled(x.device.type)
    if autocast and not (x.is_cuda and x.dtype == torch.float16):
        with torch.autocast(x.device.type, enabled=False):
            return layers(stack)
    if x.dtype.itemsize == 2 and not autocast:
        flat = [t.to(x.dtype) for t in flat]
    training = stack.expects_backward and bool(torch.is_grad_enabled() or compat.is_tracing())
    form = biases > 0, count, 0.0, training, directions == 2
    kernel, hx = getattr(torch, stack.cell), states if len(states) == 2 else states[0]
    if stack.batch_sizes is None:
        results = for_us(kernel, x, hx, flat, *form, False)
    else:
        results = for_us(kernel, x, stack.batch_sizes, hx, flat, *form)
    return [t.to(x.dtype) for t in results] if autocast else results


def packed(stack: Stack, run: Callable[[Stack], Any]) -> Tensors:
    """Return what `run` gives for the packed form of a stack with lengths, padded again."""
    assert stack.lengths is not None
    x, lengths, steps = stack.x, stack.lengths.cpu(), stack.x.size(0)
    # torch packs no empty sequence, so those run for a step on zeros. A trace must allow for them.
    odd = compat.is_tracing() or not 0 < min(listed := lengths.tolist()) <= max(listed) <= steps
    if odd:
        empty = (stack.lengths <= 0).to(x.device).unsqueeze(1)
        x, lengths = x.masked_fill(empty, 0), lengths.clamp(min=1).clamp(max=steps)
    sequence: Any = pack_padded_sequence(x, lengths, enforce_sorted=False)
    data, batch_sizes, order, restore = sequence
    h0, c0 = (s if s is None else s.index_select(1, order) for s in (stack.h0, stack.c0))
    data, *final = run(stack._replace(x=data, h0=h0, c0=c0, lengths=None, batch_sizes=batch_sizes))
    out, _ = pad_packed_sequence(PackedSequence(data, *sequence[1:]), total_length=steps)
    last = [state.index_select(1, restore) for state in final if state is not None]
    if not odd:
        return out, *last
    kept = (a.where(empty, b) for a, b in zip(initial_states(stack), last, strict=True))
    poison = reference.poison_of(stack.lengths, steps, x)
    return [t + poison for t in (out.masked_fill(empty, 0), *kept)]


def recurrence(call: Recurrence) -> Tensors:
    if call.is_layer:
        return (*layers(call.as_stack()), None, None)[:4]
    x, h, c = call.x, call.h0, call.c0
    if h is None or (c is None and call.cell.extra_states):
        zeros = x.new_zeros(call.batch, call.hidden)
        h, c = zeros if h is None else h, zeros if c is None else c
    own = call.weights[0]
    if (own.b_ih is None) != (own.b_hh is None):  # torch's fused cell would drop the other too
        (own,) = with_all_biases([own])
    kernel, weights = getattr(torch, f"{call.cell_name}_cell"), _cast(call, own[:4])
    state = (h, c) if call.cell.extra_states else h
    if torch.compiler.is_compiling():
        state = kernel(x, state, *weights)
    else:
        state = for_us(kernel, x, state, *weights)
    h, c = state if call.cell.extra_states else (state, None)
    return None, h.to(x.dtype), c if c is None else c.to(x.dtype), None


def pooling(call: Pooling) -> Tensors:
    results = reference.pooling_formula(call.x, call.lengths, *_cast(call, call.args[2:]))
    return [t.to(call.x.dtype) for t in results]


def manhattan(call: Manhattan) -> Tensors:
    logits = reference.manhattan_formula(call.x, call.y, *_cast(call, call.args[2:]))
    return [logits.to(call.x.dtype)]


def all_pairs(call: AllPairs) -> Tensors:
    with torch.autocast(call.x.device.type, enabled=False):
        return reference.all_pairs(call)


def _cast(call: Call, weights: Sequence[Any]) -> Sequence[Any]:
    """Give weights the input's dtype. CUDA's autocast does that itself, once for a whole loop."""
    x = call.x
    if x.dtype.itemsize > 2 or (x.is_cuda and torch.is_autocast_enabled(x.device.type)):
        return weights
    return [t if t is None else t.to(x.dtype) for t in weights]
