"""The child that checks and times the kernels, and its cache, on a pretend card."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fastrnn
from fastrnn.backends.gpu.autotune import cache, child, findings
from fastrnn.backends.gpu.autotune import sample as samples
from fastrnn.calls import Problem
from fastrnn.ops import log
from tests.support import ROOT
from tests.support.modules import INPUT, sample

SHORT = {"batches": (4,)}


def first_call(**options):
    return fastrnn.explain(fastrnn.GRU(INPUT, 8, **options), sample("GRU"))[0]


def program(text, *arguments):
    """Start another process on the pretend card."""
    start = "import torch, fastrnn; from tests.support.card import inherit; card = inherit()\n"
    command = [sys.executable, "-c", start + text, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


def output(process):
    printed, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return printed.strip()


def test_one_line_and_one_child_serve_a_whole_ragged_run_and_a_second_process(pretend, capsys):
    card = pretend()
    layer, state = fastrnn.LSTM(8, 16, 2, bidirectional=True), torch.get_rng_state()
    sizes = [(25, 64), (1, 64), (7, 33), (300, 2), (25, 1), (2, 700)]
    for _ in range(2):
        with log.record() as choices:
            for steps, batch in sizes:
                x, lengths = torch.zeros(steps, batch, 8), torch.arange(batch) % (steps + 1)
                layer.train()(x, lengths=lengths)[0].sum().backward()
                with torch.no_grad():
                    layer.eval()(x, lengths=lengths)
        assert {choice.backend for choice in choices} == {"cuda"}
        card.new_process()
    (line,) = capsys.readouterr().err.splitlines()
    assert "lstm(8, 16, 2) [float32, lengths] on pretend H100, once (at most" in line
    assert card.children == 1 and torch.equal(torch.get_rng_state(), state)
    # Nothing ran here but the calls themselves: three passes over two layers, with two launches in
    # each forward pass.
    assert len(card.events("launch", in_child=False)) == 2 * len(sizes) * 2 * 5


@pytest.mark.parametrize("fault", [None, "exclusive"])
def test_ranks_share_one_child(pretend, fault):
    card = pretend(fault=fault, **SHORT)
    text = (
        "print(flush=True); input(); print(fastrnn.explain(fastrnn.GRU(5, 8), torch.ones(3, 2, 5)))"
    )
    ranks = [program(text) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    (choice,) = set(map(output, ranks))
    assert ("torch (" if fault else "cuda (") in choice and card.children == 1


def test_threads_share_one_child_even_without_a_cache(pretend):
    card = pretend(**SHORT)
    Path(card.folder, "cache").write_text("a file where the folder should be")
    layer, x = fastrnn.GRU(INPUT, 8), sample("GRU")
    with ThreadPoolExecutor(4) as pool, log.record() as choices:
        list(pool.map(layer, [x] * 4))
    assert {choice.backend for choice in choices} == {"cuda"} and card.children == 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [("exclusive", "busy or unavailable"), ("cublas", "CUBLAS_STATUS"), ("full", "no memory")],
)
def test_the_machines_trouble_means_torch_after_one_child_and_is_forgotten(pretend, fault, words):
    card = pretend(fault=fault, triton="interpret", **SHORT)
    choice = first_call()
    assert choice.backend == "torch" and words in choice.reason
    assert card.children == 1 and not card.stored
    with fastrnn.backend("cuda"), pytest.raises(RuntimeError, match=f"cannot run.*{words}"):
        first_call()
    pretend(**SHORT)
    assert first_call().backend == "cuda"


def test_a_child_that_cannot_start(pretend, monkeypatch):
    card = pretend()
    monkeypatch.setattr(sys, "executable", str(Path(card.folder, "missing")))
    choice = first_call()
    assert choice.backend == "torch" and "could not start" in choice.reason and not card.stored


def test_a_child_that_is_too_slow_to_start_is_stopped(pretend, monkeypatch):
    card = pretend()
    monkeypatch.setattr(child, "PROGRAM", "import time; time.sleep(1000)")
    monkeypatch.setattr(child, "QUICK_SECONDS", 1)
    choice = first_call()
    assert choice.backend == "torch" and "did not reach" in choice.reason and not card.stored


def test_times_from_a_busy_card_are_not_stored(pretend):
    card = pretend(fault="busy", **SHORT)
    assert first_call().backend == "cuda"
    (stored,) = card.stored
    assert stored["binaries"] and not any(stored["times"].values())


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("wrong", "gradient of .* is off"),
        ("wrong when long", "gradient on a long call"),
        ("crash", "SIGSEGV"),
        ("crash when timed", "SIGSEGV"),
        ("raise", "too many resources"),
    ],
)
def test_a_faulty_kernel_is_dropped_for_good(pretend, fault, words):
    card = pretend(cuda="host" if "wrong" in fault else "stub", faulty={"block": fault}, **SHORT)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=f"dropped cuda block.*{words}"):
            assert first_call().kernel == "grid"
        card.new_process()
    assert card.children == 1 + ("wrong" not in fault)


def test_a_child_that_hangs_is_stopped_and_no_kernel_is_blamed(pretend, monkeypatch):
    card = pretend(faulty={"block": "hang"}, **SHORT)
    monkeypatch.setattr(child, "QUICK_SECONDS", 8)
    assert first_call().backend == "torch" and not card.stored


def test_a_launch_that_the_machine_refuses_costs_only_that_kernel_and_is_forgotten(pretend):
    card = pretend(faulty={"block": "refused"}, **SHORT)
    assert first_call().kernel == "grid"
    (stored,) = card.stored
    assert not (stored["faults"] or stored["times"])


def test_a_size_that_only_our_kernels_can_serve_is_checked_when_it_comes(pretend):
    card = pretend(batches=(1,))
    layer = fastrnn.LSTM(8, 256, zoneout=0.1).half()
    for batch in (1, 512, 512):  # the larger runs other binaries
        assert fastrnn.explain(layer, torch.zeros(2, batch, 8).half()).backends == {"cuda"}
    assert card.children == 2


def test_triton_is_tried_when_every_cuda_kernel_is_faulty(pretend):
    pretend(cuda="host", triton="interpret", faulty={"phased": "wrong"})
    with pytest.warns(RuntimeWarning, match="dropped cuda phased"):
        assert first_call(reset_after=False).backend == "triton"


def test_a_bad_call_raises_before_any_child(pretend):
    card = pretend()
    layer = fastrnn.GRU(INPUT, 8)
    layer.bias_hh_l0.data = torch.zeros(3)
    with pytest.raises(RuntimeError, match="bias_hh"):
        layer(sample("GRU"))
    assert not card.children


def test_the_check_can_be_skipped(pretend, monkeypatch):
    card = pretend()
    monkeypatch.setenv("FASTRNN_CHECK", "0")
    assert first_call().backend == "cuda" and not card.children


TRITON_RUN = """
from tests.ops.test_gpu_routes import warm_calls
layer, pool, head = fastrnn.LSTM(5, 8), fastrnn.AttentionPooling(8), fastrnn.ManhattanHead(8)
with fastrnn.ops.log.record() as choices:
    for steps, batch in (3, 2), (1, 1), (16, 16), (33, 7):
        x, odd = torch.ones(steps, batch, 5), torch.ones(batch * 8 + 1)[1:].view(1, batch, 8)
        for state in None, (odd, odd), (odd.clone().requires_grad_(), odd):
            for i in range(3):
                out, last = layer(x, state)
                (out, *last)[i].sum().backward()
            with torch.no_grad():
                layer(x, state)
        for i in range(2):
            pool(torch.ones(batch, steps, 8))[i].sum().backward()
        head(odd[0], odd[0].clone().requires_grad_()).sum().backward()
