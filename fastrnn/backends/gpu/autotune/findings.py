"""What the child finds out about one problem on one back end, and the sizes that it tries."""

from dataclasses import dataclass, field

from fastrnn.backends.gpu.catalog import Kernel
from fastrnn.calls import Problem
from fastrnn.cells.registry import CELLS

Rung = tuple[int, int]  # batch and steps

TORCH = "torch"  # its name among the kernels that are timed
BATCHES = (1, 4, 16, 32, 64, 128, 256, 512, 1024, 4096)
STEPS = (1, 8, 32, 256)
MOST_BYTES = 128 << 20  # of a rung's inputs and gates; the child needs about five times as much


@dataclass
class Findings:
    faults: dict[str, str] = field(default_factory=dict)  # by kernel
    binaries: list[str] = field(default_factory=list)  # those that agreed with float64
    times: dict[str, dict[str, float]] = field(default_factory=dict)  # seconds, by "rung training"
    # The rest is about one child's run, and never stored.
    trouble: str = ""  # what stopped it, if that was not a kernel
    provisional: bool = False  # whether the times come from a busy card, or lack a kernel by chance
    running: str = ""  # the kernel at work

    def at(self, rung: Rung, training: bool) -> dict[str, float]:
        """Each contender's time."""
        return self.times.get(f"{rung} {training}", {})

    def vouched(self, offers: dict[Kernel, list[str]]) -> list[Kernel]:
        """Return the kernels whose binaries for some call have all passed."""
        passed = set(self.binaries)
        return [k for k, own in offers.items() if k.name not in self.faults and passed >= set(own)]

    def covers(self, rungs: list[Rung]) -> bool:
        return all(self.at(rung, training) for rung in rungs for training in (False, True))


def ladder(problem: Problem) -> list[Rung]:
    """Return the rungs that fit in memory, by batch and then by steps."""
    gates = CELLS[problem.cell].gates if problem.cell else 1
    values = problem.input_size + problem.layers * problem.directions * gates * problem.hidden
    most_rows = max(MOST_BYTES // (values * problem.dtype.itemsize), STEPS[1])
    lengths = STEPS[:1] if problem.form == "step" else STEPS
    return [(b, t) for b in BATCHES for t in lengths if b * max(t, STEPS[1]) <= most_rows]


def around(problem: Problem, batch: int, steps: int) -> list[Rung]:
    """Return the rungs on either side of a size, or those at the ladder's end; largest first."""
    rungs = ladder(problem)
    return [
        (b, t)
        for b in _either_side(batch, [b for b, _ in rungs])
        for t in _either_side(steps, [t for own, t in rungs if own == b])
    ]


def _either_side(size: int, sizes: list[int]) -> list[int]:
    above = min((s for s in sizes if s >= size), default=max(sizes))
    below = max((s for s in sizes if s <= size), default=above)
    return sorted({above, below}, reverse=True)
