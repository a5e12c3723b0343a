"""Times random shapes beside torch.nn on the CPU, and lists the worst ratios.

python -m benchmarks.sweep --seed 1 --count 100
"""

import math
import random
import statistics
import warnings

import typer

from fastrnn._bench import layers
from fastrnn._bench.timing import duration


def draw(rng, most_gflop):
    def size(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        cell, hidden, steps = rng.choice(["LSTM", "LSTM", "GRU"]), size(8, 1024), size(1, 2000)
        work = layers.Workload(
            cell,
            input=size(1, 1024),
            hidden=hidden,
            layers=rng.choice([1, 1, 2, 3]),
            directions=rng.randint(1, 2),
            batch=size(1, 256),
            steps=steps,
            shortest=rng.randint(1, steps) if rng.random() < 0.3 else None,
            train=rng.random() < 0.6,
            batch_first=rng.random() < 0.5,
            proj=rng.randint(1, hidden - 1) if cell == "LSTM" and rng.random() < 0.15 else 0,
        )
        # torch's backward pass over packed input is quadratic in the length: keep it to seconds.
        copied = work.ragged * work.train * work.steps**2 * work.batch * work.hidden * work.layers
        if work.flops <= most_gflop * 1e9 and copied <= most_gflop * 1e7:
            return work


def main(seed: int = 0, count: int = 100, worst: int = 10, most_gflop: float = 20.0):
    warnings.filterwarnings("ignore", "LSTM with projections")
    rng, results = random.Random(seed), []
    with typer.progressbar([draw(rng, most_gflop) for _ in range(count)]) as workloads:
        for work in workloads:
            result = layers.measure(work, seconds=0.3)
            results.append((result.ratio, duration(result.seconds[layers.OURS]), work))
    results.sort(key=lambda row: row[0])
    for ratio, time, work in results[:worst]:
        print(f"{ratio:5.2f}x {time:>9}  {work}")
    ratios = [row[0] for row in results]
    print(
        f"{count} shapes: geometric mean {statistics.geometric_mean(ratios):.2f}x, "
        f"median {statistics.median(ratios):.2f}x, {sum(r < 1 for r in ratios)} slower"
    )


if __name__ == "__main__":
    typer.run(main)
