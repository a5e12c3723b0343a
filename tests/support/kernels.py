"""Compares an op's values and gradients, on one back end, with the reference in float64."""

from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st

import fastrnn
from fastrnn import ops
from fastrnn._torch_compat import unset_memory_as_nan
from fastrnn.calls import Recurrence
from fastrnn.calls.stack import SLOTS
from fastrnn.cells.registry import BUILT_IN, CELLS
from fastrnn.ops import log

# The largest error allowed, as a share of a tensor's largest value (or of 1, if that is smaller).
# Each is about three times the largest that these tests measure: 3e-15, 3e-6, 1.6e-3 and 5.7e-3.
TOLERANCE = {torch.float64: 1e-14, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 1.5e-2}
if torch.cuda.is_available():
    TOLERANCE[torch.float32] = 3e-5  # unmeasured: tensor cores truncate their sums


def tolerance(dtype, backend, device):
    if (dtype, backend, device) == (torch.bfloat16, "triton", "cpu"):
        return 4e-2  # the interpreter truncates where a card rounds, and measures 2e-2
    return TOLERANCE[dtype]


@dataclass(frozen=True)
class RecurrenceCase:
    cell: str = "lstm"
    steps: int = 4
    batch: int = 3
    input_size: int = 5
    hidden: int = 7
    form: str = "padded"  # or "lengths", "packed", "step"
    directions: int = 1
    bias: bool = True
    state: bool = True
    proj: int = 0
    layer_norm: bool = False
    resets: bool = False
    input_mask: bool = False
    zoneout: str = "off"  # or "mask", "mean"
    cell_states: bool = False
    strided: bool = False
    sparse_grads: bool = False  # leave some gradients unwanted, and some outputs unused
    seed: int = 0


@dataclass(frozen=True)
class PairCase:
    """For pooling and for the Manhattan head."""

    batch: int = 3
    steps: int = 5
    dim: int = 7
    units: int = 6
    ragged: bool = True  # for the head: aligned rather than pooled
    strided: bool = False
    sparse_grads: bool = False
    seed: int = 0


