"""Timing candidates against each other, host time included."""

import time
from collections.abc import Callable, Mapping

import torch

ROUNDS = 3
ROUND_SECONDS = 0.002  # short calls repeat, so that the host runs ahead as it does in training
HOPELESS = 3.0  # a candidate this many times slower than the best is not timed again


def allowed(device: torch.device) -> bool:
    """Timing synchronises, and its winner may vary from run to run."""
    if torch.are_deterministic_algorithms_enabled():
        return False
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def _seconds(work: Callable[[], object], repeats: int, device: torch.device) -> float:
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else int
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def race(candidates: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """Return each candidate's best time for one call, in seconds. They have all run before."""
    best = {name: _seconds(work, 1, device) for name, work in candidates.items()}
    for _ in range(ROUNDS):
        for name, work in candidates.items():
            if best[name] <= HOPELESS * min(best.values()) + ROUND_SECONDS:
                repeats = min(int(ROUND_SECONDS / max(best[name], 1e-9)) + 1, 20)
                best[name] = min(best[name], _seconds(work, repeats, device))
    return best


def describe(times: dict[str, float]) -> str:
    ranked = sorted(times, key=times.__getitem__)
    return ", ".join(f"{name} {times[name] * 1e3:.3g} ms" for name in ranked)
