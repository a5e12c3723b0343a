"""The recurrence's designs: one pair of kernels, under each rule of tilings.py."""

import functools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrnn.backends.gpu import recurrence as driver
from fastrnn.backends.gpu.design import Design
from fastrnn.backends.gpu.recurrence import Backward, Forward, Scan
from fastrnn.backends.gpu.tensors import rnn_tf32
from fastrnn.backends.gpu.triton import launch
from fastrnn.backends.gpu.triton.plan import Layer, Plan, Tiling, plan
from fastrnn.backends.gpu.triton.scan_backward import scan_backward
from fastrnn.backends.gpu.triton.scan_forward import Mail, scan_forward
from fastrnn.backends.gpu.triton.tile import Shared
from fastrnn.backends.gpu.triton.tilings import RULES, Problem, Rule
from fastrnn.calls import Recurrence, Weights


def _problem(call: Recurrence) -> Problem:
    x = call.x
    layer = Layer(
        call.cell_name,
        call.hidden,
        call.width,
        call.directions,
        call.projected,
        call.layer_norm,
        call.zone_mask is not None or call.zoneout != 0,
        call.layout,
        "tf32" if x.dtype == torch.float32 and rnn_tf32() and not torch.version.hip else "ieee",
    )
    return Problem(layer, x.element_size(), launch.block(call.batch), launch.card(x.device))


@functools.lru_cache(1024)
def _tiling(rule: Rule, problem: Problem) -> Tiling | str:
    tiling = rule(problem)
    if launch.INTERPRETED and isinstance(tiling, Tiling) and problem.size > tiling.units:
        return tiling._replace(stepwise=True)  # it runs programs one by one, so none may wait
    return tiling


def _refuses(rule: Rule, call: Recurrence) -> str | None:
    tiling = launch.refuses(call) or _tiling(rule, _problem(call))
    return tiling if isinstance(tiling, str) else None


def _plan(rule: Rule, call: Recurrence, backward: bool) -> Plan:
    problem = _problem(call)
    tiling = _tiling(rule, problem)
    if isinstance(tiling, str):
        raise RuntimeError(f"the {rule.__name__} design cannot run this call: {tiling}")
    return plan(problem.layer, tiling, backward)


def _both_directions(weights: list[Weights]) -> tuple[Weights, Weights]:
    """The kernels choose between two sets alike, so a bias that only one has becomes zeros."""
    ahead, reverse = weights[0], weights[-1]
    if ahead is reverse or all((a is None) == (b is None) for a, b in zip(*weights, strict=True)):
        return ahead, reverse

    def filled(own: Weights, other: Weights) -> Weights:
        pairs = zip(own, other, strict=True)
        return Weights._make(
            b.new_zeros(b.shape) if a is None and b is not None else a for a, b in pairs
        )

    return filled(ahead, reverse), filled(reverse, ahead)


def _run(kernel: Any, p: Plan, scan: Scan, job: Forward | Backward, *mail: Mail) -> None:
    call, new = scan.call, scan.call.x.new_empty
    groups, states = launch.cdiv(call.batch, p.sequences) * p.directions, p.directions * call.batch
    relaunched = p.stepwise and call.steps * p.passes > 1
    moments = states * 2 * (p.groups + 1) * p.slices
    shared = Shared(
        *scan[1:6],
        call.x.new_zeros(groups, dtype=torch.int64) if p.cooperative else None,
        new(moments, dtype=torch.float32) if p.layer_norm and not p.whole else None,
        new(states * (p.width + p.hidden), dtype=torch.float32) if relaunched else None,
    )
    weights = _both_directions(scan.weights)
    args = p, job, shared, *mail, *weights, float(call.zoneout), call.steps, call.batch, call.rows
    run = partial(launch.launch, kernel, num_warps=p.warps, num_stages=1 if p.hold else 3)
    if p.stepwise:
        for step in range(call.steps):
            for passes_left in reversed(range(p.passes)):
                run((groups * p.slices,), *args, 0, step, step + 1, passes_left)
        return
    # Programs that wait for each other must all be on the card at once: one for each processor.
    wave = launch.card(call.x.device).processors // p.slices if p.cooperative else groups
    for first in range(0, groups, wave):
        grid = (min(wave, groups - first) * p.slices,)
        run(grid, *args, first, 0, call.steps, 0, launch_cooperative_grid=p.cooperative)


def _forward(rule: Rule, scan: Scan, job: Forward) -> None:
    call = scan.call
    p = _plan(rule, call, backward=False)
    unused = job.h_n  # stands in for a buffer that this plan never touches

    def buffer(size: int) -> Tensor:
        return unused if p.whole else unused.new_empty(p.directions * call.batch * size)

    first = unused if job.h0 is None else job.h0
    if job.h0 is not None and scan.input_mask is not None and not p.whole:
        first = job.h0 * scan.input_mask
    link = buffer(p.hidden) if p.link_gemm or p.projected else unused
    _run(scan_forward, p, scan, job, Mail(first, buffer(p.width), buffer(p.width), link))


def _backward(rule: Rule, scan: Scan, job: Backward) -> None:
    _run(scan_backward, _plan(rule, scan.call, backward=True), scan, job)


def design(rule: Rule) -> Design:
    return Design(
        "triton",
        rule.__name__,
        "recurrence",
        partial(_refuses, rule),
        partial(driver.forward, partial(_forward, rule)),
        partial(driver.backward, partial(_backward, rule)),  # type: ignore[arg-type]
    )


DESIGNS = [design(rule) for rule in RULES]
