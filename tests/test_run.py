"""`fastrnn run`."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

SERVED = """
import sys, torch, neighbour
layer = torch.nn.GRU(2, 3)
for _ in range(3):
    layer(torch.ones(4, 2))[0].sum().backward()
layer(torch.ones(4, 2).as_subclass(type("Tagged", (torch.Tensor,), {})))
print(__name__, *sys.argv[1:])
sys.exit(3)
"""
CURIOUS = """
import atexit, builtins, pickle, sys
class Mine: pass
atexit.register(lambda: print(len(pickle.dumps(Mine()))))
print(__file__, sys.path, "torch" in sys.modules, builtins.customised)
pickle.loads(b"")
"""
SPAWNING = """
import fastrnn, torch
def work(rank):
    torch.nn.GRU(2, 3)(torch.ones(4, 2))
if __name__ == "__main__":
    torch.multiprocessing.spawn(work)
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.customised = 1")
    (tmp_path / "neighbour.py").touch()
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{ROOT}"}

    def run(program, *arguments):
        (tmp_path / "program.py").write_text(program)
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize("start", ["program.py", "-m program"])
def test_it_serves_a_program_and_says_so(python, start):
    arguments = "--help", "-m", "--", "a b"
    status, out, errors = python(SERVED, "-m", "fastrnn", "run", *start.split(), *arguments)
    assert (status, out) == (3, "__main__ --help -m -- a b\n")
    assert errors.splitlines()[-2:] == [
        "fastrnn served 3 calls on its cpu kernels",
        "fastrnn declined 1 call, because a tensor is of a subclass",
    ]


def test_the_program_and_its_errors_are_as_under_python(python):
    assert python(CURIOUS, "-m", "fastrnn", "run", "program.py") == python(CURIOUS, "program.py")


def test_spawned_workers_are_served(python):
    assert python(SPAWNING, "-m", "fastrnn", "run", "program.py")[2].splitlines()[-2:] == [
        "fastrnn served 1 call on its cpu kernels",
        "fastrnn saw no recurrent layer run in the main process",
    ]
