"""Each hardware primitive against plain arithmetic, on a card and in the host build."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.backends.gpu.cuda.host import build

SOURCE = Path(__file__).with_name("primitives.cu")
NAMES = ["mma_f16", "mma_bf16", "mma_tf32", "conversions", "activations", "reductions", "barrier"]


def nvcc(architecture):
    includes = [f"-I{build.CSRC}", f"-I{build.CSRC / 'cuda' / 'device'}"]
    return ["nvcc", "-std=c++17", f"-arch=sm_{architecture}", *includes]


@pytest.fixture(scope="module", params=["host", pytest.param("card", marks=pytest.mark.card)])
def program(request, tmp_path_factory):
    if request.param == "host":
        command = [*build.COMPILE, "-DFASTRNN_IMPATIENT", "-x", "c++"]
    else:
        major, minor = torch.cuda.get_device_capability()
        if major < 8 or torch.version.hip:
            pytest.skip("needs compute capability 8.0")
        command = nvcc(f"{major}{minor}")
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    path = tmp_path_factory.mktemp(request.param) / "primitives"
    subprocess.run([*command, SOURCE, "-o", path], check=True)
    return path


@pytest.mark.parametrize("name", NAMES)
def test_primitive(program, name):
    done = subprocess.run([program, name], capture_output=True, text=True, timeout=120)
    assert done.stdout == "0 wrong\n", done.stderr


def test_a_barrier_that_is_never_met_fails(program):
    done = subprocess.run([program, "abandoned"], capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "fastrnn: CUDA error" in done.stderr


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_checks_compile_for_a_card(tmp_path):
    command = [*nvcc(80), "-Werror=all-warnings", "-cubin", SOURCE, "-o", tmp_path / "cubin"]
    assert subprocess.run(command).returncode == 0
