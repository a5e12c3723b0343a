"""The benchmarks' tables and chart."""

import platform
import statistics
from collections import defaultdict

import cpuinfo
import torch

from fastrnn._bench.timing import duration
from fastrnn.backends import native

LEFT_OUT_OF_MEAN = "long-ragged"  # on the CPU, where torch's time is quadratic in the length


def machine():
    cpu = cpuinfo.get_cpu_info()
    parts = [
        f"{cpu.get('brand_raw', platform.machine())} (family {cpu.get('family', '?')})",
        native.load("cpu").instruction_set(),
        f"{torch.get_num_threads()} threads",
        f"torch {torch.__version__}",
    ]
    return ", ".join(
        parts + [torch.cuda.get_device_name() for _ in range(torch.cuda.is_available())]
    )


class Report:
    def __init__(self):
        self.tables = defaultdict(dict)
        self.notes = []

    def add(self, table, row, result, **columns):
        self.tables[table][row] = result, columns

    def markdown(self):
        lines = [machine(), ""]
        for title, rows in self.tables.items():
            cells = {name: _cells(*row) for name, row in rows.items()}
            header = list(dict.fromkeys(key for row in cells.values() for key in row))
            grid = [
                ["", *header],
                *([n, *(r.get(k, "") for k in header)] for n, r in cells.items()),
            ]
            widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
            grid.insert(1, ["-" * width for width in widths])
            lines += [f"### {title}", ""]
            lines += ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in grid]
            lines += ["", *_summary(title, rows)]
        return "\n".join(lines + self.notes) + "\n"

    def chart(self, path):
        from matplotlib.figure import Figure

        rows = [
            (f"{name} ({title.split(', ')[1]})", result)
            for title, table in self.tables.items()
            if title.startswith("Layers")
            for name, (result, _) in table.items()
        ][::-1]
        figure = Figure(figsize=(8, 1.3 + 0.27 * len(rows)), layout="constrained")
        axes = figure.subplots()
        ratios = [result.ratio for _, result in rows]
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
        axes.barh([name for name, _ in rows], [r - 1 for r in ratios], left=1, color=colours)
        for place, (_, result) in enumerate(rows):
            label = f" {result.ratio:.2f}x {result.best_peer}"
            axes.text(max(result.ratio, 1), place, label, size=8, va="center")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlim=(min(ratios + [1]) / 1.3, max(ratios) * 4))
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.set_xlabel("fastrnn's speed over the best peer's")
        figure.suptitle(machine(), size=9)
        figure.savefig(path, dpi=110)


def _cells(result, columns):
    times = {name: duration(seconds) for name, seconds in result.seconds.items()}
    served = {} if result.served_by in ("", "cpu") else {"served by": result.served_by}
    return {"ratio": f"{result.ratio:.2f}x", **columns, **times, **served}


def _summary(title, rows):
    left_out = "cpu" in title and LEFT_OUT_OF_MEAN in rows
    ratios = [
        r.ratio for name, (r, _) in rows.items() if not (left_out and name == LEFT_OUT_OF_MEAN)
    ]
    if len(ratios) < 2:
        return []
    mean = f"Geometric mean {statistics.geometric_mean(ratios):.2f}x"
    return [f"{mean}{f' without {LEFT_OUT_OF_MEAN}' * left_out}; lowest {min(ratios):.2f}x.", ""]