print(*{choice.backend for choice in choices}, *warm_calls(layer))
"""


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_triton_runs_only_binaries_that_the_child_compiled_and_checked(
    pretend, monkeypatch, architecture
):
    card = pretend(architecture=architecture, cuda=None, batches=(1, 16))
    card.triton = "compile"
    card.publish(monkeypatch)
    backend, *ours = output(program(TRITON_RUN)).split()
    assert backend == "triton" and card.children == 3
    assert card.events("compilation", in_child=True) and not card.events("compilation", False)
    assert set() < set(card.events("binary", False)) <= set(card.events("binary", True))
    assert int(ours[0]) + 4 <= 62 and int(ours[1]) + 8 <= 102  # Triton's launcher makes four


@pytest.mark.parametrize(
    ("fields", "words", "children"),
    [({"fault": "no-compiler"}, "C compiler", 1), ({"architecture": 75}, "capability 8.0", 0)],
)
def test_where_triton_cannot_serve(pretend, monkeypatch, fields, words, children):
    card = pretend(cuda=None, **fields)
    card.triton = "compile"
    card.publish(monkeypatch)
    choice = output(program("print(fastrnn.explain(fastrnn.GRU(5, 8), torch.ones(3, 2, 5)))"))
    assert "torch (" in choice and words in choice
    assert card.children == children and not card.stored and not card.events("compilation")


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:20], lambda b: b"\xff\0", lambda b: b"[]", lambda b: b.replace(b"1.0", b"0.1")],
)
def test_a_damaged_entry_is_as_good_as_absent(tmp_path, damage):
    file = tmp_path / "entry"
    cache.write(file, {"time": 1.0})
    assert cache.read(file) == {"time": 1.0}
    file.write_bytes(damage(file.read_bytes()))
    assert cache.read(file) is None


def test_writers_and_readers_at_once(tmp_path):
    def write_and_read(i):
        cache.write(tmp_path / "entry", [i] * 1000)
        return len(set(cache.read(tmp_path / "entry")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(200))) == {1}
    assert len(list(tmp_path.iterdir())) == 1


def problem(cell="lstm", hidden=20, dtype=torch.float32, form="padded", **fields):
    facts = torch.device("cpu"), dtype, dtype, False, form, 8, hidden, cell
    return Problem("recurrence", *facts, **{"width": hidden} | fields)


def test_an_entry_belongs_to_one_build_of_the_kernels(monkeypatch):
    before, read = cache.path(problem(), "cuda"), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda f: read(f) + b"#" * (f.name == "tile.py"))
    monkeypatch.setattr(cache, "_build", cache._build.__wrapped__)
    assert cache.path(problem(), "cuda").parent != before.parent


@pytest.mark.parametrize("hidden", [1, 768, 100_000])
def test_every_size_has_rungs_and_they_fit_in_memory(hidden):
    large = problem(hidden=hidden, layers=3, directions=2)
    rungs = findings.ladder(large)
    assert all(b * t <= 8 or b * t * hidden * 96 <= findings.MOST_BYTES for b, t in rungs)
    for size in ((1, 1), (100, 25), (10**6, 10**6)):
        assert set() < set(findings.around(large, *size)) <= set(rungs)


@pytest.mark.parametrize("dtype", list(samples.TOLERANCE), ids=str)
@pytest.mark.parametrize(
    "fields",
    [
        dict(cell="rnn_relu", hidden=30, form="packed", bias=False, layers=2),
        dict(width=9, projected=True, form="lengths", options=("layer_norm", "cell_states")),
        dict(cell="gru", directions=2, options=("resets", "zoneout", "recurrent_dropout")),
        dict(cell="cho_gru", form="step", options=("reset_after=False",)),
    ],
    ids=["relu", "norm", "masks", "step"],
)
def test_right_kernels_pass_the_check_on_a_sample_of_the_same_problem(
    fields, dtype, device, monkeypatch
):
    pytest.importorskip("triton")
    given = problem(dtype=dtype, **fields)._replace(device=torch.device(device))
    seen, route = set(), fastrnn.ops.dispatch.route

    def spy(x, call, stack=None):
        if x.dtype == dtype and call is not None:
            seen.add(Problem(*call.problem(stack))._replace(tf32=False, device=given.device))
        return route(x, call, stack)

    monkeypatch.setattr(fastrnn.ops.dispatch, "route", spy)
    monkeypatch.setattr(fastrnn.ops.forcing.thread, "name", "auto")
    monkeypatch.setattr(
        torch.cuda, "synchronize", torch.cuda.synchronize if device == "cuda" else int
    )
    steps = 1 if given.form == "step" else 3
    check = samples.Check(given, samples.module(given, given.layers), 4, steps)
    assert check.fault("triton") is None
    assert {p._replace(options=frozenset(p.options)) for p in seen} == {
        given._replace(options=frozenset(given.options))
    }


def test_the_package_works_without_triton():
    code = "import sys; sys.modules['triton'] = None; from fastrnn.cli.info import info; info()"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "triton back end  not available" in printed
