"""Which of our kernels may serve a call on a GPU, and whether it beats torch's layer.

Nothing is run here. A child process checks and times the kernels once for each problem, over a
ladder of sizes, and every call is answered from its findings.
"""

import math
import os
from typing import NamedTuple

import torch

from fastrnn.backends.gpu import catalog
from fastrnn.backends.gpu.autotune import child
from fastrnn.backends.gpu.autotune.findings import TORCH, Findings, Rung, around, ladder
from fastrnn.backends.gpu.catalog import Kernel, dropped
from fastrnn.calls import HALF, Problem

MARGIN = 0.9  # of torch's time, which ours must not exceed


class Choice(NamedTuple):
    kernel: Kernel | None
    faster: bool
    reason: str


def choose(
    problem: Problem, batch: int, steps: int, training: bool, forced: str | None, fixed: bool
) -> Choice:
    """Return our best kernel that has passed its check, if there is one.

    `forced` is a back end, or "back end/kernel". With `fixed`, timings do not decide among kernels.
    """
    found = catalog.card(problem.device)
    if found is None and not forced:
        return Choice(None, False, f"there are no kernels for {problem.device.type} tensors")
    if found is not None and found.capability < (8, 0):
        return Choice(None, False, "the kernels need compute capability 8.0 or later")
    if problem.dtype != torch.float32 and problem.dtype not in HALF:
        return Choice(None, False, f"there are no GPU kernels for {problem.dtype}")
    if batch * steps >= 2**31:
        return Choice(None, False, "the kernels count steps times batch in 32 bits")
    only, _, name = (forced or "").partition("/")
    reasons = []
    for backend in [only] if only else catalog.BACKENDS:
        offers, refusals = catalog.offers(backend, problem, batch, steps)
        faults = [f"{backend} {k.name} failed: {dropped[k]}" for k in offers if k in dropped]
        offers = {k: b for k, b in offers.items() if k not in dropped and name in ("", k.name)}
        reasons += faults if offers else faults or refusals
        if not offers:
            continue
        if name or found is None or os.environ.get("FASTRNN_CHECK") == "0":
            return Choice(next(iter(offers)), True, "it is not checked or timed here")
        rungs, needed = around(problem, batch, steps), bool(forced or problem.options)
        findings = child.findings(problem, backend, rungs, needed)
        if needed and not (findings.trouble or findings.vouched(offers)):
            rungs = [(batch, 1 if steps == 1 else rungs[-1][1])]  # past the ladder, or its end
            findings = child.findings(problem, backend, rungs, needed, again=True)
        reasons += [f"{backend} {k} failed its check: {why}" for k, why in findings.faults.items()]
        checked = findings.vouched(offers)
        if checked:
            inside = batch <= ladder(problem)[-1][0]
            best = _fastest(checked, findings, rungs, training, fixed)
            note = best.reason if inside else "larger batches than those timed go to torch"
            return Choice(best.kernel, best.faster and inside, "; ".join([note, *reasons]))
        if any(kernel.name not in findings.faults for kernel in offers):
            # the kernels are not to blame, so the next back end would fare no better
            reasons.append(findings.trouble or "the check did not reach this size")
            break
    return Choice(None, False, f"no kernel is left ({'; '.join(dict.fromkeys(reasons))})")


def _fastest(
    kernels: list[Kernel], findings: Findings, rungs: list[Rung], training: bool, fixed: bool
) -> Choice:
    """The first rung picks the kernel, and ours must have won at all of them."""
    tables = [findings.at(rung, training) for rung in rungs]
    best = kernels[0] if fixed else min(kernels, key=lambda k: tables[0].get(k.name, math.inf))
    if best.name not in tables[0]:
        return Choice(best, False, findings.trouble or "the timing did not reach this size")
    for rung, times in zip(rungs, tables, strict=True):
        ours = times.get(best.name) or min((t for n, t in times.items() if n != TORCH), default=0)
        if not 0 < ours <= MARGIN * times.get(TORCH, 0):
            verdict = "ours is not 10% faster" if TORCH in times else "torch was not timed"
            return Choice(best, False, f"{verdict} ({_describe(rung, times)})")
    return Choice(best, True, f"it is the fastest ({_describe(rungs[0], tables[0])})")


def _describe(rung: Rung, times: dict[str, float]) -> str:
    ranked = (
        f", {name} {times[name] * 1e3:.3g} ms" for name in sorted(times, key=times.__getitem__)
    )
    return f"at batch {rung[0]} and {rung[1]} steps{''.join(ranked)}"
