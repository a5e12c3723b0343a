"""The machine code in the module as it was built."""

import re
import subprocess

import pytest

from tests.support import sass

module = pytest.importorskip("fastrnn._cuda", reason="the CUDA kernels were not built")
pytest.importorskip("triton", reason="needs its cuobjdump")


@pytest.fixture(scope="module", params=["sm_80", "sm_90a"])
def scans(request):
    kernels = sass.kernels(module.__file__, request.param)
    scans = {name: code for name, code in kernels.items() if re.search("Fused|Phased", name)}
    assert len(scans) == 3 * 2 * 8  # formats, passes, kernels
    return scans


def test_no_product_waits_for_a_load_that_it_has_just_issued(scans):
    for name, code in scans.items():
        assert set(map(sass.exposed_waits, sass.innermost(sass.loops(code)))) == {0}, name


def test_no_time_loop_divides(scans):
    for name, code in scans.items():
        # A group's loop over its tiles also holds what is done once for each.
        loops = [body for body in sass.loops(code) if not sass.count(body, "ATOM")]
        assert loops and not any(sass.count(body, sass.DIVISION) for body in loops), name


def test_the_first_load_follows_the_barrier_and_nothing_there_empties_l1(scans):
    for name, code in scans.items():
        if "Held" not in name:
            assert sass.barrier_to_load(code) < 30, name
        loops = [body for body in sass.loops(code) if not sass.count(body, "ATOM")]
        assert not sass.count(loops[0], "CCTL"), name


def test_a_plain_small_lstm_has_a_short_time_loop():
    for name, code in sass.kernels(module.__file__, "sm_90a").items():
        if "false>,PlainForm<Lstm>" in name:
            assert len(sass.loops(code)[0]) <= (401 if "Forward" in name else 355), name


def test_each_architecture_is_there_and_no_kernel_spills():
    parts = sass.cuobjdump("-res-usage", module.__file__).split("Fatbin ")
    built = {name for part in parts for name in re.findall(r"arch = (sm_\w+)", part)}
    offered = subprocess.run("nvcc --list-gpu-code", shell=True, capture_output=True, text=True)
    assert built >= {"sm_80", "sm_90a", *{"sm_100", "sm_120"} & {*offered.stdout.split()}}
    assert re.findall(r"Function (\S+):\s+REG:\d+ STACK:[^0]", "".join(parts)) == []


def test_newer_cards_get_ptx_with_tensor_core_products():
    ptx = sass.cuobjdump("-ptx", module.__file__)
    assert set(re.findall(r"\.target (\w+)", ptx)) == {"sm_80"}
    assert set(re.findall(r"mma\.sync\S+\.f32\.(\w+)\.\1\.f32", ptx)) == {"f16", "bf16", "tf32"}


def test_a_missing_card_is_an_error():
    with pytest.raises(RuntimeError, match="CUDA error"):
        module.limits(10_000, 0, 1)
