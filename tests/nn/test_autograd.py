"""Odd tensors and odd uses of autograd, mixed precision among them."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastrnn
from tests.support.kernels import tolerance
from tests.support.modules import (
    INPUT,
    any_module,
    assert_all_close,
    call,
    compare,
    each_kind,
    each_layer,
    each_module,
    floats,
    loss_of,
    sample,
    state_for,
    trace,
    with_stock,
)
from tests.support.targets import CPU, each_target


@each_target
@each_module
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: x[:1].expand(x.shape),
        lambda x: x[..., :1].expand(x.shape),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: torch._neg_view(x),
    ],
    ids=["feature-stride", "broadcast-rows", "broadcast-features", "conjugate", "negated"],
)
def test_views_as_input(target, kind, view):
    compare(target, *any_module(kind, target), sample(kind), use=lambda m, x: m(view(x)))


@each_target
@each_kind
def test_results_edited_in_place(target, kind):
    def edit(module, x):
        return [t.mul_(2) for t in floats(module(x))]

    def copy(module, x):
        return [t * 2 for t in floats(module(x))]

    compare(target, *with_stock(kind, target), sample(kind), use=edit, stock_use=copy)


@each_target
@each_module
def test_a_loss_on_each_output_alone(target, kind):
    ours, exact = any_module(kind, target)
    for index in range(len(floats(exact(sample(kind).double())))):
        compare(target, ours, exact, sample(kind), use=lambda m, x, i=index: floats(m(x))[i].sum())


@each_target
@each_module
def test_retain_graph(target, kind):
    def twice(module, x):
        result = module(x)
        floats(result)[0].sum().backward(retain_graph=True)
        return result

    compare(target, *any_module(kind, target), sample(kind), use=twice)


@each_target
@each_layer
def test_truncated_backpropagation(target, kind):
    def use(module, x):
        _, state = module(x)
        for part in floats(state):
            part.detach_()
        return module(x, state)

    compare(target, *with_stock(kind, target), sample(kind), use=use)


@each_target
@each_module
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(target, kind, reentrant):
    def use(module, x):
        return checkpoint(lambda x: floats(module(x))[0], x, use_reentrant=reentrant)

    compare(target, *any_module(kind, target), sample(kind), use=use)


@each_target
@each_layer
def test_backward_in_eval_mode_has_no_dropout(target, kind):
    ours, stock = with_stock(kind, target, num_layers=2, dropout=0.5)
    compare(target, ours.eval(), stock.eval(), sample(kind))


@each_target
@each_module
def test_inference_mode(target, kind):
    (ours, exact), x = any_module(kind, target), sample(kind)
    with torch.inference_mode(), target.serves():
        results = floats(ours(x.to(target.device)))
    assert_all_close(results, floats(exact(x.double())))


@each_target
@each_layer
def test_seeded_dropout_is_bitwise_repeatable(target, kind):
    rates = dict.fromkeys(["dropout", "recurrent_dropout", "weight_dropout", "zoneout"], 0.3)
    layer, x = getattr(fastrnn, kind)(INPUT, 9, 2, device=target.device, **rates), sample(kind)

    def run(seed):
        torch.manual_seed(seed)
        with target.serves():
            return trace(layer, (x,), call)

    first = run(1)
    torch.testing.assert_close(run(1), first, rtol=0, atol=0)
    assert not torch.equal(run(2)[0], first[0])


@each_target
@each_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(target, kind, dtype):
    def use(module, x):
        x = x.to(dtype) if x.dtype == torch.float32 else x
        with torch.autocast(target.device, dtype):
            result = module(x)
            if kind not in ("pooling", "head"):  # the 16-bit state comes back, beside float32 input
                result = module(
                    x.to(next(module.parameters())), result if "Cell" in kind else result[1]
                )
        assert {t.dtype for t in floats(result)} == {x.dtype}
        return result

    (ours, exact), x = any_module(kind, target), sample(kind)
    with target.serves():
        results = trace(ours, (x,), use)
    assert {p.grad.dtype for p in ours.parameters()} == {torch.float32}
    assert_all_close(results, trace(exact, (x,), use), tolerance(dtype, *target))


def penalty(module, x):
    (slope,) = torch.autograd.grad(loss_of(module(x)), x, create_graph=True)
    return slope.square().sum()


@each_target
@each_module
def test_gradient_penalty(target, kind):
    (ours, exact), x = any_module(kind, target), sample(kind)
    with fastrnn.backend(target.backend):
        assert_all_close(trace(ours, (x,), penalty), trace(exact, (x,), penalty))


def test_second_derivative_with_tied_weights_and_a_state_made_of_the_input():
    def use(module, x):
        module.weight_hh_l0_reverse = module.weight_hh_l0
        loss = loss_of(module(x, x[:2, :, :1].expand(-1, -1, module.hidden_size).contiguous()))
        return torch.autograd.grad(loss, [x, module.weight_hh_l0], create_graph=True)

    x = sample("GRU")
    ours, stock = with_stock("GRU", CPU, bidirectional=True)
    assert_all_close(trace(ours, (x,), use), trace(stock, (x,), use))


@each_target
@each_module
def test_per_sample_gradients(target, kind):
    ours, exact = any_module(kind, target)
    samples = torch.stack([sample(kind) for _ in range(3)])

    def loss(parameters, x):
        return loss_of(torch.func.functional_call(ours, parameters, x))

    each = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))
    grads = each(dict(ours.named_parameters()), samples.to(target.device))
    for index, x in enumerate(samples):
        expected = torch.autograd.grad(loss_of(exact(x.double())), list(exact.parameters()))
        assert_all_close([grad[index] for grad in grads.values()], expected)


def test_per_sample_lengths_under_vmap():
    layer, x, lengths = fastrnn.GRU(INPUT, 4), torch.randn(3, 4, INPUT), torch.tensor([4, 0, 2])
    out = torch.vmap(lambda x, length: layer(x, lengths=length)[0])(x, lengths)
    torch.testing.assert_close(out, layer(x.transpose(0, 1), lengths=lengths)[0].transpose(0, 1))


@each_module
def test_forward_mode_and_batched_jacobians(kind):
    ours, exact = any_module(kind, CPU)
    x, direction = sample(kind), sample(kind)
    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(lambda x: floats(exact(x))[0], x.double())
    batched = jacobian(lambda x: floats(ours(x))[0], x, vectorize=True)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(floats(ours(forward_ad.make_dual(x, direction)))[0])[1]
    product = (expected * direction).sum(tuple(range(-x.dim(), 0)))
    assert_all_close([batched, tangent], [expected, product])


@each_kind
def test_a_state_that_is_learnt_and_broadcast(kind):
    def use(module, x, hx):
        wide = [t.expand(*t.shape[:-2], 2, -1) for t in floats(hx)]
        return module(x, tuple(wide) if len(wide) == 2 else wide[0])

    ours, stock = with_stock(kind, CPU)
    compare(CPU, ours, stock, sample(kind), state_for(ours, 1), use=use)
