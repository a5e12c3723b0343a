"""Curves of a run, one point per epoch."""

from typing import BinaryIO

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# File name -> the metrics drawn in it, with their legends.
PLOTS = {
    "loss": {"train_loss": "train", "dev_loss": "dev"},
    "accuracy": {
        "train_accuracy": "train, at 0.5",
        "dev_accuracy_at_half": "dev, at 0.5",
        "dev_accuracy": "dev, at its best threshold",
    },
    "gradient-norm": {"gradient_norm": "mean, before clipping", "max_gradient_norm": "largest"},
}


def draw(name: str, history: list[dict[str, float]], file: BinaryIO) -> None:
    """Write one of `PLOTS` as a PNG."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    epochs = [row["epoch"] for row in history]
    for metric, legend in PLOTS[name].items():
        axes.plot(epochs, [row[metric] for row in history], marker="o", label=legend)
    axes.set(xlabel="epoch", ylabel=name.replace("-", " "))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, format="png")
