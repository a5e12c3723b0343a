"""The Manhattan head: the kernels against the float64 reference, and the module."""

import pytest
import torch
from hypothesis import given, settings

import fastrnn
from tests.backends import each_gpu_target_and_dtype, each_instruction_set_and_dtype, each_target
from tests.kernels import PairCase, check_manhattan, pair_cases


@each_instruction_set_and_dtype
def test_cpu(instruction_set, dtype):
    @settings(max_examples=60)
    @given(pair_cases())
    def check(case):
        check_manhattan(case, "cpu", dtype=dtype)

    check()


@each_gpu_target_and_dtype
def test_gpu(target, dtype):
    @settings(max_examples=15)
    @given(pair_cases())
    def check(case):
        check_manhattan(case, *target, dtype)

    check()


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("case", [PairCase(23, 61, 451, 405), PairCase(1, 3000, 33, 70, False)])
def test_cpu_large(case, count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    check_manhattan(case, "cpu", dtype=torch.float64)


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
