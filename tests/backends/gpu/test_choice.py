"""The first-use check, the timed choice and their memory, on CPU tensors."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn import ops
from fastrnn.backends import gpu, log, selection
from fastrnn.backends.gpu import catalog, choice, memory, rival, sample, tensors, timing, trial
from fastrnn.calls import Manhattan, Pooling, Recurrence
from tests.backends.gpu import faulty
from tests.support import kernels
from tests.support.kernels import PairCase, RecurrenceCase

CPU = torch.device("cpu")
DESIGNS = {design.name: design for design in faulty.DESIGNS}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRNN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FASTRNN_CHECK", raising=False)
    monkeypatch.setattr(rival, "_answers", {})
    return tmp_path / "cache"


@pytest.fixture
def passing(monkeypatch):
    """Stands in for the child process, and passes every design."""
    spy = mock.Mock(side_effect=lambda folder, call, names, _: [trial.Verdict("")] * len(names))
    monkeypatch.setattr(trial, "_supervise", spy)
    return spy


@pytest.fixture
def races(monkeypatch):
    """Stands in for the clock: the later a candidate, the faster."""
    spy = mock.Mock(side_effect=lambda work, _: {name: 1 / (i + 1) for i, name in enumerate(work)})
    monkeypatch.setattr(timing, "race", spy)
    return spy


def chooser(monkeypatch, *designs, seconds=60):
    designs = [DESIGNS.get(design, design) for design in designs]
    monkeypatch.setattr(catalog, "load", lambda module: designs)
    return choice.Chooser({"triton": faulty.__name__}, careful=True, seconds=seconds)


def narrowed(args, dtype=torch.float32):
    return [a.to(dtype) if torch.is_tensor(a) and a.is_floating_point() else a for a in args]


def a_call(**options):
    return Recurrence(*narrowed(kernels.recurrence_arguments(RecurrenceCase(**options))))


def serve(chooser, call=None, forced=None):
    call = call or a_call()
    outputs = call.allocate(True)
    chosen = chooser.run("recurrence_forward", forced, call, outputs)
    torch.testing.assert_close(outputs[0], fastrnn.backends.reference.recurrence(call)[0])
    return chosen


def test_faulty_designs_are_dropped_in_a_child_and_remembered(monkeypatch):
    call = a_call(form="packed")
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning) as caught:
        chosen = serve(chooser(monkeypatch, *DESIGNS, seconds=10), call)
    assert torch.equal(torch.get_rng_state(), state)
    assert chosen.kernel == "right" and "triton slow" in chosen.reason
    signs = ["gradient of argument 13 is off", "crashed", "did not finish", "too many resources"]
    for warning, sign in zip(caught, signs, strict=True):
        assert sign in str(warning.message) and sign in chosen.reason
    monkeypatch.delattr(trial, "_supervise")
    monkeypatch.delattr(timing, "race")
    with pytest.warns(RuntimeWarning):
        assert serve(chooser(monkeypatch, *DESIGNS), call) == chosen


def test_a_check_that_cannot_start_passes_nothing_and_is_not_remembered(monkeypatch, cache):
    monkeypatch.setattr(sys, "executable", str(cache / "missing"))
    one = chooser(monkeypatch, "right")
    with pytest.warns(RuntimeWarning, match="could not start"):
        assert serve(one).backend == "reference"
    assert not list(cache.rglob("*.json"))
    with pytest.raises(RuntimeError, match="triton back end cannot run.*could not start"):
        serve(one, forced="triton")


def test_a_design_that_fails_to_launch_is_dropped(monkeypatch, passing):
    with pytest.warns(RuntimeWarning, match="too many resources"):
        assert serve(chooser(monkeypatch, "raising", "right")).kernel == "right"


@pytest.mark.parametrize("through_dispatcher", [False, True])
def test_with_no_design_the_reference_serves_both_passes(monkeypatch, through_dispatcher):
    args = narrowed(kernels.recurrence_arguments(RecurrenceCase(form="lengths", proj=3)))
    leaves = [a.requires_grad_() for a in args if torch.is_tensor(a) and a.is_floating_point()]
    with fastrnn.backend("reference"):
        expected = torch.autograd.grad(ops.recurrence(*args)[0].square().sum(), leaves)
    none = chooser(monkeypatch)

    def run(_, direction, call, *buffers):
        log.note(none.run(f"recurrence_{direction}", None, call, *buffers))

    monkeypatch.setattr(selection, "run", run)
    with log.record() as choices:
        if through_dispatcher:
            out = torch.ops.fastrnn.recurrence("auto", True, *args)[0]
        else:
            out = ops.recurrence(*args)[0]
        monkeypatch.setattr(catalog, "load", lambda module: [DESIGNS["raising"]])  # too late
        grads = torch.autograd.grad(out.square().sum(), leaves)
    assert [chosen.backend for chosen in choices] == ["reference"] * 2
    torch.testing.assert_close(grads, expected)


def test_ragged_training_has_few_shape_classes(monkeypatch, passing, races):
    one = chooser(monkeypatch, replace(DESIGNS["right"], name="first"), "right")
    assert {serve(one, a_call(steps=steps)).kernel for steps in range(9, 33)} == {"right"}
    assert (passing.call_count, races.call_count) == (1, 2)


def test_a_refusal_within_a_shape_class(monkeypatch, passing, races):
    picky = replace(DESIGNS["right"], name="even", refuses=lambda c: "odd" if c.steps % 2 else None)
    one = chooser(monkeypatch, "right", picky)
    assert [serve(one, a_call(steps=steps)).kernel for steps in (6, 7)] == ["even", "right"]


def test_deterministic_mode_takes_the_fixed_order(monkeypatch, passing, races):
    one = chooser(monkeypatch, replace(DESIGNS["right"], name="first"), "right")
    assert serve(one).kernel == "right"
    with kernels.nan_filled_buffers():
        assert serve(one).kernel == "first"
        assert gpu.prefers_torch((), torch.zeros(2, 3, 4), [], None, None) is None
    assert races.call_count == 1


def test_threads_share_one_check_and_one_timing(monkeypatch, passing, races):
    one, call = chooser(monkeypatch, "slow", "right"), a_call()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: serve(one, call), range(4)))) == 1
    assert (passing.call_count, races.call_count) == (1, 1)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:20], lambda b: b"\xff\0", lambda b: b"[]", lambda b: b.replace(b"1.0", b"0.1")],
)
def test_a_damaged_cache_is_rebuilt(monkeypatch, passing, races, cache, damage):
    designs = replace(DESIGNS["right"], name="first"), "right"
    chosen = serve(chooser(monkeypatch, *designs))
    for file in cache.rglob("*.json"):
        file.write_bytes(damage(file.read_bytes()))
    assert [serve(chooser(monkeypatch, *designs)) for _ in range(2)] == [chosen] * 2
    assert races.call_count == 2


def test_a_cache_that_cannot_be_written(monkeypatch, passing, cache):
    cache.write_text("a file where the folder should be")
    one = chooser(monkeypatch, "right")
    assert serve(one).kernel == serve(one).kernel == "right"
    assert passing.call_count == 1


def test_writers_and_readers_at_once(cache):
    def write_and_read(i):
        memory.remember(CPU, "key", [i] * 1000)
        return len(set(memory.recall(CPU, "key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(200))) == {1}
    assert len(list(cache.glob("*/*"))) == 1


def test_another_version_starts_afresh(monkeypatch):
    memory.remember(CPU, "key", 1)
    assert memory.recall(CPU, "key") == 1
    monkeypatch.setattr(memory, "_version", lambda: "other")
    assert memory.recall(CPU, "key") is None


@pytest.mark.parametrize("dtype", list(sample.TOLERANCE))
@pytest.mark.parametrize(
    "kind, case",
    [
        (Recurrence, RecurrenceCase(cell="rnn_relu", hidden=30, batch=16, form="packed")),
        (Recurrence, RecurrenceCase(layer_norm=True, hidden=20, proj=9, form="lengths")),
        (Recurrence, RecurrenceCase(cell="gru", form="step", resets=True, input_mask=True)),
        (Pooling, PairCase()),
        (Manhattan, PairCase()),
    ],
)
def test_real_kernels_pass_the_check(kind, case, dtype, device):
    like = kind(*narrowed(getattr(kernels, f"{kind.name}_arguments")(case), dtype))
    design = next(d for d in catalog.load(catalog.MODULES["triton"]) if d.op == kind.name)
    assert sample.disagreement(design, like, torch.device(device)) is None


@pytest.mark.parametrize("torch_wins", [False, True])
def test_torch_as_a_candidate_leaves_no_trace(monkeypatch, torch_wins):
    layer, x = fastrnn.GRU(3, 4), torch.randn(5, 2, 3)
    race = timing.race
    times = {"fastrnn": 2.0, "torch": 1.0 if torch_wins else 3.0}
    monkeypatch.setattr(timing, "race", lambda work, device: race(work, device) and times)
    reasons = []

    def dropped():
        with fastrnn.backend("reference"):
            return layer(torch.dropout(x, 0.5, True))[0]

    def model(weight):
        reasons.append(gpu.prefers_torch(("gru",), x, list(layer.parameters()), dropped, dropped))
        return weight.sin().sum()

    state, weight = torch.get_rng_state(), torch.ones(2, requires_grad=True)
    with log.record() as choices:
        checkpoint(model, weight, use_reentrant=False).backward()
    assert not choices and torch.equal(torch.get_rng_state(), state)
    assert layer.weight_hh_l0.grad is None
    rival._answers.clear()
    reasons.append(gpu.prefers_torch(("gru",), torch.zeros(7, 2, 3), [weight], None, None))
    assert len(set(reasons)) == 1 and (reasons[0] is not None) == torch_wins


def test_tf32_follows_the_cudnn_switch(monkeypatch):
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
        assert tensors.rnn_tf32() == allowed and not tensors.matmul_tf32()


def test_the_package_imports_without_triton():
    code = (
        "import sys; sys.modules['triton'] = None; from fastrnn.backends import gpu;"
        "print(gpu.status()['triton'])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.startswith("not available"), result.stderr
