"""The Triton kernels compile for real cards, within their shared memory and without spills."""

import json
import os
import subprocess
import sys

import pytest
from packaging.version import Version

from tests.support import ROOT

triton = pytest.importorskip("triton")

EVERYWHERE = ["dprnn:resident", "pooling:tiled", "manhattan:tiled", "all_pairs:tiled"]
JOBS = {
    80: [
        *EVERYWHERE,
        "bsla:streamed",
        "denoise:held",
        "lstm-options:resident",
        "relu:stepwise",
        "every-operator:stepwise",
    ],
    90: [
        *EVERYWHERE,
        "sla:held",
        "bsla-float32:streamed",
        "bsla:wide",
        "bike:resident",
        "cho-options:held",
        *("slstm:resident", "peephole:streamed", "indrnn:resident"),
    ],
}


@pytest.mark.parametrize("architecture", JOBS)
def test_kernels_compile(architecture):
    jobs = JOBS[architecture]
    result = subprocess.run(
        [sys.executable, "-m", "tests.backends.gpu.triton.compiling", str(architecture), *jobs],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["job"] for kernel in kernels} == set(jobs)
    assert [kernel for kernel in kernels if kernel["shared"] > kernel["limit"]] == []
    assert [kernel for kernel in kernels if kernel["divisions"]] == []
    spilling = [kernel for kernel in kernels if kernel["stack"]]
    if spilling and Version(triton.__version__) < Version("3.9"):
        pytest.xfail(f"Triton before 3.9 spills a few registers: {spilling}")
    assert spilling == []
