"""Gets a problem's findings from the disk, from another rank, or else from a child process.

A crash or a hang in the child costs the user nothing, and its runs meet none of the user's hooks,
modes and graphs. It is a fresh interpreter, since CUDA does not survive a fork and multiprocessing
would run the user's script again.
"""

import contextlib
import json
import pickle
import signal
import subprocess
import sys
import threading
import time
import uuid
import warnings
from dataclasses import asdict, replace

import filelock

from fastrnn.backends.gpu import catalog
from fastrnn.backends.gpu.autotune import cache
from fastrnn.backends.gpu.autotune.findings import Findings, Rung
from fastrnn.calls import Problem

QUICK_SECONDS = 14.0  # for the CUDA kernels, where torch's layer can serve in their place
PATIENT_SECONDS = 180.0  # for Triton, which compiles, and where nothing else can serve
MARK = "findings: "  # starts each report among whatever else the child prints
PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.worker import main; main()"
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)

_known: dict[tuple[Problem, str], Findings] = {}
_lock = threading.Lock()


def findings(problem: Problem, backend: str, rungs: list[Rung], patient: bool) -> Findings:
    """The first answer lasts for the process. `rungs` are those that its call needs."""
    if (problem, backend) not in _known:
        with _lock:
            if (problem, backend) not in _known:
                found = _known[problem, backend] = _obtain(problem, backend, rungs, patient)
                for kernel, fault in found.faults.items():
                    message = f"fastrnn dropped {backend} {kernel} for {_name(problem)}: {fault}"
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return _known[problem, backend]


def _obtain(problem: Problem, backend: str, rungs: list[Rung], patient: bool) -> Findings:
    entry = cache.path(problem, backend)
    # Ranks that waited for one child share all that it found, even what must not outlast them.
    handover = entry.with_suffix(".handover")
    earlier, stored = cache.read(handover), Findings(**cache.read(entry) or {})
    offered = catalog.offers(backend, problem, *rungs[0])[0]
    if stored.covers(rungs) or all(kernel.name in stored.faults for kernel in offered):
        return stored
    seconds = PATIENT_SECONDS if patient or backend == "triton" else QUICK_SECONDS
    model = getattr(catalog.card(problem.device), "name", "")
    print(
        f"fastrnn: checking and timing its {backend} kernels for {_name(problem)} on {model}, "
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
        found = stored
        while time.time() < deadline:
            found, again = _run_child(problem, backend, rungs, found, deadline, seconds)
            if not again:
                break
        if not (found.trouble or found.covers(rungs)):
            found.trouble = f"the check did not finish in {seconds:.0f} s"
        if found.faults or found.binaries:
            times = stored.times if found.busy else found.times
            cache.write(entry, asdict(Findings(found.faults, found.binaries, times)))
        if lock.is_locked:
            cache.write(handover, [uuid.uuid4().hex, asdict(found)])
        return found
    finally:
        lock.release()


def _run_child(
    problem: Problem, backend: str, rungs: list[Rung], known: Findings, end: float, seconds: float
) -> tuple[Findings, bool]:
    """Return what a child adds to `known`, and whether a kernel's fault cut it short."""
    if not sys.executable or getattr(sys, "frozen", False):
        return replace(known, trouble="there is no Python interpreter to run the check"), False
    # A patient child stops as early as a quick one, unless the first call's rungs are not done.
    enough = end - seconds + (PATIENT_SECONDS * 0.8 if backend == "triton" else QUICK_SECONDS - 1)
    order = pickle.dumps((problem, backend, rungs, known, enough, end))
    command, status = [sys.executable, "-c", PROGRAM, *map(str, sys.path)], None
    try:
        done = subprocess.run(command, input=order, capture_output=True, timeout=end - time.time())
        output, errors, status = done.stdout, done.stderr, done.returncode
    except subprocess.TimeoutExpired as late:
        output, errors = late.stdout or b"", b""
    except OSError as error:
        return replace(known, trouble=f"the check could not start: {error}"), False
    lines = output.decode(errors="replace").split("\n")[:-1]
    reports = [line.partition(MARK)[2] for line in lines if MARK in line]
    found = Findings(**json.loads(reports[-1])) if reports else replace(known)
    (kernel, since), found.running = found.running or ("", 0.0), None
    if status is None:
        if kernel and not found.busy and end - since > seconds / 2:
            found.faults[kernel] = f"it did not finish in {end - since:.0f} s"
    elif kernel and -status in _CRASHES:
        found.faults[kernel] = f"it crashed with {signal.Signals(-status).name}"
    elif status:
        said = "".join(errors.decode(errors="replace").strip().splitlines()[-1:])
        found.trouble = f"the check could not run: {said or f'it ended with status {status}'}"
    return found, kernel in found.faults and not found.trouble


def _name(problem: Problem) -> str:
    sizes = f"{problem.input_size}, {problem.hidden}" if problem.hidden else problem.input_size
    return f"{problem.cell or problem.op}({sizes}) in {str(problem.dtype).removeprefix('torch.')}"
