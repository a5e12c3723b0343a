"""Attention pooling and the Manhattan head, forward and backward, beside the formulas in torch."""

import pytest
import torch

import fastrnn
from benchmarks.platforms import SECONDS, each_platform
from fastrnn._bench import layers


def plain_pooling(pool, x, lengths):
    scores = torch.tanh(torch.nn.functional.linear(x, pool.weight, pool.bias)) @ pool.vector
    if lengths is not None:
        padding = torch.arange(x.shape[1], device=x.device) >= lengths.unsqueeze(1)
        scores = scores.masked_fill(padding, -torch.inf)
    return torch.bmm(scores.softmax(1).unsqueeze(1), x).squeeze(1)


def plain_head(head, p, q):
    distance = (p - q).abs()
    return torch.exp(-(distance.sum(1) if p.dim() == 3 else distance)) @ head.weight + head.bias


def compare(ours, plain, leaves, platform, full):
    contenders = {
        layers.OURS: layers.runner(ours, leaves, platform.backend),
        "eager torch": layers.runner(plain, leaves),
    }
    if full or platform.device != "cpu":
        torch.compiler.reset()
        contenders["torch.compile"] = layers.runner(torch.compile(plain), leaves)
    return layers.compare(contenders, platform.dtype, SECONDS)


@each_platform
@pytest.mark.parametrize(
    ("batch", "steps", "dim", "units", "shortest"),
    [
        (128, 25, 1536, 1536, 4),
        (128, 25, 1536, 1536, 25),
        (32, 40, 512, 64, 4),
        (16, 20, 64, 16, 20),
    ],
)
def test_pooling(report, batch, steps, dim, units, shortest, platform, full):
    where = {"device": platform.device, "dtype": platform.dtype}
    pool = fastrnn.AttentionPooling(dim, units, **where)
    x = torch.randn(batch, steps, dim, **where, requires_grad=True)
    lengths = torch.linspace(shortest, steps, batch, device=platform.device).long()
    lengths = lengths if shortest < steps else None
    result = compare(
        lambda: pool(x, lengths)[0],
        lambda: plain_pooling(pool, x, lengths),
        [x, *pool.parameters()],
        platform,
        full,
    )
    row = f"pooling {batch} x {steps} x {dim} to {units}{', ragged' * (shortest < steps)}"
    report(f"Pooling and head, {platform}", row, result)


@each_platform
@pytest.mark.parametrize("shape", [(64, 1536), (16, 128), (64, 25, 1536), (32, 20, 256)], ids=str)
def test_head(report, shape, platform, full):
    where = {"device": platform.device, "dtype": platform.dtype}
    head = fastrnn.ManhattanHead(shape[-1], **where)
    p, q = ((torch.randn(shape, **where) / 20).requires_grad_() for _ in range(2))
    leaves = [p, q, *head.parameters()]
    result = compare(lambda: head(p, q), lambda: plain_head(head, p, q), leaves, platform, full)
    report(f"Pooling and head, {platform}", f"head {' x '.join(map(str, shape))}", result)
