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
_CIRCUMSTANCES = ("out of memory", "cuBLAS", "C compiler", "busy or unavailable")
_BAD_ACCESSES = ("illegal", "misaligned", "launch failure", "device-side assert")


class Worker:
    def __init__(self, problem: Problem, backend: str, found: Findings) -> None:
        self.problem, self.backend, self.found = problem, backend, found
        self.checked: set[tuple[Kernel, int, int]] = set()
        self.module = sample.module(problem, problem.layers)
        self.shallow = self.module if problem.layers <= 2 else sample.module(problem, 2)

    def report(self) -> None:
        print(MARK + json.dumps(asdict(self.found)), flush=True)

    def attempt(self, name: str, work: Callable[[], str | None]) -> bool:
        """Run a kernel, and blame it for a crash, a hang, or the fault that `work` returns."""
        self.found.running = name, time.time()
        self.report()
        try:
            fault = work()
            torch.cuda.synchronize()
        except Exception as error:
            if not _is_the_kernels(error):
                raise
            self.found.faults[name] = f"it raised {str(error).strip()[:300]}"
            self.report()
            os._exit(0)  # the context may be dead, so another child goes on
        self.found.running = None
        if fault:
            self.found.faults[name] = fault
        self.report()
        return not fault

    def sound_kernels(self, batch: int, steps: int) -> list[Kernel]:
        """Check the kernels of the lowest tier that has a sound one, and return those."""
        short = min(steps, CHECKED_STEPS)
        offers = catalog.offers(self.backend, self.problem, batch, short)[0]
        sound: list[Kernel] = []
        check = None
        for kernel, binaries in offers.items():
            if kernel.name in self.found.faults or (sound and kernel.tier > sound[0].tier):
                continue
            if (kernel, batch, short) not in self.checked:
                check = check or sample.Check(self.problem, self.shallow, batch, short)
                if not self.attempt(kernel.name, partial(check.fault, _route(kernel))):
                    continue
                self.checked.add((kernel, batch, short))
                self.found.binaries = sorted({*self.found.binaries, *binaries})
            sound.append(kernel)
        return sound

    def measure(self, rung: Rung) -> None:
        routes = {kernel.name: _route(kernel) for kernel in self.sound_kernels(*rung)}
        inputs = sample.Inputs(self.problem, self.module, *rung)
        for training in (False, True):
            runs, expected = {}, None
            if not self.problem.options:
                runs[TORCH] = inputs.runner(TORCH, training)
                expected = runs[TORCH]()
                torch.cuda.synchronize()
            for name, route in routes.items():
                run = inputs.runner(route, training)
                if name not in self.found.faults and self.attempt(
                    name, partial(sample.strays, run, expected)
                ):
                    runs[name] = run
            self.found.busy |= card_is_busy(self.problem.device)
            self.found.at(rung, training).update(medians(runs, 0, burst=BURST_SECONDS))
        self.report()


def card_is_busy(device: torch.device) -> bool:
    """Whether a trivial kernel has to wait its turn."""
    return medians({"": torch.empty(1, device=device).zero_}, 0, burst=1e-9)[""] > BUSY_SECONDS


def _route(kernel: Kernel) -> str:
    return f"{kernel.backend}/{kernel.name}"


def _is_the_kernels(error: Any) -> bool:
    if any(sign in str(error) for sign in _BAD_ACCESSES):  # torch reports these at its next call
        return True
    lacking = isinstance(error.__cause__, OSError | MemoryError | ImportError) or hasattr(
        error.__cause__, "returncode"
    )
    circumstantial = lacking or any(sign in str(error) for sign in _CIRCUMSTANCES)
    return isinstance(error, KernelError) and not circumstantial


def main() -> None:
    problem, backend, first, found, enough, end = pickle.load(sys.stdin.buffer)
    signal.alarm(math.ceil(end - time.time()) + 2)  # ends a hang even if the parent has died
    torch.cuda.set_device(problem.device)
    precision = "tf32" if problem.tf32 else "ieee"
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = precision  # type: ignore[attr-defined]
    worker = Worker(problem, backend, found)

    def distance(rung: Rung) -> tuple[float, ...]:
        return rung not in first, *(
            abs(math.log(a / b)) for a, b in zip(rung, first[0], strict=True)
        )

    for rung in sorted(ladder(problem), key=distance):
        if rung not in first and time.time() > enough:
            break
        try:
            if not found.covers([rung]):
                worker.measure(rung)
        except torch.OutOfMemoryError:  # smaller rungs may still fit
            found.running, found.trouble = None, "the card had no memory to spare for the check"
            worker.report()
    os._exit(0)
