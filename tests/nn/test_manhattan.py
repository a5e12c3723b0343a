"""The Manhattan head as a module."""

import pytest
import torch

import fastrnn
from tests.support.targets import each_target


@each_target
@pytest.mark.parametrize("shape", [(3, 6), (3, 4, 6)], ids=["pooled", "aligned"])
def test_module_equals_the_formula(target, shape):
    head = fastrnn.ManhattanHead(6, device=target.device)
    torch.nn.init.normal_(head.bias)
    p, q = torch.randn(2, *shape, device=target.device)
    distance = (p - q).abs().view(3, -1, 6).sum(1)
    with target.serves():
        torch.testing.assert_close(head(p, q), (-distance).exp() @ head.weight + head.bias)


@pytest.mark.parametrize(
    ("p", "q", "error", "words"),
    [
        (torch.zeros(6), torch.zeros(6), ValueError, "batch, dim"),
        (torch.zeros(2, 5), torch.zeros(2, 5), RuntimeError, "Expected p size"),
        (torch.zeros(2, 6), torch.zeros(1, 6), RuntimeError, "Expected q size"),
        (torch.zeros(2, 6), torch.zeros(2, 6).double(), RuntimeError, "dtype"),
        (torch.zeros(2, 6), torch.zeros(2, 6, device="meta"), RuntimeError, "same device"),
        (torch.zeros(2, 6), None, TypeError, "Tensor"),
    ],
)
def test_bad_calls(p, q, error, words):
    with pytest.raises(error, match=words):
        fastrnn.ManhattanHead(6)(p, q)
