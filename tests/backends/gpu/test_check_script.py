import os
import subprocess
import sys

import pytest

from scripts import check_gpu
from tests.support import ROOT


def test_it_goes_on_past_failures_and_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(check_gpu, "GRACE_SECONDS", 0.2)
    commands = {
        "missing": [str(tmp_path / "missing")],
        "failing": ["false"],
        "hanging": ["sleep", "1000"],
        "fine": ["echo", "hello"],
    }
    results = check_gpu.run(commands, dict(os.environ), tmp_path, 2)
    assert results.pop("missing").startswith("not run")
    assert list(results.values()) == ["failed with status 1", "ran out of time", "passed"]
    assert (tmp_path / "fine.log").read_text() == "hello\n"


def test_a_failed_part_fails_the_command_after_all_have_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", "--out", str(tmp_path)])
    monkeypatch.setattr(check_gpu, "card", lambda: "a card")
    monkeypatch.setattr(
        check_gpu, "commands", lambda part, out: {part: ["false" if part == "build" else "true"]}
    )
    assert check_gpu.main() == 1
    assert (tmp_path / "summary.txt").read_text().count("passed") == 5


@pytest.mark.parametrize("part", ["values", "default", "ratios", "sanitizer"])
def test_its_commands_select_tests_and_none_of_tritons(part, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which turns benchmarks off
    pytest.importorskip("fastrnn._cuda")
    name, command = next(iter(check_gpu.commands(part, tmp_path).items()))
    command = [*command[command.index(sys.executable) :], "--collect-only"]
    listed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "::test_" in listed and "triton" not in listed, name


def test_the_compilations_of_its_triton_part(monkeypatch):
    """docs/gpu.md has these counts, with the time that they take."""
    launch = pytest.importorskip("fastrnn.backends.gpu.triton.launch")
    from tests.backends.gpu import test_card
    from tests.support.card import CARDS, PretendCard

    monkeypatch.setattr(launch, "target", lambda device: CARDS[90])
    counts = {
        kernel.name: 3
        * sum(not test_card.refusal(kernel, *case) for case in test_card.CASES.values())
        for kernel in test_card.SCANS
        if kernel.backend == "triton"
    }
    PretendCard.new_process()
    assert {*counts, "tiled"} == set(check_gpu.TRITON_KERNELS)
    assert 0 < min(counts.values()) <= max(counts.values()) <= 18
