"""The scan over time, by each of the algorithms that plan.py lays out."""

import functools
import struct
from typing import Any

import torch
from torch import Tensor

from fastrnn.backends.gpu.cuda import device
from fastrnn.backends.gpu.cuda.plan import Algorithm, Plan, Shape, make_plan
from fastrnn.backends.gpu.recurrence import Backward, Forward, Scan
from fastrnn.backends.gpu.tensors import dense
from fastrnn.backends.native import Pointers
from fastrnn.calls import Problem, Recurrence, Tensors
from fastrnn.cells.registry import CELLS

_NO_WEIGHTS = (None,) * 9
_DIRECT_BATCH = 256  # past which tensor cores must win


@functools.lru_cache(maxsize=4096)
def _plan(
    algorithm: Algorithm, fields: tuple[Any, ...], batch: int, one_step: bool, backward: bool
) -> Plan | str:
    c = Problem(*fields)
    if CELLS[c.cell].traced:
        return "the CUDA kernels have only the built-in cells"
    limits, exact = device.limits(c.device), c.dtype == torch.float32 and not c.tf32
    if isinstance(limits, str):
        return limits
    sizes = c.hidden, c.width, batch, c.directions, c.dtype.itemsize
    norm, plain = "layer_norm" in c.options, c.cell in ("lstm", "gru") and not c.options
    shape = Shape(CELLS[c.cell], *sizes, exact, c.projected, norm, one_step, plain)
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


def launch(algorithm: Algorithm, backward: bool, scan: Scan, job: Forward | Backward) -> Any:
    """Forward, this only prepares, and returns what scans once the input has been projected."""
    call, x = scan.call, scan.call.x
    plan = _plan(algorithm, scan.problem, call.batch, call.steps == 1, backward)
    if isinstance(plan, str):
        raise RuntimeError(f"this CUDA kernel cannot run the call: {plan}")
    workspace = x.new_empty(plan.workspace, dtype=torch.uint8)
    fields = _job(scan, plan.fields, workspace, scan.stacked, *job, *scan.d_biases * backward)
    device.launch("scan_backward" if backward else "prepare_forward", x, *fields)
    return functools.partial(device.launch, "scan_forward", x, *fields, alive=workspace)


def direct_binaries(problem: Problem, batch: int, steps: int) -> list[str] | str:
    if steps > 1 or batch > _DIRECT_BATCH or problem.form not in ("step", "padded"):
        return f"it takes one step of up to {_DIRECT_BATCH} sequences, without lengths"
    if problem.options or problem.projected:
        return "it takes no options"
    names = binaries(Algorithm.STEP, problem, batch, steps)
    return names if isinstance(names, str) else ["DIRECT", names[1]]


def direct_forward(call: Recurrence, outputs: Tensors) -> None:
    scan, inputs = Scan(call, True), dense(call.x, call.h0, call.c0)
    device.launch("direct_forward", call.x, *_job(scan, (), *inputs, *outputs[:3], outputs[4]))


def _job(scan: Scan, plan: tuple[int, ...], *buffers: Tensor | None) -> tuple[int, ...]:
    """The fields of a job in csrc/cuda/jobs.h that follow its dtype."""
    call, cell, tensors = scan.call, scan.call.cell, list[Any](scan.tensors)
    for w in scan.weights:
        tensors += w.w_ih, w.w_hh, w.w_hr, w.b_ih, w.b_hh, *w[5:]
    tensors += _NO_WEIGHTS * (2 - call.directions)
    addresses = Pointers().dense(*tensors, *buffers)  # all dense, so nothing is copied
    return (
        call.x.dtype == torch.float32 and not scan.tf32,
        *(scan.weights[0].w_hh.dtype == torch.float32, scan.vector_dtype == torch.float32),
        device.module.CELLS[call.cell_name],
        *(cell.gates, cell.direct_gates, cell.norm_split, cell.keeps, cell.extra_states),
        *(call.steps, call.batch, call.rows, call.directions),
        *(call.input_size, call.hidden, call.width, *call.layout),
        int.from_bytes(struct.pack("<f", call.zoneout), "little"),
        *addresses[: len(tensors)],
        *plan,
        *addresses[len(tensors) :],
    )
