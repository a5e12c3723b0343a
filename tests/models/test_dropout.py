import pytest
import torch
import torch.nn.functional as F

from fastrnn.models import BSLA
from fastrnn.models.dropout import CheapDropout, attention, dropout
from tests.support.text import random_tokens, tiny_encoder


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_rate_scale_and_gradient(p):
    torch.manual_seed(0)
    x = torch.ones(250_000, 4, requires_grad=True)
    y = dropout(x, p)
    # Each column comes from its own quarter of a random word. The bound is five deviations.
    assert ((y == 0).float().mean(0) - p).abs().max() < 0.005
    assert y.max().item() == pytest.approx(1 / (1 - p), rel=1e-4)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_follows_the_seed_and_the_mode():
    x, layer = torch.ones(7, 9), torch.nn.Dropout(0.5)
    torch.manual_seed(1)
    expected = dropout(x, 0.5)
    torch.manual_seed(1)
    with CheapDropout():
        assert torch.equal(layer(x), expected)
        assert not torch.equal(layer(x), expected)
        assert torch.equal(layer.eval()(x), x)


@pytest.mark.parametrize("boolean", [False, True])
def test_attention_drops_the_weights_that_torch_computes(boolean):
    query, key = torch.randn(2, 3, 2, 6, 6)
    mask = torch.ones(6, 6, dtype=torch.bool).tril()
    mask = mask if boolean else mask.float().log()
    identity = torch.eye(6).expand_as(key)
    weights = F.scaled_dot_product_attention(query, key, identity, mask)
    torch.manual_seed(0)
    found = attention(query, key, identity, mask, 0.25)
    torch.manual_seed(0)
    torch.testing.assert_close(found, dropout(weights, 0.25))


@pytest.mark.parametrize("cheap", [False, True])
def test_bert_draws_no_bernoulli(cheap):
    model = BSLA(tiny_encoder())
    model.encoder.cheap_dropout = cheap
    batch = random_tokens(4)[0].batch([0, 1, 2, 3], model, torch.device("cpu"))
    with torch.profiler.profile() as profile:
        model(*batch)
    assert any("bernoulli" in event.name for event in profile.events()) != cheap
