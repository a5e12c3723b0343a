"""Gets a problem's findings from the disk, from another rank, or else from a child process.

A crash or a hang in the child costs the user nothing, and its runs meet none of the user's hooks,
modes and graphs. It is a fresh interpreter, since CUDA does not survive a fork and multiprocessing
would run the user's script again.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import uuid
import warnings
from dataclasses import asdict, replace
from typing import Any

import filelock

from fastrnn.backends.gpu import catalog
from fastrnn.backends.gpu.autotune import cache
from fastrnn.backends.gpu.autotune.findings import Findings, Rung
from fastrnn.calls import Problem
from fastrnn.cells.registry import CELLS

QUICK_SECONDS = 14.0  # for the CUDA kernels, where torch's layer can serve in their place
PATIENT_SECONDS = 180.0  # for Triton, which compiles, and where nothing else can serve
MARK = "findings: "  # starts each report among whatever else the child prints
PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.worker import main; main()"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)

_known: dict[tuple[Problem, str], Findings] = {}
_lock = threading.Lock()


def findings(
    problem: Problem, backend: str, rungs: list[Rung], patient: bool, again: bool = False
) -> Findings:
    """The first answer lasts for the process. `again` adds `rungs` to it, for a call in need."""
    known = _known.get((problem, backend))
    if known is None or again:
        with _lock:
            if _known.get((problem, backend)) is known:
                found = _known[problem, backend] = _obtain(problem, backend, rungs, patient, known)
                for kernel in found.faults.keys() - (known.faults if known else ()):
                    what = f"{backend} {kernel} for {_name(problem)}: {found.faults[kernel]}"
                    warnings.warn(f"fastrnn dropped {what}", RuntimeWarning, stacklevel=1)
    return _known[problem, backend]


def _obtain(
    problem: Problem, backend: str, rungs: list[Rung], patient: bool, known: Findings | None
) -> Findings:
    entry = cache.path(problem, backend)
    # Ranks that waited for one child share all that it found, even what must not outlast them.
    handover = entry.with_suffix(".handover")
    earlier, stored = cache.read(handover), Findings(**cache.read(entry) or {})
    offered = catalog.offers(backend, problem, *rungs[0])[0]
    found = known or stored
    if found.covers(rungs) or all(kernel.name in found.faults for kernel in offered):
        return found
    seconds = PATIENT_SECONDS if patient or backend == "triton" else QUICK_SECONDS
    card: Any = catalog.card(problem.device)
    print(
        f"fastrnn: checking and timing its {backend} kernels for {_name(problem)} on {card.name}, "
        f"once (at most {seconds + 1:.0f} s)",
        file=sys.stderr,
        flush=True,
    )
    deadline, lock = time.time() + seconds, filelock.FileLock(entry.with_suffix(".lock"))
    try:
        with contextlib.suppress(OSError):  # in a folder that cannot be written, each goes alone
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=seconds + 0.5)
        if (latest := cache.read(handover)) not in (None, earlier):
            return Findings(**latest[1])
        # A patient child stops as early as a quick one, once the call's own rungs are done.
        enough = (
            deadline
            - seconds
            + (PATIENT_SECONDS * 0.8 if backend == "triton" else QUICK_SECONDS - 1)
        )
        while time.time() < deadline:
            found, again = _run_child((problem, backend, card, rungs, enough, deadline), found)
            if not again:
                break
        if found.faults or found.binaries:
            times = stored.times if found.provisional else found.times
            cache.write(entry, asdict(Findings(found.faults, found.binaries, times)))
        if lock.is_locked:
            cache.write(handover, [uuid.uuid4().hex, asdict(found)])
        return found
    finally:
        lock.release()


def _run_child(order: tuple[Any, ...], known: Findings) -> tuple[Findings, bool]:
    """Return what a child adds to `known`, and whether a kernel's fault cut it short.

    Running out of time is no kernel's fault: the machine may be slow, or the job suspended.
    """
    if not sys.executable or getattr(sys, "frozen", False):
        return replace(known, trouble="there is no Python interpreter to run the check"), False
    command, status = [sys.executable, "-c", PROGRAM, *map(str, sys.path)], None
    given = {
        "input": pickle.dumps((*order, known)),
        "env": os.environ
        | {"CUDA_LAUNCH_BLOCKING": "0", catalog.FREE_PROCESSORS: str(catalog.left_free())},
    }
    try:
        done = subprocess.run(
            command, capture_output=True, timeout=order[-1] - time.time(), **given
        )  # type: ignore[call-overload]
        output, errors, status = done.stdout, done.stderr, done.returncode
    except subprocess.TimeoutExpired as late:
        output = late.stdout or b""
    except OSError as error:
        return replace(known, trouble=f"the check could not start: {error}"), False
    lines = output.decode(errors="replace").split("\n")[:-1]
    reports = [line.partition(MARK)[2] for line in lines if MARK in line]
    found = Findings(**json.loads(reports[-1])) if reports else replace(known)
    kernel, found.running = found.running, ""
    if status and kernel and -status in _CRASHES:
        found.faults[kernel] = f"it crashed with {signal.Signals(-status).name}"
    elif status and status != -signal.SIGALRM:
        said = "".join(errors.decode(errors="replace").strip().splitlines()[-1:])
        found.trouble = f"the check could not run: {said or f'it ended with status {status}'}"
    return found, kernel in found.faults and not found.trouble


def _name(problem: Problem) -> str:
    sizes = filter(
        None, (problem.input_size, problem.hidden, problem.layers > 1 and problem.layers)
    )
    facts = str(problem.dtype).removeprefix("torch."), problem.form, *problem.options
    name = CELLS[problem.cell].name if problem.cell else problem.op
    return f"{name}({', '.join(map(str, sizes))}) [{', '.join(facts)}]"