@st.composite
def recurrence_cases(draw, steps=7, batch=21, size=70, options=True, cell=None):
    def sometimes():
        return options and draw(st.integers(0, 2)) == 2

    cell = cell or draw(st.sampled_from(list(BUILT_IN) if options else ["lstm", "gru"]))
    form = draw(st.sampled_from(["padded", "lengths", "packed", "step"]))
    layer_norm = sometimes()
    # The norm of very few units is too ill-conditioned to compare across precisions.
    hidden = draw(st.integers(8 if layer_norm else 1, size))
    cell_state, projects = CELLS[cell].extra_states > 0, CELLS[cell].projects
    return RecurrenceCase(
        cell=cell,
        steps=1 if form == "step" else draw(st.integers(1, steps)),
        batch=draw(st.integers(1, batch)),
        input_size=draw(st.integers(3 if layer_norm else 1, size)),
        hidden=hidden,
        form=form,
        directions=1 if form == "step" else draw(st.integers(1, 2)),
        bias=draw(st.integers(0, 3)) < 3,
        state=draw(st.booleans()) or layer_norm,
        proj=draw(st.integers(hidden // 2, hidden)) if projects and draw(st.booleans()) else 0,
        layer_norm=layer_norm,
        resets=sometimes(),
        input_mask=sometimes(),
        zoneout=draw(st.sampled_from(["mask", "mean"])) if sometimes() else "off",
        cell_states=cell_state and form != "step" and sometimes(),
        strided=draw(st.booleans()),
        sparse_grads=draw(st.booleans()),
        seed=draw(st.integers(0, 2**16)),
    )


def pair_cases(steps=40, batch=9, size=70):
    return st.builds(
        PairCase,
        batch=st.integers(1, batch),
        steps=st.integers(1, steps),
        dim=st.integers(1, size),
        units=st.integers(1, size),
        ragged=st.booleans(),
        strided=st.booleans(),
        sparse_grads=st.booleans(),
        seed=st.integers(0, 2**16),
    )


def recurrence_arguments(case):
    """The op's arguments, in float64 on the CPU, with NaN in the input's padding."""
    torch.manual_seed(case.seed)
    cell, batch, hidden = CELLS[case.cell], case.batch, case.hidden
    width, rows = case.proj or hidden, cell.gates * hidden
    lengths = batch_sizes = None
    lead = (batch,) if case.form == "step" else (case.steps, batch)
    if case.form == "packed":
        ends = torch.randint(1, case.steps + 1, (batch,))
        batch_sizes = (torch.arange(ends.max()).unsqueeze(1) < ends).sum(1)
        lead = (int(ends.sum()),)
    x = _normal(*lead, case.input_size)
    if case.form == "lengths":
        lengths = torch.randint(0, case.steps + 1, (batch,))
        x[torch.arange(case.steps).unsqueeze(1) >= lengths] = float("nan")
    states = (batch,) if case.form == "step" else (case.directions, batch)
    norm, norm_c = case.layer_norm, case.layer_norm and cell.norms_state
    recurrent = cell.recurrent_gates * hidden
    both, per_unit = (rows, recurrent), hidden * (norm_c or cell.vectors)
    weights = []
    for _ in range(case.directions):
        weights += [
            _normal(rows, case.input_size) / case.input_size**0.5,
            _normal(recurrent, width) * 0.7 / width**0.5,
            *(_normal(n) * 0.3 if case.bias and n else None for n in both),
            _normal(width, hidden) / hidden**0.5 if case.proj else None,
            *(0.7 + 0.1 * _normal(n) if norm and n else None for n in both),
            0.7 + 0.1 * _normal(per_unit) if per_unit else None,
            _normal(hidden) * 0.3 if norm_c and case.bias else None,
        ]
    zones = case.directions, *lead, width + hidden * cell.extra_states
    return [
        x,
        _normal(*states, width) if case.state else None,
        _normal(*states, hidden * cell.extra_states) if case.state and cell.extra_states else None,
        lengths,
        batch_sizes,
        torch.rand(lead) < 0.3 if case.resets else None,
        (torch.rand(case.directions, batch, width) < 0.8).double() * 1.25
        if case.input_mask
        else None,
        torch.rand(zones) < 0.3 if case.zoneout == "mask" else None,
        case.cell,
        batch,
        0.0 if case.zoneout == "off" else 0.3,
        case.cell_states,
        *weights,
    ]


def pooling_arguments(case):
    torch.manual_seed(case.seed)
    x, lengths = _normal(case.batch, case.steps, case.dim), None
    if case.ragged:
        lengths = torch.randint(0, case.steps + 1, (case.batch,))
        x[torch.arange(case.steps) >= lengths.unsqueeze(1)] = float("nan")
    weight = _normal(case.units, case.dim) / case.dim**0.5
    vector = _normal(case.units) * 2 / case.units**0.5
    shift = _normal(case.batch, case.units) if case.seed % 2 else _normal(case.units)
    return [x, lengths, weight, shift, vector]


def manhattan_arguments(case):
    torch.manual_seed(case.seed)
    shape = (case.batch, case.steps, case.dim) if case.ragged else (case.batch, case.dim)
    x, y = (_normal(*shape) / (case.steps if case.ragged else 1) for _ in range(2))
    y = y.where(torch.rand(shape) < 0.8, x)
    return [*((x - y, None) if case.dim % 2 else (x, y)), _normal(case.dim), _normal()]


def all_pairs_arguments(case):
    """With `ragged`, some values are too large to take the exponential of."""
    torch.manual_seed(case.seed)
    x, y = _normal(case.batch, case.dim), _normal(case.steps, case.dim)
    if case.ragged:
        x[-1:, 0], y[-1, 0] = 200, 201
    if case.batch:
        y[0] = y[0].where(torch.rand(case.dim) < 0.8, x[0])
    return [x, y, _normal(case.dim), _normal()]


def run_op(op, *arguments):
    return op.run(op.kind.of(*arguments))


def check_recurrence(case, backend, device="cpu", dtype=torch.float32):
    # Rounding near the kink of a ReLU flips whole gradients, so in 16 bits units keep to a side.
    sided = case.cell == "rnn_relu" and dtype.itemsize == 2
    arguments = recurrence_arguments(replace(case, bias=case.bias or sided))
    for first in range(Recurrence.first_weight, len(arguments), SLOTS) if sided else ():
        arguments[first + 1] *= 0.05
        arguments[first + 2] += 8 * (-1) ** torch.arange(case.hidden)
    check(ops.recurrence, arguments, case, backend, device, dtype, constant=[6])


def check_pooling(case, backend, device="cpu", dtype=torch.float32):
    check(ops.pooling, pooling_arguments(case), case, backend, device, dtype)


def check_manhattan(case, backend, device="cpu", dtype=torch.float32):
    check(ops.manhattan, manhattan_arguments(case), case, backend, device, dtype)


def check_all_pairs(case, backend, device="cpu", dtype=torch.float32):
    check(ops.all_pairs, all_pairs_arguments(case), case, backend, device, dtype)


def check(op, arguments, case, backend, device, dtype, constant=()):
    floats = [i for i, a in enumerate(arguments) if torch.is_tensor(a) and a.is_floating_point()]
    wanted = [i for i in floats if i not in constant]
    if case.sparse_grads:
        wanted = [i for i in wanted if torch.rand(()) < 0.6] or wanted[:1]
    ours, exact = list(arguments), list(arguments)
    for i, argument in enumerate(arguments):
        if i in floats:  # both sides start from the same rounded values
            ours[i] = _laid_out(argument.to(device, dtype), case).requires_grad_(i in wanted)
            exact[i] = argument.to(dtype).double().requires_grad_(i in wanted)
        elif torch.is_tensor(argument) and argument.dtype == torch.bool:
            ours[i] = argument.to(device)

    with fastrnn.backend("reference"):
        expected = run_op(op, *exact)
    used = [i for i, output in enumerate(expected) if output is not None]
    if case.sparse_grads:
        used = [i for i in used if torch.rand(()) < 0.6] or used[:1]
    seeds = [torch.randn_like(expected[i]).to(dtype) for i in used]
    loss = sum((expected[i] * seed).sum() for i, seed in zip(used, seeds, strict=True))
    unused = sum(exact[i].nan_to_num().sum() * 0 for i in wanted)
    expected_grads = torch.autograd.grad(loss + unused, [exact[i] for i in wanted])

    with unset_memory_as_nan(), log.record() as choices, fastrnn.backend(backend):
        outputs = run_op(op, *ours)
        seeds = [_laid_out(seed.to(device), case) for seed in seeds]
        grads = torch.autograd.grad([outputs[i] for i in used], [ours[i] for i in wanted], seeds)
        with torch.no_grad():
            inferred = run_op(op, *ours)
    assert [choice.backend for choice in choices] == [backend] * 3
    for kind, places, results, references in (
        ("output", range(len(expected)), outputs, expected),
        ("inferred output", range(len(expected)), inferred, expected),
        ("gradient of argument", wanted, grads, expected_grads),
    ):
        for place, result, reference in zip(places, results, references, strict=True):
            assert (result is None) == (reference is None)
            if reference is not None:
                assert result.dtype == dtype
                assert_close(
                    result, reference, tolerance(dtype, backend, device), f"{kind} {place}"
                )


def assert_close(result, reference, tolerance, name="result"):
    assert result.shape == reference.shape, name
    if reference.numel():
        error = (result.detach().cpu().double() - reference.detach().cpu()).abs().max()
        allowed = tolerance * max(1.0, reference.abs().max().item())
        assert error <= allowed, f"{name} is off by {error:.3g}; {allowed:.3g} is allowed"


def _normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def _laid_out(tensor, case):
    if not case.strided or tensor.dim() < 2:
        return tensor.clone()
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)
