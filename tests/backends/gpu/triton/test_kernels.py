"""What is particular to the Triton kernels. On a card they run there, else in the interpreter."""

import inspect
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import fastrnn
from fastrnn import ops
from fastrnn.backends.gpu import recurrence as driver
from fastrnn.calls import Pooling, Problem, Recurrence
from tests.support import kernels
from tests.support.forcing import only
from tests.support.kernels import PairCase, RecurrenceCase, check_recurrence, run_op

pytest.importorskip("triton")

import triton.language as tl  # noqa: E402, F401  (the interpreter looks for it in `start`'s module)
from triton.runtime import interpreter  # noqa: E402

from fastrnn.backends.gpu.triton import launch, plan, pooling, recurrence, tilings  # noqa: E402

interpreted = pytest.mark.skipif(not launch.INTERPRETED, reason="drives the interpreter")

OPTIONS = dict(resets=True, input_mask=True, zoneout="mask", directions=2, steps=3, hidden=19)
HARD_CASES = [
    RecurrenceCase(form="lengths", layer_norm=True, proj=17, cell_states=True, **OPTIONS),
    RecurrenceCase(cell="cho_gru", form="packed", layer_norm=True, **OPTIONS),
    RecurrenceCase(cell="gru", form="lengths", batch=18, state=False, **OPTIONS),
    RecurrenceCase(fastrnn.cells.peephole_lstm.program(), form="packed", proj=17, **OPTIONS),
]


def small_card(processors, shared_bytes):
    return launch.INTERPRETER._replace(processors=processors, shared_bytes=shared_bytes)


def split(hold):
    """A kernel with the smallest tiles, so that tiny layers have several slices and chunks."""
    return recurrence.kernel(lambda shape: plan.Tiling(16, 16, 2, 16, hold, False))


@pytest.fixture
def concurrent_programs(monkeypatch):
    """Give each program a thread in the interpreter, so that barriers work as on a card."""
    builder, local = interpreter.interpreter_builder, threading.local()
    where = property(lambda _: local.index, lambda _, index: setattr(local, "index", index))
    monkeypatch.setattr(type(builder), "grid_idx", where, raising=False)
    monkeypatch.setattr(recurrence, "_runnable", lambda tiling, shape: tiling)
    launch_grid, threads, errors = interpreter.GridExecutor.__call__, [], []

    def run(executor, *args, **kwargs):
        body = executor.fn

        def program(index, arguments):
            local.index = index
            try:
                with np.errstate(all="ignore"):
                    body(**arguments)
            except Exception as error:
                errors.append(error)

        def start(**arguments):
            threads.append(threading.Thread(target=program, args=(local.index, arguments)))
            if len(threads) == executor.grid[0]:
                [thread.start() for thread in threads]
                [thread.join() for thread in threads]
                threads.clear()

        start.__signature__ = inspect.signature(body)
        executor.fn = start
        launch_grid(executor, *args, **kwargs)
        assert not errors

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run)


@interpreted
@pytest.mark.parametrize("name", ["resident", "held", "streamed", "stepwise"])
@settings(max_examples=5)
@given(case=kernels.recurrence_cases(steps=3, batch=18, size=24))
def test_each_kernel(name, case):
    if name == "held":  # it refuses layers of one slice
        case = replace(case, hidden=case.hidden + 16)
    with only(recurrence.kernel(getattr(tilings, name))):
        check_recurrence(case, "triton")


@interpreted
@pytest.mark.parametrize("rule", [tilings.streamed, tilings.wide])
def test_the_largest_tiles(rule):
    on_a_small_card = recurrence.kernel(lambda p: rule(p._replace(card=small_card(3, 1 << 16))))
    with only(on_a_small_card):
        check_recurrence(RecurrenceCase("gru", steps=2, batch=35, hidden=67), "triton")


@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: case.cell[:12])
def test_split_units(case, device):
    with only(split(hold=False)):
        check_recurrence(case, "triton", device)


@interpreted
@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: case.cell[:12])
def test_barriers_between_concurrent_programs(case, concurrent_programs, monkeypatch):
    # Four processors take two groups at a time, so the larger batch needs two waves.
    monkeypatch.setattr(launch, "INTERPRETER", launch.INTERPRETER._replace(processors=4))
    with only(split(hold=True)):
        check_recurrence(case, "triton", dtype=torch.float32)


