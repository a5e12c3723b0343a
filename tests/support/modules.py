"""A fastrnn layer beside its torch.nn namesake in float64, and the comparison of the two."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

import fastrnn
from tests.support.kernels import TOLERANCE, assert_close

LAYERS, CELLS = ["LSTM", "GRU", "RNN"], ["LSTMCell", "GRUCell", "RNNCell"]
each_layer = pytest.mark.parametrize("kind", LAYERS)
each_kind = pytest.mark.parametrize("kind", LAYERS + CELLS)
each_module = pytest.mark.parametrize("kind", [*LAYERS, *CELLS, "pooling", "head"])
INPUT, HIDDEN = 5, 6


def with_stock(kind, target, **arguments):
    ours = getattr(fastrnn, kind)(INPUT, HIDDEN, device=target.device, **arguments)
    stock = getattr(nn, kind)(INPUT, HIDDEN, dtype=torch.float64, **arguments)
    stock.load_state_dict(ours.state_dict())
    return ours, stock


def sample(kind, steps=3, batch=2):
    return torch.randn((batch, INPUT) if kind in CELLS else (steps, batch, INPUT))


def state_for(module, *lead):
    """A random state for `lead`, which is the batch size or nothing."""
    if isinstance(module, nn.RNNBase):
        lead = (module.num_layers * (1 + module.bidirectional), *lead)
    h = torch.randn(*lead, getattr(module, "proj_size", 0) or module.hidden_size)
    cell_state = isinstance(module, nn.LSTM | nn.LSTMCell)
    return (h, torch.randn(*lead, module.hidden_size)) if cell_state else h


class Head(fastrnn.ManhattanHead):
    def forward(self, x):
        return super().forward(x, x.cos())


def any_module(kind, target):
    """Any of our modules, called on one tensor, and a float64 model to hold it against."""
    if kind in LAYERS + CELLS:
        return with_stock(kind, target)
    make = fastrnn.AttentionPooling if kind == "pooling" else Head
    ours, exact = make(INPUT, device=target.device), make(INPUT, dtype=torch.float64)
    exact.load_state_dict(ours.state_dict())
    exact.forward = fastrnn.backend("reference")(exact.forward)
    return ours, exact


def floats(result):
    return [t for t in tree_leaves(result) if torch.is_tensor(t) and t.is_floating_point()]


def loss_of(result):
    """Depends on every element, and on each in its own way."""
    return sum(
        (t * torch.arange(t.numel(), device=t.device).view(t.shape).cos()).sum()
        for t in floats(result)
    )


def moved(value, like):
    """A copy of an argument, as a leaf with the device and dtype of `like`."""
    if isinstance(value, PackedSequence):
        return value.to(like.device)._replace(data=moved(value.data, like))
    if isinstance(value, tuple):
        return tuple(moved(part, like) for part in value)
    if torch.is_tensor(value) and value.is_floating_point():
        return value.detach().to(like, copy=True).requires_grad_()
    return value


def trace(module, inputs, use):
    """Return the results of use(module, *inputs), and all the gradients of a loss on them."""
    module.zero_grad()
    inputs = moved(inputs, next(module.parameters()))
    result = use(module, *inputs)
    loss_of(result).backward()
    return floats(result) + [t.grad for t in (*floats(inputs), *module.parameters())]


def call(module, *inputs):
    return module(*inputs)


def assert_all_close(results, expected, tolerance=TOLERANCE[torch.float32]):
    for index, (result, reference) in enumerate(zip(results, expected, strict=True)):
        if reference is None:
            assert result is None or not result.any()
        else:
            assert_close(result, reference, tolerance, f"tensor {index}")


def compare(target, ours, stock, *inputs, use=call, stock_use=None):
    """Assert that our kernel ran, and gave torch's values and gradients."""
    expected = trace(stock, inputs, stock_use or use)
    with target.serves():
        results = trace(ours, inputs, use)
    assert_all_close(results, expected)
