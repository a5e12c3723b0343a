"""The charts of a run and of a comparison."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# File name -> the metrics drawn in it, with their legends.
PLOTS = {
    "loss": {"train_loss": "train", "dev_loss": "dev"},
    "accuracy": {
        "train_accuracy": "train, at 0.5",
        "dev_accuracy_at_half": "dev, at 0.5",
        "dev_accuracy": "dev, at its own threshold",
    },
    "gradient-norm": {"gradient_norm": "mean, before clipping", "max_gradient_norm": "largest"},
}


def run_curves(name: str, history: list[dict[str, float]]) -> Figure:
    """Draw one of `PLOTS`."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    lines = {legend: [row[metric] for row in history] for metric, legend in PLOTS[name].items()}
    _per_epoch(axes, name.replace("-", " "), lines)
    axes.legend()
    return figure


def model_curves(curves: pd.DataFrame) -> Figure:
    """Draw the paper's three panels, with a line for each model."""
    figure = Figure(figsize=(13, 4), layout="constrained")
    metrics = ("train_loss", "train_accuracy", "dev_accuracy")
    for axes, metric in zip(figure.subplots(1, 3), metrics, strict=True):
        lines = {name: rows[metric] for name, rows in curves.groupby("model", sort=False)}
        _per_epoch(axes, metric.replace("_", " "), lines)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure


def model_times(times: pd.DataFrame) -> Figure:
    """Draw each model's training time, on fastrnn and on stock modules."""
    figure = Figure(figsize=(7, 1.5 + 0.5 * len(times)), layout="constrained")
    axes = figure.subplots()
    series = {"fastrnn_projected_seconds": "fastrnn", "stock_projected_seconds": "stock modules"}
    for offset, (column, legend) in zip((-0.2, 0.2), series.items(), strict=True):
        places = [row + offset for row in range(len(times))]
        axes.bar_label(
            axes.barh(places, times[column], 0.4, label=legend), fmt="{:,.1f}", padding=2
        )
    axes.set_yticks(range(len(times)), times.index)
    axes.set(xlabel="seconds of training, projected from steps timed side by side")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def _per_epoch(axes: Axes, label: str, lines: Mapping[str, Sequence[float]]) -> None:
    for legend, values in lines.items():
        axes.plot(range(1, len(values) + 1), values, marker="o", label=legend)
    axes.set(xlabel="epoch", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
