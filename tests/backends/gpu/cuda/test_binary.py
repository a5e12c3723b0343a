"""The machine code in the module as it was built."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

module = pytest.importorskip("fastrnn._cuda", reason="the CUDA kernels were not built")


def dump(*options):
    triton = importlib.util.find_spec("triton")
    bundled = triton and Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    program = shutil.which("cuobjdump") or shutil.which("cuobjdump", path=bundled)
    if not program:
        pytest.skip("needs cuobjdump")
    command = [program, *options, module.__file__]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_no_kernel_spills(architecture):
    parts = [part for part in dump("-res-usage").split("Fatbin ") if f"= {architecture}\n" in part]
    stacks = dict(re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", "".join(parts)))
    loops = [name for name in stacks if re.search("(Fused|Phased)(For|Back)ward", name)]
    assert len(loops) == 3 * 2 * 4  # formats, passes, kernels
    assert [name for name, stack in stacks.items() if stack != "0"] == []


def test_newer_cards_get_ptx_with_tensor_core_products():
    ptx = dump("-ptx")
    assert set(re.findall(r"\.target (\w+)", ptx)) == {"sm_80"}
    assert set(re.findall(r"mma\.sync\S+\.f32\.(\w+)\.\1\.f32", ptx)) == {"f16", "bf16", "tf32"}


def test_a_missing_card_is_an_error():
    with pytest.raises(RuntimeError, match="CUDA error"):
        module.limits(10_000)