@interpreted
def test_a_barrier_that_is_never_met_gives_nan_and_no_hang(monkeypatch):
    monkeypatch.setattr(recurrence, "_runnable", lambda tiling, shape: tiling)
    monkeypatch.setattr(recurrence, "_make_plan", plan.Plan)
    monkeypatch.setattr(plan.Plan, "spins", 5)
    with only(split(hold=False)), fastrnn.backend("triton"):
        out, (h, _) = fastrnn.LSTM(3, 20)(torch.randn(2, 1, 3))
    assert out.isnan().all() and h.isnan().all()


@pytest.mark.parametrize("kernel", [recurrence.KERNELS[0], split(hold=False)], ids=["one", "split"])
def test_lengths_out_of_range_spoil_only_their_rows(kernel, device):
    case = RecurrenceCase(steps=2, batch=4, hidden=17, directions=2, cell_states=True)
    args = on(device, kernels.recurrence_arguments(case))
    args[3] = torch.tensor([2, 2**32 + 1, -1, 1], device=device)
    call = Recurrence.of(*args)
    outputs = call.allocate(False)
    kernel.forward(call, outputs)
    for output, expected in zip(outputs, fastrnn.backends.reference.recurrence(call), strict=False):
        assert output[:, 1:3].isnan().all()
        kernels.assert_close(output[:, ::3], expected[:, ::3], kernels.TOLERANCE[torch.float32])


def test_pooling_lengths_out_of_range_spoil_only_their_rows(device):
    args = on(device, kernels.pooling_arguments(PairCase(batch=4, ragged=False)))
    args[1] = torch.tensor([5, 2**32 + 1, -1, 1], device=device)
    call = Pooling(*args)
    outputs = call.allocate(False)
    pooling.KERNEL.forward(call, outputs)
    for output, expected in zip(outputs, fastrnn.backends.reference.pooling(call), strict=False):
        assert output[1:3].isnan().all()
        kernels.assert_close(output[::3], expected[::3], kernels.TOLERANCE[torch.float32])


def on(device, args):
    return [a.float().to(device) if torch.is_tensor(a) else a for a in args]


def test_pooling_and_head_over_several_tiles(device):
    kernels.check_pooling(PairCase(batch=2, steps=150, dim=140, units=131), "triton", device)
    kernels.check_manhattan(PairCase(batch=2, steps=19, dim=300), "triton", device)
    kernels.check_manhattan(PairCase(batch=2, dim=2100, ragged=False), "triton", device)


@pytest.mark.parametrize("case", HARD_CASES, ids=lambda case: case.cell[:12])
def test_gemms_on_the_real_rows_only(case, device):
    case = replace(case, form="lengths", steps=4, batch=6, input_size=driver.GATHER_WIDTH)
    assert driver.Scan(Recurrence.of(*kernels.recurrence_arguments(case))).real is not None
    check_recurrence(case, "triton", device)


@pytest.mark.parametrize("cell", ["lstm", "cho_gru"])
def test_float32_weights_beside_16_bit_input_under_autocast(cell, device):
    exact = on(device, kernels.recurrence_arguments(RecurrenceCase(cell=cell, directions=2)))
    exact[13 + 9 + 1] = None  # a bias in one direction only
    mixed = [a.half() if i < 3 and a is not None else a for i, a in enumerate(exact)]
    leaves = [a.requires_grad_() for a in exact[12:] if a is not None]
    grads = []
    for backend, args in (("triton", mixed), ("reference", exact)):
        with fastrnn.backend(backend), torch.autocast(device, torch.bfloat16):
            out = run_op(ops.recurrence, *args)[0]
            if backend == "triton":
                grads.append(torch.autograd.grad(out.square().sum(), leaves))
    grads.append(torch.autograd.grad(out.square().sum(), leaves))
    for grad, expected in zip(*grads, strict=True):
        kernels.assert_close(grad, expected, kernels.TOLERANCE[torch.float16])


@pytest.mark.parametrize("hidden", [1, 17, 128, 768, 5000, 100_000])
@pytest.mark.parametrize("batch", [1, 128, 1 << 16])
def test_programs_that_wait_for_each_other_fit_on_the_card(hidden, batch):
    layer = Problem("recurrence", None, torch.half, None, False, "", 1, hidden, "lstm", hidden, 2)
    shape = tilings.Shape(layer, batch, small_card(20, 101376))
    found = [t for rule in tilings.RULES if isinstance(t := rule(shape), plan.Tiling)]
    assert found and all(t.stepwise or launch.cdiv(hidden, t.units) <= 20 for t in found)
