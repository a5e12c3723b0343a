"""The recurrence's kernels: one pair of scans, under each rule of tilings.py.

Triton compiles again for each mix of present and absent tensors. So that the binaries which were
checked are the ones that run, zeros and scratch memory stand in for what a call leaves out.
"""

import functools
from functools import partial
from typing import Any

import torch

from fastrnn.backends.gpu import recurrence as driver
from fastrnn.backends.gpu.catalog import Kernel
from fastrnn.backends.gpu.recurrence import Backward, Forward, Scan
from fastrnn.backends.gpu.triton import launch
from fastrnn.backends.gpu.triton.plan import Plan, Tiling, units_stand_alone
from fastrnn.backends.gpu.triton.scan_backward import scan_backward
from fastrnn.backends.gpu.triton.scan_forward import Mail, scan_forward
from fastrnn.backends.gpu.triton.tile import Shared
from fastrnn.backends.gpu.triton.tilings import RULES, Rule, Shape
from fastrnn.calls import Problem
from fastrnn.calls.stack import with_all_biases

_make_plan = functools.lru_cache(1024)(Plan)  # Triton tells plans apart by identity
_shared, _mail = partial(tuple.__new__, Shared), partial(tuple.__new__, Mail)  # as make_forward


@functools.lru_cache(4096)
def _plans(rule: Rule, fields: tuple[Any, ...], batch: int) -> tuple[Plan, Plan, int] | str:
    """Return the plans of both passes and the card's processors, or why there are none."""
    layer = Problem(*fields)
    layer = layer._replace(tf32=layer.tf32 and not torch.version.hip)
    card = launch.target(layer.device)
    if isinstance(card, str):
        return card
    shape = Shape(layer, launch.block(batch), card)
    tiling = _runnable(rule(shape), shape)
    if isinstance(tiling, str):
        return tiling
    return _make_plan(layer, tiling, False), _make_plan(layer, tiling, True), card.processors


def _runnable(tiling: Tiling | str, shape: Shape) -> Tiling | str:
    if units_stand_alone(shape.layer):
        return tiling
    if launch.INTERPRETED and isinstance(tiling, Tiling) and shape.size > tiling.units:
        return tiling._replace(stepwise=True)  # it runs programs one by one, so none may wait
    return tiling


def _binaries(rule: Rule, problem: Problem, batch: int, steps: int) -> list[str] | str:
    plans = _plans(rule, problem, batch)
    return plans if isinstance(plans, str) else [repr(plans[0])]


def _run(rule: Rule, backward: bool, scan: Scan, job: Any) -> None:
    call, x = scan.call, scan.call.x
    plans: Any = _plans(rule, scan.problem, call.batch)
    if isinstance(plans, str):
        raise RuntimeError(f"the {rule.__name__} kernel cannot run this call: {plans}")
    p, states = plans[backward], call.directions * call.batch
    groups, counters = -(-call.batch // p.sequences) * p.directions, None
    moments = carry = None
    if p.cooperative:
        counters = x.new_zeros(groups, dtype=torch.int64)
    if p.layer_norm and not p.whole:
        moments = x.new_empty(states * 2 * (p.groups + 1) * p.slices, dtype=torch.float32)
    if p.stepwise:
        carry = x.new_empty(states * (p.width + call.c_size), dtype=torch.float32)
    shared = _shared((*scan.tensors, counters, moments, carry))
    ahead, reverse = scan.weights[0], scan.weights[-1]
    mixed = len({ahead[2] is None, ahead[3] is None, reverse[2] is None, reverse[3] is None}) > 1
    if mixed and call.cell.recurrent_gates:
        ahead, reverse = with_all_biases([ahead, reverse], scan.vector_dtype)
    kernel = scan_backward if backward else scan_forward
    job, *mail = [_backward_job(scan, job)] if backward else _forward_job(p, scan, job)
    sizes = call.steps, call.batch, call.rows
    args = p, job, shared, *mail, ahead, reverse, float(call.zoneout), *sizes
    run = partial(launch.launch, kernel, num_warps=p.warps, num_stages=1 if p.hold else 3)
    if p.cooperative and not torch.version.hip:  # or ptxas spills, to make room for more programs
        run = partial(run, maxnreg=255)
    index = x.get_device()
    if p.stepwise:
        for step in range(call.steps):
            for passes_left in reversed(range(p.passes)):
                run(groups * p.slices, index, *args, 0, step, step + 1, passes_left)
        return
    # Programs that wait for each other must all be on the card at once: one for each processor.
    wave = plans[2] // p.slices if p.cooperative else groups
    for start in range(0, groups, wave):
        programs = min(wave, groups - start) * p.slices
        run(programs, index, *args, start, 0, call.steps, 0, launch_cooperative_grid=p.cooperative)


def _forward_job(p: Plan, scan: Scan, job: Forward) -> list[Any]:
    h0, c0, new, states = job.h0, job.c0, job.h_n.new_empty, p.directions * scan.call.batch
    if h0 is None or (c0 is None and p.cell.extra_states):
        zeros = job.h_n.new_zeros(states * max(p.width, scan.call.c_size))
        h0 = zeros[: states * p.width].view_as(job.h_n) if h0 is None else h0
        c0 = zeros if c0 is None and p.cell.extra_states else c0
    mail = h0, h0, h0, h0  # a whole program touches none of them
    if not p.whole:
        link = new(states * p.hidden) if p.link_gemm or p.projected else h0
        first = h0 if scan.input_mask is None else h0 * scan.input_mask
        mail = first, new(states * p.width), new(states * p.width), link
    return [driver.make_forward((job.projected, h0, c0, *job[3:])), _mail(mail)]


def _backward_job(scan: Scan, job: Backward) -> Any:
    call, fields, most = scan.call, list(job), 0
    rows, states = call.rows * call.directions, call.batch * call.directions
    h, c = states * call.width, states * call.c_size
    read = rows * call.width * call.is_layer, h, c, rows * call.c_size * call.cell_states
    for field, size in zip(job[1:5], read, strict=True):
        most = max(most, size * (field is None))
    zeros = job.saved.new_zeros(most)
    for i, size in enumerate((*read, h, c), 1):  # d_out to d_cells, and then d_h0 and d_c0
        if fields[i] is None and size:
            fields[i] = zeros if i <= len(read) else job.saved.new_empty(size)
    return driver.make_backward(fields)


def kernel(rule: Rule, tier: int = 0) -> Kernel:
    return Kernel(
        "triton",
        rule.__name__,
        "recurrence",
        partial(_binaries, rule),
        partial(driver.forward, partial(_run, rule, False)),
        partial(driver.backward, partial(_run, rule, True)),
        tier,
    )


KERNELS = [kernel(rule, tier) for rule, tier in RULES.items()]
