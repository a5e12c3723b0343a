"""The kernels of pooling and the head, against the float64 reference."""

import pytest
import torch
from hypothesis import given, settings

from tests.support.kernels import (
    PairCase,
    check_all_pairs,
    check_manhattan,
    check_pooling,
    pair_cases,
)
from tests.support.targets import each_gpu_target_and_dtype, each_instruction_set_and_dtype

each_op = pytest.mark.parametrize("check", [check_pooling, check_manhattan, check_all_pairs])


@each_instruction_set_and_dtype
@each_op
def test_cpu(check, instruction_set, dtype):
    @settings(max_examples=60)
    @given(pair_cases())
    def run(case):
        check(case, "cpu", dtype=dtype)

    run()


@each_gpu_target_and_dtype
@each_op
def test_gpu(check, target, dtype):
    if check is check_all_pairs and target.backend == "cuda":
        pytest.skip("only Triton has this kernel")

    @settings(max_examples=15)
    @given(pair_cases())
    def run(case):
        check(case, *target, dtype)

    run()


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("case", [PairCase(23, 61, 451, 405), PairCase(1, 3000, 33, 70, False)])
@each_op
def test_cpu_large(check, case, count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    check(case, "cpu", dtype=torch.float64)
