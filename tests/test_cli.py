"""`fastrnn info` and `fastrnn bench`, and what the bare package imports."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

from fastrnn.backends import native
from fastrnn.cli import app, main


def test_info():
    output = CliRunner().invoke(app, ["info"], catch_exceptions=False).output
    facts = {line[:16].strip(): line[17:] for line in output.splitlines()}
    assert facts["instruction set"].startswith(native.load("cpu").instruction_set())
    assert facts["cpu back end"].startswith("built, loads")
    assert facts.keys() >= {"torch", "GPU", "cuda back end", "triton back end"}


@pytest.mark.parametrize(
    "options", ["--cell GRU --shortest 2 --bidirectional", "--infer --steps 1", "--freeze int8"]
)
def test_bench(options):
    command = f"bench --input 3 --hidden 5 --steps 4 --device cpu --seconds 0 {options}"
    output = CliRunner().invoke(app, command.split(), catch_exceptions=False).output
    assert output.startswith("fastrnn") and output.endswith("on cpu; served by: cpu\n")


def test_a_bad_option_gets_one_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fastrnn", "bench", "--steps", "3", "--shortest", "4"])
    with pytest.raises(SystemExit, match="^error: --shortest 4 is more than --steps 3$"):
        main()


def test_the_bare_package_imports_nothing_heavy():
    program = (
        "import sys, torch, fastrnn, fastrnn.cli;"
        "fastrnn.LSTM(2, 3)(torch.ones(4, 2))[0].sum().backward();"
        "print(*{'transformers', 'pandas', 'triton', 'torch._dynamo'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", program]).strip()
