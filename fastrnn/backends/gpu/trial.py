"""The first-use check, in a child process: a crash or a hang there costs the user nothing.

The child is a fresh interpreter, since CUDA does not survive a fork and multiprocessing would run
the user's script again. It appends a line to a file when it is ready, and one for each design.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn.backends.gpu import catalog, gemm
from fastrnn.backends.gpu.kinds import arguments
from fastrnn.backends.gpu.sample import disagreement
from fastrnn.backends.gpu.tensors import matmul_tf32, rnn_tf32
from fastrnn.calls import Call

START_SECONDS = 180.0
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


class Verdict(NamedTuple):
    fault: str  # empty if the design passed
    lasting: bool = True  # false if another try may end differently


def try_designs(call: Call, designs: list[tuple[str, str]], seconds: float) -> list[Verdict]:
    """Check each (module, design's name) on a call like this one, for at most `seconds` each."""
    verdicts: list[Verdict] = []
    while len(verdicts) < len(designs):  # a child ends at its first fault: its context may be dead
        left = designs[len(verdicts) :]
        try:
            with tempfile.TemporaryDirectory(prefix="fastrnn-") as folder:
                verdicts += _supervise(Path(folder), call, left, seconds)
        except OSError as error:
            verdicts += [Verdict(f"the check could not start: {error}", False)] * len(left)
    return verdicts


def _supervise(
    folder: Path, call: Call, designs: list[tuple[str, str]], seconds: float
) -> list[Verdict]:
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("there is no Python interpreter to run it")
    args = [(tuple(a.shape), a.dtype) if isinstance(a, Tensor) else a for a in arguments(call)]
    order = type(call), args, call.x.device, designs, (rnn_tf32(), matmul_tf32()), seconds
    (folder / "order").write_bytes(pickle.dumps(order))
    report, errors = folder / "report", folder / "errors"
    report.touch()
    with errors.open("wb") as log:
        command = [sys.executable, "-c", _CHILD, str(folder), *map(str, sys.path)]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        size, deadline = 0, time.monotonic() + START_SECONDS
        while (code := child.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.02)
            if report.stat().st_size > size:
                size, deadline = report.stat().st_size, time.monotonic() + seconds
    finally:
        child.kill()
        child.wait()
    lines = report.read_text().split("\n")[:-1]
    said = "".join(errors.read_text(errors="replace").strip().splitlines()[-1:])
    if not lines:
        raise OSError(said or "its process did not get ready")
    verdicts = [Verdict(*json.loads(line)) for line in lines[1:]]
    if len(verdicts) == len(designs) or (verdicts and verdicts[-1].fault):
        return verdicts
    if code is None or code == -signal.SIGALRM:
        return [*verdicts, Verdict(f"it did not finish in {seconds:g} s")]
    from_outside = -code in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP)
    return [*verdicts, Verdict(f"it crashed with status {code} {said}".strip(), not from_outside)]


def serve(folder: str) -> None:
    """The child's side."""
    kind, args, device, designs, tf32, seconds = pickle.loads(Path(folder, "order").read_bytes())
    for switch, on in zip(("rnn", "matmul"), tf32, strict=True):
        torch._C._set_fp32_precision_setter("cuda", switch, "tf32" if on else "ieee")
    gemm.smallest_tf32_result = 0  # so that the sample's GEMMs go the way of large ones
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.zeros(1, device=device)
    for i, arg in enumerate(args):
        if isinstance(arg, tuple):
            args[i] = torch.zeros((), dtype=arg[1]).expand(arg[0])
    like = kind(*args)
    found = []
    for module, name in designs:
        offered = catalog.load(module)
        if isinstance(offered, str):
            raise ImportError(offered)
        found.append(next(d for d in offered if (d.name, d.op) == (name, like.name)))
    with open(Path(folder, "report"), "a", buffering=1) as report:
        report.write("ready\n")
        for design in found:
            signal.alarm(int(seconds) + 2)  # ends a hang even if the parent has died
            try:
                verdict = Verdict(disagreement(design, like, device) or "")
            except Exception as error:
                text = f"it raised {type(error).__name__}: {str(error).strip()[:300]}"
                verdict = Verdict(text, not _circumstantial(error))
            report.write(json.dumps(verdict) + "\n")
            if verdict.fault:
                break
    os._exit(0)


def _circumstantial(error: Exception) -> bool:
    """Whether the machine is at fault: it is out of memory or disk, or lacks Triton's compiler."""
    kinds = OSError, MemoryError, subprocess.SubprocessError, torch.OutOfMemoryError
    signs = "out of memory", "ALLOC_FAILED", "C compiler"
    return isinstance(error, kinds) or any(sign in str(error) for sign in signs)
