"""A comparison's tables, charts and report."""

import math
import re
from typing import Any, NamedTuple

import pandas as pd
from tabulate import tabulate

from fastrnn.training.data.pairs import Pairs
from fastrnn.training.runs import plots
from fastrnn.training.runs.folder import RunFolder
from fastrnn.training.runs.storage import Folder
from fastrnn.training.settings import Settings

_SCORES = {"accuracy": "accuracy", "precision": "precision", "recall": "recall", "f1": "F1"}
# What an ingredient adds is BSLA's figure less that of the model without it.
_WITHOUT = {"attention": "bsl", "BERT": "sla"}
_SECONDS = {
    "train_seconds": "fastrnn, measured",
    "fastrnn_projected_seconds": "fastrnn, projected",
    "stock_projected_seconds": "stock, projected",
}


class Tables(NamedTuple):
    """Each is also a CSV file of its name. Scores are fractions."""

    scores: pd.DataFrame
    times: pd.DataFrame
    added: pd.DataFrame
    curves: pd.DataFrame


FILES = ("report.md", "curves.png", "times.png", *(f"{name}.csv" for name in Tables._fields))


def write(
    folder: Folder,
    runs: dict[str, RunFolder],
    measured: dict[str, Any],
    data: dict[str, Pairs],
    drawn: list[str],
) -> Tables:
    """Write `FILES`. `drawn` names the sets that were taken from the training file."""
    manifests = {name: run.read_manifest() for name, run in runs.items()}
    histories = {name: run.read_history() for name, run in runs.items()}
    tables = _tables(manifests, histories, measured)
    for name, table in tables._asdict().items():
        folder.write_text(folder.path / f"{name}.csv", table.to_csv(lineterminator="\n"))
    charts = {"curves": plots.model_curves(tables.curves), "times": plots.model_times(tables.times)}
    for name, figure in charts.items():
        with folder.replacing(folder.path / f"{name}.png") as partial:
            figure.savefig(partial)
    settings = [manifest["settings"] for manifest in manifests.values()]
    conditions = sorted({measured[name]["step"]["conditions"] for name in runs})
    folder.write_text(folder.path / "report.md", _text(tables, settings, data, drawn, conditions))
    return tables


def _tables(
    manifests: dict[str, Any], histories: dict[str, pd.DataFrame], measured: dict[str, Any]
) -> Tables:
    scores, times = {}, {}
    for name, manifest in manifests.items():
        test, step, settings = measured[name]["test"], measured[name]["step"], manifest["settings"]
        steps = settings.epochs * math.ceil(
            manifest["data"]["train"]["pairs"] / settings.batch_size
        )
        scores[name] = {
            **{score: test[score] for score in _SCORES},
            **{f"{score}_at_half": test["at_half"][score] for score in _SCORES},
            "threshold": test["threshold"],
            "epoch": manifest["result"]["epoch"],
        }
        times[name] = {
            "steps": steps,
            "fastrnn_step_seconds": step["fastrnn"],
            "stock_step_seconds": step["stock"],
            "speedup": step["stock"] / step["fastrnn"],
            "train_seconds": histories[name]["train_seconds"].sum(),
            "fastrnn_projected_seconds": steps * step["fastrnn"],
            "stock_projected_seconds": steps * step["stock"],
        }
    score_table, time_table = (
        pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")
        for rows in (scores, times)
    )
    both = score_table[["accuracy", "f1"]].join(time_table[list(_SECONDS)])
    added = pd.DataFrame(columns=both.columns, dtype=float).rename_axis("added_by")
    for ingredient, without in _WITHOUT.items():
        if {"bsla", without} <= set(manifests):
            added.loc[ingredient] = both.loc["bsla"] - both.loc[without]
    curves = pd.concat(histories, names=["model"]).droplevel(1)
    return Tables(score_table, time_table, added, curves)


