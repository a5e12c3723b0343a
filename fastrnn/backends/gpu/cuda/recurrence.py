"""The scan over time, by each of the algorithms that plan.py lays out."""

import functools
import struct
from typing import Any

import torch

from fastrnn.backends.gpu.cuda import device
from fastrnn.backends.gpu.cuda.plan import Algorithm, Plan, Shape, make_plan
from fastrnn.backends.gpu.recurrence import Backward, Forward, Scan
from fastrnn.backends.native import Pointers
from fastrnn.calls import Problem
from fastrnn.cells import CELLS

_NO_WEIGHTS = (None,) * 8


@functools.lru_cache(maxsize=4096)
def _plan(
    algorithm: Algorithm, fields: tuple[Any, ...], batch: int, one_step: bool, backward: bool
) -> Plan | str:
    c = Problem(*fields)
    limits, exact = device.limits(c.device), c.dtype == torch.float32 and not c.tf32
    if isinstance(limits, str):
        return limits
    sizes = c.hidden, c.width, batch, c.directions, c.dtype.itemsize
    shape = Shape(CELLS[c.cell], *sizes, exact, c.projected, "layer_norm" in c.options, one_step)
    return make_plan(algorithm, shape, limits, backward)


def binaries(algorithm: Algorithm, problem: Problem, batch: int, steps: int) -> list[str] | str:
    names = []
    for backward in (False, True):
        plan = _plan(algorithm, problem, batch, steps == 1, backward)
        if isinstance(plan, str):
            return plan
        names.append(
            f"{algorithm.name} {'backward' if backward else 'forward'} {plan.split.vector}"
        )
    return names


def launch(algorithm: Algorithm, backward: bool, scan: Scan, job: Forward | Backward) -> None:
    call, cell, x = scan.call, scan.call.cell, scan.call.x
    plan = _plan(algorithm, scan.problem, call.batch, call.steps == 1, backward)
    if isinstance(plan, str):
        raise RuntimeError(f"this CUDA kernel cannot run the call: {plan}")
    tensors: list[Any] = list(scan.tensors)
    for w in scan.weights:
        tensors += w.w_hh, w.w_hr, w.b_ih, w.b_hh, w.gain_ih, w.gain_hh, w.gain_c, w.bias_c
    tensors += _NO_WEIGHTS * (2 - call.directions)
    workspace = x.new_empty(plan.workspace, dtype=torch.uint8)
    addresses = Pointers().dense(*tensors, workspace, *job)  # all dense, so nothing is copied
    device.launch(
        "scan_backward" if backward else "scan_forward",
        x,
        x.dtype == torch.float32 and not scan.tf32,
        scan.vector_dtype == torch.float32,
        device.module.CELLS[call.cell_name],
        *(cell.gates, cell.direct_gates, cell.norm_split, cell.keeps, cell.cell_state),
        *(call.steps, call.batch, call.rows, call.directions, call.hidden, call.width),
        *call.layout,
        int.from_bytes(struct.pack("<f", call.zoneout), "little"),
        *addresses[: len(tensors)],
        *plan.fields,
        *addresses[len(tensors) :],
    )
