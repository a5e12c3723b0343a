"""Attention pooling as a module."""

import pytest
import torch

import fastrnn
from tests.support.targets import each_target


@each_target
@pytest.mark.parametrize("with_query", [False, True])
def test_module_equals_the_formula_on_each_sequence_alone(target, with_query):
    pool = fastrnn.AttentionPooling(6, attention_dim=5, query_dim=4, device=target.device)
    torch.nn.init.normal_(pool.bias)
    x, query = torch.randn(3, 7, 6, device=target.device), torch.randn(3, 4, device=target.device)
    lengths = [7, 0, 3]
    x[1], x[2, 3:] = torch.nan, torch.inf
    with target.serves():
        pooled, weights = pool(x, lengths, query if with_query else None)
    for row, length in enumerate(lengths):
        real = x[row, :length]
        shift = pool.bias + (pool.query_weight @ query[row] if with_query else 0)
        alpha = (torch.tanh(real @ pool.weight.T + shift) @ pool.vector).softmax(0)
        torch.testing.assert_close(weights[row], torch.nn.functional.pad(alpha, (0, 7 - length)))
        torch.testing.assert_close(pooled[row], alpha @ real)


@each_target
def test_huge_scores_do_not_overflow(target):
    pool = fastrnn.AttentionPooling(4, device=target.device)
    with torch.no_grad(), target.serves():
        pool.vector.mul_(1e6)
        _, weights = pool(torch.randn(2, 9, 4, device=target.device))
    torch.testing.assert_close(weights.sum(1).cpu(), torch.ones(2))


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ((torch.zeros(2, 6),), ValueError, "batch, steps, dim"),
        ((torch.zeros(2, 3, 5),), RuntimeError, "Expected input size"),
        ((torch.zeros(2, 0, 6),), RuntimeError, "at least one step"),
        ((torch.zeros(2, 3, 6).double(),), RuntimeError, "dtype"),
        ((torch.zeros(2, 3, 6, device="meta"),), RuntimeError, "same device"),
        ((torch.zeros(2, 3, 6), [1, 4]), ValueError, "between 0 and"),
        ((torch.zeros(2, 3, 6), [1]), ValueError, "one integer for each"),
        ((torch.zeros(2, 3, 6), torch.ones(2, 3).bool()), TypeError, "integers"),
        ((torch.zeros(2, 3, 6), None, torch.zeros(2, 6)), ValueError, "query_dim"),
    ],
)
def test_bad_calls(inputs, error, words):
    with pytest.raises(error, match=words):
        fastrnn.AttentionPooling(6)(*inputs)
