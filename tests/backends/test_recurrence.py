"""The recurrent kernels against the float64 reference."""

import pytest
import torch
from hypothesis import given, settings

from fastrnn import ops
from tests.support.kernels import RecurrenceCase, check_recurrence, recurrence_cases, run_op
from tests.support.targets import each_gpu_target_and_dtype, each_instruction_set_and_dtype, threads


@each_instruction_set_and_dtype
def test_cpu(instruction_set, dtype):
    @settings(max_examples=150)
    @given(recurrence_cases())
    def check(case):
        check_recurrence(case, "cpu", dtype=dtype)

    check()


@each_gpu_target_and_dtype
def test_gpu(target, dtype):
    small = {"steps": 4, "size": 40} if target.interpreted else {"batch": 70, "size": 300}

    @settings(max_examples=20 if target.interpreted else 15)
    @given(recurrence_cases(**small))
    def check(case):
        check_recurrence(case, *target, dtype)

    check()


# Large enough for several chunks, blocks and teams, and for the hidden units to be split.
LARGE = {
    "chunks": RecurrenceCase("lstm", 90, 11, 37, 45, "lengths", 2),
    "wide-batch": RecurrenceCase("gru", 3, 1001, 9, 21, "packed"),
    "blocks": RecurrenceCase("lstm", 5, 29, 451, 405, "packed", state=False),
    "one-sequence": RecurrenceCase("gru", 40, 1, 33, 333, directions=2),
    "one-step": RecurrenceCase("lstm", 1, 5, 700, 512, "step"),
    "projection": RecurrenceCase("lstm", 9, 2, 20, 500, "lengths", proj=301, zoneout="mask"),
    "cho": RecurrenceCase("cho_gru", 9, 2, 20, 410, resets=True, input_mask=True),
    "cho-norm": RecurrenceCase("cho_gru", 9, 3, 20, 700, "packed", layer_norm=True, resets=True),
    "everything": RecurrenceCase(
        "lstm", 8, 3, 20, 600, "lengths", 2, True, True, 333, True, True, True, "mask", True
    ),
}


@pytest.mark.parametrize("count", [1, 2, 5, 16, 64])
@pytest.mark.parametrize("name", LARGE)
def test_cpu_threads(name, count, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)  # the reference keeps its own
    with threads(1):
        check_recurrence(LARGE[name], "cpu", dtype=torch.float64)


@each_instruction_set_and_dtype
@pytest.mark.parametrize("name", ["chunks", "blocks", "one-step"])
def test_cpu_large(name, instruction_set, dtype):
    check_recurrence(LARGE[name], "cpu", dtype=dtype)


@each_instruction_set_and_dtype
def test_cpu_activations_over_their_whole_range(instruction_set, dtype):
    if dtype == torch.bfloat16:
        pytest.skip("it is computed in float32")
    sizes = torch.logspace(-30, 30, 4001, dtype=dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, torch.nan])]).unsqueeze(1)
    one, zero = torch.ones(1, 1, dtype=dtype), torch.zeros(1, 1, dtype=dtype)
    tolerance = {"rtol": 5 * torch.finfo(dtype).eps, "atol": 1e-37, "equal_nan": True}

    def step(cell, state, *weights):
        return run_op(ops.recurrence, x, *state, *[None] * 5, cell, len(x), 0.0, False, *weights)

    tanh = step("rnn_tanh", (None, None), one, zero)[1]
    torch.testing.assert_close(tanh, x.double().tanh().to(dtype), **tolerance)
    # With c = 1 and a closed input gate, an LSTM's new c is its forget gate.
    x = x[:-3]
    w_ih = torch.cat([zero, one, zero, zero])
    sigmoid = step("lstm", (None, torch.ones_like(x)), w_ih, 0 * w_ih)[2]
    torch.testing.assert_close(sigmoid, x.double().sigmoid().to(dtype), **tolerance)
