"""Build, test, sanitize and benchmark the GPU kernels: eight minutes, and no network.

The most valuable parts come first, and each runs even if an earlier one failed.
Logs, a summary and the table go to --out.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Each part's share of the time. What one leaves unused goes to those after it.
SHARES = {"build": 1.5, "values": 1, "default": 1.5, "ratios": 1.5, "triton": 1.5, "sanitizer": 1}
TRITON_KERNELS = ("resident", "held", "streamed", "wide", "stepwise", "tiled")
CARD_TESTS = "tests/backends/gpu/test_card.py"
GRACE_SECONDS = 4  # for a command to write its results after an interrupt
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]


def commands(part: str, out: Path) -> dict[str, list[str]]:
    """The part's commands by the name of their log. They run side by side."""
    if part == "build":
        flags = ["--no-build-isolation", "--no-deps", "--no-index", "--force-reinstall"]
        return {"build": [sys.executable, "-m", "pip", "install", *flags, "."]}
    if part == "values":  # nothing here compiles, but for one small nvcc program
        return {
            "values": [*PYTEST, CARD_TESTS, "-k", "not triton and not default_path"],
            "values-plans": [*PYTEST, "tests/backends/gpu/cuda", "-m", "card"],
            "values-layers": [*PYTEST, "tests/nn", "-k", "cuda and not two_to_the_31"],
        }
    if part == "default":  # alone, since its five children time the card
        files = CARD_TESTS, "tests/training/test_gpu.py"
        return {"default": [*PYTEST, "-s", *files, "-m", "card", "-k", "default_path"]}
    if part == "ratios":
        table = "--table", str(out / "table.md")
        return {"ratios": [*PYTEST, "benchmarks/test_layers.py", "--benchmark-only", *table]}
    if part == "triton":  # a process for each kernel, so that they compile side by side
        cells = [*PYTEST, "tests/cells/test_kernels.py", "-k", "triton and test_16_bits"]
        return {"triton-cells": cells} | {
            f"triton-{k}": [*PYTEST, CARD_TESTS, "-k", f"triton and {k}"] for k in TRITON_KERNELS
        }
    small = [*PYTEST, CARD_TESTS, "-k", "small and not triton"]
    return {
        f"sanitizer-{tool}": ["compute-sanitizer", "--tool", tool, "--error-exitcode=9", *small]
        for tool in ("memcheck", "racecheck", "synccheck")
    }


def environment(part: str) -> dict[str, str]:
    # The tests hold every kernel against float64 themselves. Those of the default path unset this.
    settings = {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0", "FASTRNN_CHECK": "0"}
    if part == "sanitizer":  # in torch's pool, an access past a tensor's end would go unseen
        settings["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    return os.environ | settings


def stop(processes: list[subprocess.Popen[bytes]]) -> None:
    """Interrupt the commands that still run, and then kill them with their children."""
    running = [process for process in processes if process.poll() is None]
    for number in (signal.SIGINT, signal.SIGKILL):
        for process in running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        wait(running, GRACE_SECONDS)


def wait(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def run(
    named: dict[str, list[str]], env: dict[str, str], out: Path, seconds: float
) -> dict[str, str]:
    results, started = {}, {}
    try:
        for name, command in named.items():
            if shutil.which(command[0]) is None:
                results[name] = f"not run: {command[0]} is not on the PATH"
                continue
            with (out / f"{name}.log").open("wb") as log:
                started[name] = subprocess.Popen(
                    command, cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
                )
        wait(list(started.values()), seconds - GRACE_SECONDS)
        for name, process in started.items():
            endings = {None: "ran out of time", 0: "passed"}
            results[name] = endings.get(process.poll(), f"failed with status {process.returncode}")
    finally:
        stop(list(started.values()))
    return results


def card() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(SHARES), help="run one part, with all of the time")
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-report")
    options = parser.parse_args()
    deadline, out = time.monotonic() + 60 * options.minutes, options.out.resolve()
    parts = [options.only] if options.only else list(SHARES)
    name = card()
    if name is None and parts != ["build"]:
        parser.error("torch sees no GPU")
    out.mkdir(parents=True, exist_ok=True)
    results: dict[str, str] = {}
    for i, part in enumerate(parts):
        seconds = (deadline - time.monotonic()) * SHARES[part] / sum(map(SHARES.get, parts[i:]))
        print(f"{part}: at most {seconds:.0f} s", flush=True)
        results |= run(commands(part, out), environment(part), out, seconds)
    summary = "\n".join([name or "no GPU", *(f"{log}: {end}" for log, end in results.items())])
    (out / "summary.txt").write_text(summary + "\n")
    print(f"{summary}\nThe logs are in {out}")
    return int(set(results.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
