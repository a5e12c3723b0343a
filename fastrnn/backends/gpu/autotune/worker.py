"""The child's program. Nothing imports it, and it calls the layers as a user does.

It works outwards from the sizes of the user's first call, and prints all that it knows after each
step, so that being stopped loses nothing. An error that is no kernel's fault simply ends it.
"""

import json
import math
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from fastrnn._bench.timing import medians
from fastrnn.backends.gpu import catalog
from fastrnn.backends.gpu.autotune import sample
from fastrnn.backends.gpu.autotune.child import MARK
from fastrnn.backends.gpu.autotune.findings import TORCH, Findings, Rung, ladder
from fastrnn.backends.gpu.catalog import Kernel, KernelError
from fastrnn.calls import Problem

CHECKED_STEPS = 3
BURST_SECONDS = 0.002  # short calls repeat, so that the host runs ahead as it does in training
BUSY_SECONDS = 3e-4  # an idle card answers in tens of microseconds, and a shared one in time slices
# A kernel is blamed, for good, only for these. Any other error may be the machine's.
_FAULTS = (
    *("illegal", "misaligned", "launch failure", "device-side assert", "too many resources"),
    *("OutOfResources", "CompilationError"),
)


class Worker:
    def __init__(self, problem: Problem, backend: str, found: Findings) -> None:
        self.problem, self.backend, self.found = problem, backend, found
        self.checked: set[tuple[Kernel, int, int]] = set()
        self.excused: set[str] = set()  # kernels that could not run, through no fault of their own
        self.module = sample.module(problem, problem.layers)
        self.shallow = self.module if problem.layers <= 2 else sample.module(problem, 2)

    def report(self) -> None:
        print(MARK + json.dumps(asdict(self.found)), flush=True)

    def attempt(self, name: str, work: Callable[[], str | None]) -> bool:
        """Run a kernel, and blame it for a crash or for the fault that `work` returns."""
        found, self.found.running = self.found, name
        self.report()
        try:
            try:
                fault = work()
            finally:
                torch.cuda.synchronize()  # which reports a bad access, whoever noticed it first
        except Exception as error:
            if any(sign in str(error) for sign in _FAULTS):
                found.faults[name] = f"it raised {str(error).strip()[:300]}"
                self.report()
                os._exit(0)  # the context may be dead, so another child goes on
            if not isinstance(error, KernelError):
                raise
            self.excused.add(name)
            found.trouble, found.provisional, fault = (
                f"{name} could not run: {error}"[:300],
                True,
                None,
            )
        found.running = ""
        if fault:
            found.faults[name] = fault
        self.report()
        return not fault and name not in self.excused

    def sound_kernels(self, batch: int, steps: int) -> list[Kernel]:
        """Check the kernels of the lowest tier that has a sound one, and return those."""
        short = min(steps, CHECKED_STEPS)
        offers = catalog.offers(self.backend, self.problem, batch, short)[0]
        sound: list[Kernel] = []
        check, kind = None, sample.TracedCheck if sample.is_traced(self.problem) else sample.Check
        for kernel, binaries in offers.items():
            if kernel.name in {*self.found.faults, *self.excused} or (
                sound and kernel.tier > sound[0].tier
            ):
                continue
            if (kernel, batch, short) not in self.checked:
                check = check or kind(self.problem, self.shallow, batch, short)
                if not self.attempt(kernel.name, partial(check.fault, _route(kernel))):
                    continue
                self.checked.add((kernel, batch, short))
                self.found.binaries = sorted({*self.found.binaries, *binaries})
            sound.append(kernel)
        return sound

    def measure(self, rung: Rung) -> None:
        kernels = self.sound_kernels(*rung)
        inputs = sample.Inputs(self.problem, self.module, *rung)
        for training in (False, True):
            self.found.provisional |= card_is_busy(self.problem.device)
            times, expected = dict[str, float](), None
            if not self.problem.options:
                run = inputs.runner(TORCH, training)
                expected, times[TORCH] = run(), _seconds(run)
            for kernel in kernels:
                run = inputs.runner(_route(kernel), training)
                self.attempt(kernel.name, partial(_time, kernel.name, run, expected, times))
            self.found.times[f"{rung} {training}"] = times
        self.report()


def _time(name: str, run: Any, expected: Any, times: dict[str, float]) -> str | None:
    fault = sample.strays(run(), expected)
    if not fault:
        times[name] = _seconds(run)
    return fault


def _seconds(run: Callable[[], object], burst: float = BURST_SECONDS) -> float:
    return medians({"": run}, 0, burst=burst)[""]


def card_is_busy(device: torch.device) -> bool:
    """Whether a trivial kernel has to wait its turn."""
    return _seconds(torch.empty(1, device=device).zero_, 1e-9) > BUSY_SECONDS


def _route(kernel: Kernel) -> str:
    return f"{kernel.backend}/{kernel.name}"


def main() -> None:
    problem, backend, card, first, enough, end, found = pickle.load(sys.stdin.buffer)
    signal.alarm(math.ceil(end - time.time()) + 2)  # ends a hang even if the parent has died
    torch.cuda.set_device(problem.device)
    if catalog.card(problem.device) != card:
        sys.exit("CUDA_VISIBLE_DEVICES has changed, and names another card")
    precision = "tf32" if problem.tf32 else "ieee"
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = precision  # type: ignore[attr-defined]
    worker = Worker(problem, backend, found)

    def distance(rung: Rung) -> tuple[float, ...]:
        return rung not in first, *(
            abs(math.log(a / b)) for a, b in zip(rung, first[0], strict=True)
        )

    for rung in sorted({*ladder(problem), *first}, key=distance):
        if rung not in first and time.time() > enough:
            break
        try:
            if not found.covers([rung]):
                worker.measure(rung)
        except torch.OutOfMemoryError:  # smaller rungs may still fit
            found.running, found.trouble = "", "the card had no memory to spare for the check"
            worker.report()
    os._exit(0)
