"""Runs the cases on a host build of the kernels, through the drivers that a card uses.

python -m tests.backends.gpu.cuda.host.run MODULE [RANDOM_CASES]
"""

import importlib.util
import sys

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fastrnn import _torch_compat
from fastrnn.cells.registry import CELLS
from tests.backends.gpu.cuda import cases
from tests.support import kernels


def install(path):
    """Put the host build in the place of the real one, and let it take CPU tensors."""
    spec = importlib.util.spec_from_file_location("fastrnn._cuda", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    from fastrnn.backends.gpu.cuda import device, plan

    device.limits, _torch_compat.raw_stream = (
        lambda _: plan.Limits(*module.limits(0, 0, 4)),
        lambda _: 0,
    )


@given(case=kernels.recurrence_cases(steps=3, batch=19, size=24), data=st.data())
def check_random(case, data):
    cell = CELLS[case.cell]
    fused = not (case.proj or case.layer_norm or cell.direct_gates < cell.gates)
    name = data.draw(st.sampled_from(["grid", "block", "step", "phased"] if fused else ["phased"]))
    print(name, case, flush=True)
    cases.check_recurrence("cpu", name, cases.F16 if name == "block" else cases.F32, case, {})


def main(path, random_cases="0"):
    install(path)
    for case in cases.RECURRENCES:
        print(*case, flush=True)
        cases.check_recurrence("cpu", *case)
    for pair in cases.PAIRS:
        print(*pair, flush=True)
        cases.check_pair("cpu", *pair)
    for name in ("block", "grid", "phased", "pooling"):
        print("lengths out of range:", name, flush=True)
        cases.check_lengths_out_of_range("cpu", name)
    if int(random_cases):
        seeded = {"derandomize": True, "database": None, "suppress_health_check": list(HealthCheck)}
        settings(max_examples=int(random_cases), deadline=None, **seeded)(check_random)()
    print("all agree")


if __name__ == "__main__":
    main(*sys.argv[1:])
