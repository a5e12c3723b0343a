"""Arguments whose memory does not say what they mean: refilled before backward, or negated."""

import copy
from itertools import count

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

import fastrnn
from tests.support.modules import (
    INPUT,
    any_module,
    assert_all_close,
    each_kind,
    each_layer,
    each_module,
    floats,
    loss_of,
    sample,
    state_for,
    with_stock,
)
from tests.support.targets import CPU, each_target


def assert_refilling_is_harmless(module, use, *tensors, writer=lambda t: t.numpy().fill(1)):
    def gradients(refill):
        buffers = [tensor.clone() for tensor in tensors]
        loss = loss_of(use(module, *buffers))
        for buffer in buffers * refill:
            writer(buffer)
        return torch.autograd.grad(loss, list(module.parameters()))

    torch.testing.assert_close(gradients(True), gradients(False))


each_writer = pytest.mark.parametrize(
    "writer", [lambda t: t.detach().numpy().fill(1), lambda t: t.fill_(1)], ids=["numpy", "torch"]
)


@each_layer
@each_writer
def test_batch_first_input(kind, writer):
    layer = with_stock(kind, CPU, batch_first=True)[0]
    assert_refilling_is_harmless(layer, lambda m, x: m(x), sample(kind), writer=writer)


@each_writer
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_everything_beside_lengths(backend, writer):
    @fastrnn.backend(backend)
    def use(module, x, h, lengths, resets):
        return module(x, h, lengths=lengths, resets=resets)

    layer, x = fastrnn.GRU(INPUT, 6), sample("GRU")
    tensors = x, state_for(layer, 2), torch.tensor([3, 2]), x[..., 0] > 1
    assert_refilling_is_harmless(layer, use, *tensors, writer=writer)


def test_a_packed_batchs_sizes():
    x = torch.randn(5, INPUT)
    layer, sizes = fastrnn.GRU(INPUT, 6), torch.tensor([2, 2, 1])
    assert_refilling_is_harmless(layer, lambda m, n: m(PackedSequence(x, n)), sizes)


@each_kind
@each_writer
def test_input_that_autocast_would_have_cast(kind, writer):
    use = torch.autocast("cpu")(lambda m, x: m(x))
    assert_refilling_is_harmless(with_stock(kind, CPU)[0], use, sample(kind), writer=writer)


@each_writer
def test_pooling_and_the_head(writer):
    x, pool, head = sample("pooling"), fastrnn.AttentionPooling(INPUT), fastrnn.ManhattanHead(INPUT)
    assert_refilling_is_harmless(
        pool, type(pool).__call__, x, torch.tensor([2, 0, 2]), writer=writer
    )
    assert_refilling_is_harmless(head, type(head).__call__, x, x.cos(), writer=writer)


@each_writer
def test_input_that_needs_a_gradient_in_the_head(writer):
    head, (p, q) = fastrnn.ManhattanHead(INPUT), torch.randn(2, 3, INPUT, requires_grad=True) * 1
    expected = torch.autograd.grad(head(p, q).sum(), head.weight)
    loss = head(p, q).sum()
    writer(p.data)
    torch.testing.assert_close(torch.autograd.grad(loss, head.weight), expected)


@each_kind
def test_an_in_place_residual_around_a_frozen_module(kind):
    module = getattr(fastrnn, kind)(INPUT, INPUT).requires_grad_(False)
    start = sample(kind).requires_grad_()
    expected = torch.autograd.grad(loss_of(start + floats(module(start))[0]), start)
    x = start * 1
    x += floats(module(x))[0]
    torch.testing.assert_close(torch.autograd.grad(loss_of(x), start), expected)


def test_sparse_input_to_a_cell():
    cell, x = fastrnn.GRUCell(INPUT, 6), sample("GRUCell")
    with torch.no_grad():
        torch.testing.assert_close(cell(x.to_sparse()), cell(x))


@each_layer
def test_an_in_place_residual(kind):
    layer, x = getattr(fastrnn, kind)(INPUT, INPUT, batch_first=True), sample(kind)
    expected = torch.autograd.grad(loss_of(x + layer(x)[0]), layer.weight_ih_l0)
    x += layer(x)[0]
    torch.testing.assert_close(torch.autograd.grad(loss_of(x), layer.weight_ih_l0), expected)


def negated(tensor):
    """The same values, stored with the other sign."""
    return torch._neg_view(-tensor.detach())


@each_target
@each_module
@pytest.mark.parametrize("training", [False, True])
def test_each_tensor_as_a_negated_view(target, kind, training):
    module = any_module(kind, target)[0]
    hx = state_for(module, 2) if hasattr(module, "hidden_size") else ()
    given = [t.to(target.device) for t in (sample(kind), *floats(hx))]

    def results(place):
        mine, places = copy.deepcopy(module), count()

        def maybe(tensor):
            return negated(tensor) if next(places) == place else tensor.detach()

        for name, parameter in list(mine.named_parameters()):
            setattr(mine, name, torch.nn.Parameter(maybe(parameter)))
        x, *states = map(maybe, given)
        with target.serves(), torch.set_grad_enabled(training):
            outputs = floats(mine(x, *([tuple(states)] if len(states) == 2 else states)))
            seeds = [maybe(output.cos()) for output in outputs]
            grads = torch.autograd.grad(outputs, list(mine.parameters()), seeds) if training else ()
        return [*outputs, *grads], next(places)

    expected, places = results(None)
    for place in range(0, places, 3 if target.interpreted else 1):
        assert_all_close(results(place)[0], expected)
