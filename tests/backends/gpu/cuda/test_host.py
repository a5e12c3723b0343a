"""The kernels' own source, run on the host against float64 under sanitizers."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.backends.gpu.cuda.host import build


@pytest.mark.parametrize(
    ("sanitizers", "library", "random_cases"),
    [("address,alignment", "asan", 10), ("thread", "tsan", 0)],
    ids=["address", "thread"],
)
def test_kernels_agree_with_float64(sanitizers, library, random_cases, host_binding, tmp_path):
    if not build.runtime(library):
        pytest.skip(f"g++ has no lib{library}")
    module = build.module(tmp_path, host_binding, sanitizers)
    environment = {
        **os.environ,
        "LD_PRELOAD": f"{build.runtime(library)} {build.runtime('stdc++')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "tests.backends.gpu.cuda.host.run", module, str(random_cases)]
    # Older sanitizers cannot place their shadow memory among widely randomised addresses.
    fixed = ["setarch", platform.machine(), "-R"]
    if shutil.which("setarch") and not subprocess.run([*fixed, "true"]).returncode:
        command = fixed + command
    done = subprocess.run(
        command, cwd=build.ROOT, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[:8000]
    assert done.stdout.endswith("all agree\n")