def summary(tables: Tables) -> dict[str, str]:
    """Return the tables of scores, times and additions in Markdown, aligned for a terminal too."""
    scores, times, added = tables.scores, tables.times, tables.added
    shown = {
        "scores": {
            **{title: (100 * scores[n]).map("{:.2f}".format) for n, title in _SCORES.items()},
            "F1 at 0.5": (100 * scores["f1_at_half"]).map("{:.2f}".format),
            "best epoch": scores["epoch"].map(str),
        },
        "times": {
            "step, fastrnn": (1000 * times["fastrnn_step_seconds"]).map("{:,.1f} ms".format),
            "step, stock": (1000 * times["stock_step_seconds"]).map("{:,.1f} ms".format),
            "speed-up": times["speedup"].map("{:.2f}x".format),
            **{title: times[n].map("{:,.1f} s".format) for n, title in _SECONDS.items()},
        },
        "added": {
            **{_SCORES[n]: (100 * added[n]).map("{:+.2f}".format) for n in ("accuracy", "f1")},
            **{title: added[n].map("{:+,.1f} s".format) for n, title in _SECONDS.items()},
        },
    }
    frames = {name: pd.DataFrame(columns) for name, columns in shown.items()}
    return {name: _markdown(frame) for name, frame in frames.items() if len(frame)}


def _markdown(table: pd.DataFrame) -> str:
    headers = [table.index.name.replace("_", " "), *table.columns]
    sides = ["left", *["right"] * len(table.columns)]
    return tabulate(table, headers, "pipe", disable_numparse=True, colalign=sides)


def _code(text: object) -> str:
    """Quote a user's text so that it can close neither its span nor its table cell."""
    return "`" + re.sub(r"[`|<\x00-\x1f\x7f-\x9f]", "?", str(text)) + "`"


def _text(
    tables: Tables,
    settings: list[Settings],
    data: dict[str, Pairs],
    drawn: list[str],
    conditions: list[str],
) -> str:
    shown, labels = summary(tables), data["test"].labels or []
    majority = max(sum(labels), len(labels) - sum(labels)) / len(labels)
    # A score near one half varies the most from one sample of pairs to the next.
    margin = 1.96 * math.sqrt(0.25 / len(labels))
    sizes = ", ".join(f"{len(pairs):,} {name}" for name, pairs in data.items())
    split = f" The {' and '.join(drawn)} pairs were drawn from the training file; see `split/`."
    setup = {
        s.model: {
            "starts from": _code(s.encoder or s.vectors) if s.encoder or s.vectors else "scratch",
            "epochs": s.epochs,
            "batch": s.batch_size,
            "tokens": s.max_length,
            "hidden size": s.hidden_size or "default",
            "rate": s.lr,
        }
        for s in settings
    }
    parts = [
        "# Comparison of sentence-pair models",
        f"Pairs: {sizes}. Seed {settings[0].seed}, one run for each model." + split * bool(drawn),
        "## Test scores",
        "In percent. Each model's epoch and threshold were chosen on dev. Always giving the more "
        f"common answer has an accuracy of {majority:.1%}. With this many test pairs, chance moves "
        f"an accuracy by up to {100 * margin:.1f} points (95%); another seed moves it further.",
        shown["scores"],
        "## Training time",
        f"{'; '.join(conditions)}. Steps were timed in turn on fastrnn and on stock modules, both "
        "eager. A projected time is the median step times the run's number of steps. The measured "
        "time is that of the run itself, without scoring and saving.",
        shown["times"],
        "![Training time of each model](times.png)",
    ]
    if "added" in shown:
        parts += [
            "## What attention and BERT add",
            "Attention is `bsla` less `bsl`, and BERT is `bsla` less `sla`. Scores are in points.",
            shown["added"],
        ]
    parts += [
        "## Curves",
        "![Training loss, training accuracy and dev accuracy per epoch](curves.png)",
        "## Settings",
        "Each model's folder is a run for `fastrnn eval` and `predict`. See its `run.json`.",
        _markdown(pd.DataFrame.from_dict(setup, orient="index").rename_axis("model")),
    ]
    return "\n\n".join(parts) + "\n"
