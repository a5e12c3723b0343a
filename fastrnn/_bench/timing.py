"""Timing contenders in turn, so that a change in the machine's speed reaches them all."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Contenders = Mapping[str, Callable[[], object]]

_BURST = 0.03  # seconds for which one contender runs before the next has its turn


def _per_call(run: Callable[[], object], calls: int, depth: int = 0) -> float:
    # At a few depths of its stack, CPython maps and unmaps memory on every call, which costs tens
    # of microseconds. Rounds run at different depths, so that the median is free of that.
    if depth:
        return _per_call(run, calls, depth - 1)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def _wait_for_idle_threads() -> None:
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def medians(
    contenders: Contenders, seconds: float = 2.0, settle: bool = False, burst: float | None = None
) -> dict[str, float]:
    """Return each contender's median seconds per call, host time included.

    They take turns for about `seconds` in all, and three times at least. With `settle`, a
    library's own thread pool has stopped spinning before the next contender starts.
    """
    calls, rounds, burst = {}, 3, burst or _BURST
    for name, run in contenders.items():
        first = _per_call(run, 1)  # compiles, tunes and faults memory in
        calls[name] = 1 if first > 1 else max(1, round(burst / _per_call(run, 1)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < end:
        rounds -= 1
        for name, run in contenders.items():
            if settle:
                _wait_for_idle_threads()
            if calls[name] > 2:
                _per_call(run, 1)  # wakes its threads, and refills the caches
            samples[name].append(_per_call(run, calls[name], len(samples[name]) % 5 * 20))
    return {name: statistics.median(times) for name, times in samples.items()}


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"
