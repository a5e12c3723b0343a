import os
import sys

from scripts import check_gpu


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
    assert (tmp_path / "summary.txt").read_text().count("passed") == 3
