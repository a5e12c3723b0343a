"""Users' cells on each back end, against autograd through the Python step in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastrnn
from fastrnn._torch_compat import unset_memory_as_nan
from fastrnn.cells.registry import CELLS
from tests.support import steps
from tests.support.kernels import (
    TOLERANCE,
    RecurrenceCase,
    check_recurrence,
    recurrence_cases,
)
from tests.support.modules import assert_all_close, floats, moved, trace
from tests.support.steps import in_float64, loop
from tests.support.targets import (
    CPU,
    TARGETS,
    Target,
    each_instruction_set_and_dtype,
    threads,
)

LIBRARY = [getattr(fastrnn.cells, name) for name in fastrnn.cells.__all__[1:]]
each_cell = pytest.mark.parametrize("cell", LIBRARY, ids=lambda cell: cell.name)
SERVING = [target for target in TARGETS if target.backend != "cuda"]
each_target = pytest.mark.parametrize("target", SERVING, ids=lambda target: target.backend)


@st.composite
def calls(draw, cells=steps.cells, size=70):
    def sometimes():
        return draw(st.integers(0, 2)) == 2

    cell, norm = draw(cells), sometimes()
    heads = draw(st.sampled_from([1, 1, 2, 3])) if cell.sizes.recurrent_gates else 1
    hidden = heads * draw(st.integers(8 if norm else 2, max(size // heads, 8)))
    options = dict(
        num_layers=1 + sometimes(),
        bias=not sometimes(),
        bidirectional=draw(st.booleans()),
        proj_size=hidden - heads if not getattr(cell, "reads_h", True) and sometimes() else 0,
        heads=heads,
        layer_norm=norm,
        zoneout=0.25 * sometimes(),
    )
    form = draw(st.sampled_from(["padded", "lengths", "packed"]))
    shape = draw(st.integers(1, 5)), draw(st.integers(1, 7)), draw(st.integers(3, 9))
    return cell, hidden, options, shape, form, norm or sometimes(), sometimes(), sometimes()


def compare(target, dtype, cell, hidden, options, shape, form, stateful, masked, resetting):
    torch.manual_seed(hidden)
    layer = fastrnn.Recurrent(cell, shape[2], hidden, device=target.device, dtype=dtype, **options)
    layer.eval()
    x, lead = torch.randn(shape), shape[:2]
    lengths = torch.randint(int(form == "packed"), shape[0] + 1, shape[1:2])
    real = torch.arange(shape[0])[:, None] < lengths if form != "padded" else torch.ones(lead) > 0
    flags = {"mask": torch.rand(lead) < 0.7} if masked else {}
    flags |= {"resets": torch.rand(lead) < 0.3} if resetting and not layer.layer_norm else {}
    real = real & flags.get("mask", True)
    inputs = [x.masked_fill(~real[..., None], torch.nan)]
    if stateful:  # one that the cell can reach
        with torch.no_grad():
            inputs.append(loop(in_float64(layer), cell, torch.randn(shape).double())[1])
            inputs[1] = tuple(state.float() for state in inputs[1])

    def ours(layer, x, hx=None):
        hx = hx[0] if hx is not None and len(hx) == 1 else hx
        given = {name: value.to(x.device) for name, value in flags.items()}
        if form != "packed":
            return layer(x, hx, lengths=lengths if form == "lengths" else None, **given)

        def pack(t):
            return pack_padded_sequence(t, lengths, enforce_sorted=False)

        out, state = layer(pack(x), hx, **{name: pack(value) for name, value in given.items()})
        return pad_packed_sequence(out, total_length=shape[0])[0], state

    def theirs(layer, x, hx=None):
        return loop(layer, cell, x, hx, real, flags.get("resets"))

    expected = trace(in_float64(layer), tuple(inputs), theirs)
    with unset_memory_as_nan(), target.serves():
        results = trace(layer, tuple(inputs), ours)
        with torch.no_grad():
            inferred = floats(ours(layer, *moved(tuple(inputs), next(layer.parameters()))))
    tolerance = TOLERANCE[dtype] * (10 if layer.layer_norm else 1)
    assert_all_close(results, expected, tolerance)
    assert_all_close(inferred, expected[: len(inferred)], tolerance)


@each_instruction_set_and_dtype
def test_cpu_random_steps(instruction_set, dtype):
    if dtype == torch.bfloat16:
        pytest.skip("rounding would cross the kinks; see test_16_bits")

    @settings(max_examples=60)
    @given(calls(size=150))
    def check(call):
        compare(CPU, dtype, *call)

    check()


@pytest.mark.parametrize(
    "target", [*SERVING[1:], Target("reference", "cpu")], ids=lambda target: target.backend
)
def test_random_steps(target):
    @settings(max_examples=25)
    @given(calls(size=40))
    def check(call):
        compare(target, torch.float32, *call)

    check()


@each_target
@each_cell
def test_the_librarys_cells(target, cell):
    @settings(max_examples=3 if target.interpreted else 20)
    @given(calls(st.just(cell), size=24))
    def check(call):
        compare(target, torch.float32, *call)

    check()


@each_target
def test_masks_and_the_other_states_at_each_step(target):
    """These exist only inside the operator, which is held against the reference."""

    @settings(max_examples=10 if target.interpreted else 100)
    @given(
        steps.cells.map(lambda cell: cell.program()).flatmap(
            lambda key: recurrence_cases(4, 18, 40, cell=key)
        )
    )
    def check(case):
        check_recurrence(case, *target)

    check()


@each_target
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["peephole_lstm", "mingru"])
def test_16_bits(target, dtype, name):
    key = getattr(fastrnn.cells, name).program()
    check_recurrence(RecurrenceCase(key, hidden=19, directions=2, form="lengths"), *target, dtype)


@pytest.mark.parametrize("count", [2, 5, 16])
@pytest.mark.parametrize("seed", range(4))
def test_cpu_threads(seed, count, monkeypatch):
    key = steps.random_cell(seed).program()
    extras = dict(resets=True, input_mask=True, zoneout="mask", layer_norm=seed == 3)
    case = RecurrenceCase(key, 9, 2 + 40 * (seed == 2), 300, 410, "lengths", **extras)
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    with threads(1):
        check_recurrence(case, "cpu", dtype=torch.float64)


def test_the_fewest_values_are_saved():
    keeps = {cell.name: CELLS[cell.program()].keeps for cell in LIBRARY}
    assert keeps == {"indrnn": 1, "ligru": 2, "mingru": 2, "peephole_lstm": 5, "slstm": 7}
