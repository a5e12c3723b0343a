"""Checks that run both on a card and on the host build, each on a chosen kernel and split."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

import fastrnn
from fastrnn import ops
from fastrnn.calls import Call
from tests.support import kernels
from tests.support.forcing import only
from tests.support.kernels import PairCase, RecurrenceCase

TF32 = "tf32"
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16

_TINY = RecurrenceCase(steps=3, form="lengths", seed=1)
_OPTIONS = replace(_TINY, resets=True, input_mask=True, zoneout="mask", directions=2)
_LSTM = replace(_OPTIONS, cell_states=True)

# (kernel, dtype, case, what its split must have wherever the pass allows it)
RECURRENCES = [
    ("block", F16, replace(_LSTM, batch=5, hidden=13), {}),
    ("block", TF32, replace(_TINY, cell="gru", form="packed", hidden=70, steps=2, batch=2), {}),
    ("block", TF32, replace(_TINY, form="step", steps=1, hidden=81, batch=1), {}),
    ("block", BF16, replace(_TINY, cell="rnn_tanh", zoneout="mean", state=False), {}),
    ("block", F16, replace(_TINY, hidden=20, batch=6, directions=2), {}),
    ("linked", F16, replace(_TINY, hidden=20, batch=3), {"slices": 3}),
    ("linked", TF32, replace(_TINY, cell="gru", form="packed", hidden=12, directions=2), {}),
    ("linked", BF16, replace(_TINY, form="padded", hidden=16, batch=5, steps=4), {"groups": 2}),
    ("direct", F32, replace(_TINY, form="step", steps=1, hidden=13, batch=6), {}),
    ("direct", F16, RecurrenceCase("gru", steps=1, hidden=8, input_size=132, directions=2), {}),
    ("direct", BF16, RecurrenceCase("rnn_tanh", steps=1, state=False, bias=False), {}),
    ("grid", F32, replace(_LSTM, hidden=9), {"slices": 2, "parts": 2, "resident": True}),
    ("grid", F16, replace(_TINY, hidden=40, batch=18), {"slices": 4, "parts": 4, "vector": 4}),
    ("grid", BF16, replace(_OPTIONS, cell="gru", form="packed", hidden=12), {"vector": 4}),
    ("grid", TF32, replace(_TINY, cell="rnn_tanh", hidden=70), {"slices": 3, "parts": 1}),
    ("grid", F32, replace(_TINY, cell="rnn_relu", hidden=6, batch=7), {"rows": 1, "slices": 1}),
    ("grid", F16, replace(_TINY, hidden=96, batch=64, steps=2), {"rows": 64, "parts": 4}),
    ("grid", F16, replace(_TINY, cell="gru", hidden=132, batch=2, steps=2), {"slices": 1}),
    ("step", F32, replace(_LSTM, hidden=6, steps=2), {"slices": 2}),
    ("step", F16, replace(_TINY, cell="gru", form="step", steps=1, hidden=20), {"vector": 4}),
    ("phased", F32, replace(_LSTM, hidden=9, proj=5, layer_norm=True, steps=2), {"slices": 2}),
    ("phased", F32, replace(_OPTIONS, cell="cho_gru", hidden=9, layer_norm=True), {"slices": 1}),
    ("phased", F16, replace(_TINY, cell="cho_gru", form="packed", hidden=35), {"slices": 2}),
    ("phased", TF32, replace(_TINY, cell="gru", hidden=9, layer_norm=True), {"resident": False}),
    ("phased", F16, RecurrenceCase("rnn_tanh", steps=2, batch=1, hidden=390, layer_norm=True), {}),
    ("phased", BF16, replace(_TINY, hidden=18, proj=9, zoneout="mean", bias=False), {}),
]

PAIRS = [
    (F32, PairCase(batch=2, steps=35, dim=35, units=34, seed=2)),
    (F16, PairCase(dim=132, units=8, strided=True, seed=1)),
    (BF16, PairCase(ragged=False, sparse_grads=True)),
]


@contextmanager
def serving(name, dtype=F32, **wanted):
    """Give every call to one kernel, in its best split that has the wanted fields."""
    from fastrnn.backends.gpu.cuda import KERNELS, plan, recurrence

    (kernel,) = (kernel for kernel in KERNELS if kernel.name == name)

    def make_plan(algorithm, shape, limits, backward):
        fields = {key: value for key, value in wanted.items() if backward or key != "parts"}
        ways = plan.splits(algorithm, shape, limits._replace(blocks=4), backward)  # as on the host
        best = min(way for way in ways if way._replace(**fields) == way)
        return plan.lay_out(algorithm, shape, best, backward)

    with (
        only(kernel),
        mock.patch.object(recurrence, "_plan", recurrence._plan.__wrapped__),
        mock.patch.object(recurrence, "make_plan", make_plan if wanted else plan.make_plan),
        mock.patch("fastrnn.calls.recurrence.tf32_allowed", lambda switch: dtype == TF32),
        # TF32 has the ten bits of float16.
        mock.patch.dict(kernels.TOLERANCE, {F32: kernels.TOLERANCE[F16]} if dtype == TF32 else {}),
    ):
        yield F32 if dtype == TF32 else dtype


def check_recurrence(device, name, dtype, case, wanted):
    with serving(name, dtype, **wanted) as dtype:
        kernels.check_recurrence(case, "cuda", device, dtype)


def check_pair(device, dtype, case):
    with serving("pooling"):
        kernels.check_pooling(case, "cuda", device, dtype)
    with serving("manhattan"):
        kernels.check_manhattan(case, "cuda", device, dtype)


def check_lengths_out_of_range(device, name):
    """Those sequences come out as NaN, as in the reference, and the other one is untouched."""
    if name == "pooling":
        op, place, arguments = ops.pooling, 1, kernels.pooling_arguments(PairCase(ragged=False))
    else:
        case = RecurrenceCase(steps=2, cell_states=True)
        op, place, arguments = ops.recurrence, 3, kernels.recurrence_arguments(case)
    arguments = [a.to(device, F16) if torch.is_tensor(a) else a for a in arguments]
    arguments[place] = torch.tensor([-1, 1, 2**40], device=device)
    x = arguments[0].requires_grad_()
    with mock.patch.object(Call, "check_lengths"):  # which sees lengths on the host
        with fastrnn.backend("reference"):
            expected = kernels.run_op(op, *arguments)
        with serving(name), fastrnn.backend("cuda"):
            results = kernels.run_op(op, *arguments)
            results[0].sum().backward()
    for result, reference in zip(results, expected, strict=True):
        assert result.isnan().any()
        torch.testing.assert_close(result, reference, atol=1e-2, rtol=0, equal_nan=True)
    assert x.grad.select(0 if name == "pooling" else 1, 1).isfinite().all()
