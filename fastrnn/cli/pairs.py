"""The commands for sentence pairs. What needs the `text` extra is imported when one runs."""

import csv
import io
import json
import logging
import os
import re
import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from fastrnn import training
from fastrnn.errors import InputError
from fastrnn.training import Columns, Settings
from fastrnn.training import demo as demo_data
from fastrnn.training.memory import keep_freed_memory
from fastrnn.training.settings import CHECKPOINT_SECONDS

if TYPE_CHECKING:
    from fastrnn.training.matcher import Prediction


def _in(panel: str, help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **more)


Run = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
TextA = Annotated[str | None, _in("Data", "The first sentence's column: name, or number from 1.")]
TextB = Annotated[str | None, _in("Data", "The second sentence's column.")]
Label = Annotated[str | None, _in("Data", "The label's column.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def train(
    out: Annotated[Path, Option(help="The run folder to write.")],
    train: Annotated[Path | None, Option(help="Labelled pairs: TSV, CSV or JSON Lines.")] = None,
    dev: Annotated[Path | None, Option(help="Pairs that choose the epoch and threshold.")] = None,
    demo: Annotated[bool, Option("--demo", help="Train a tiny encoder on built-in pairs.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    model: Annotated[str, _in("Model", "The architecture.")] = Settings.model,
    encoder: Annotated[str | None, _in("Model", "A Hugging Face name, or a folder.")] = None,
    max_length: Annotated[int, _in("Model", "Tokens kept per sentence.")] = Settings.max_length,
    hidden_size: Annotated[
        int | None, _in("Model", "The BiLSTM's size.", show_default="the encoder's")
    ] = None,
    head: Annotated[str, _in("Model", "pooled or aligned.")] = Settings.head,
    epochs: Annotated[
        int | None, _in("Training", "Passes over the data.", show_default=str(Settings.epochs))
    ] = None,
    batch_size: Annotated[
        int | None, _in("Training", "Pairs per step.", show_default=str(Settings.batch_size))
    ] = None,
    encoder_lr: Annotated[float, _in("Training", "The encoder's peak rate.")] = Settings.encoder_lr,
    lr: Annotated[float, _in("Training", "The peak rate of BiLSTM and attention.")] = Settings.lr,
    head_lr: Annotated[float, _in("Training", "The head's peak rate.")] = Settings.head_lr,
    weight_decay: Annotated[float, _in("Training", "AdamW's decay.")] = Settings.weight_decay,
    warmup: Annotated[float, _in("Training", "The share of warm-up steps.")] = Settings.warmup,
    clip: Annotated[float, _in("Training", "Largest gradient norm; 0 for any.")] = Settings.clip,
    precision: Annotated[str, _in("Training", "auto, fp32 or bf16.")] = Settings.precision,
    seed: Annotated[int, _in("Training", "Seeds weights, order and dropout.")] = Settings.seed,
    compiled: Annotated[
        bool | None,
        _in("Training", "Use torch.compile.", "--compile/--no-compile", show_default="on a GPU"),
    ] = None,
    checkpoint_seconds: Annotated[
        float, _in("Training", "Time between checkpoints within an epoch.", min=0)
    ] = CHECKPOINT_SECONDS,
    holdout: Annotated[float, _in("Data", "The share held out without --dev.")] = Settings.holdout,
    max_pairs: Annotated[int | None, _in("Data", "Train on a random sample this large.")] = None,
    max_dev_pairs: Annotated[int | None, _in("Data", "Likewise for the dev pairs.")] = None,
    text_a: TextA = None,
    text_b: TextB = None,
    label: Label = None,
) -> None:
    """Train a model that tells whether two sentences mean the same."""
    given = locals()
    chosen = {f.name: given[f.name] for f in fields(Settings) if given[f.name] is not None}
    if demo and (train or dev):
        raise InputError("--demo brings its own pairs; leave out --train and --dev")
    if demo:
        train, dev, chosen = demo_data.TRAIN, demo_data.DEV, demo_data.SETTINGS | chosen
    if train is None:
        raise InputError(
            "repeat the run's whole command, and add --resume"
            if resume
            else "give --train FILE, or --demo to try the built-in pairs"
        )
    settings = Settings(**chosen)
    _set_up_messages()
    keep_freed_memory()
    result = training.train(
        train,
        out,
        settings,
        dev=dev,
        columns=Columns(text_a, text_b, label),
        resume=resume,
        overwrite=overwrite,
        compiled=compiled,
        checkpoint_seconds=checkpoint_seconds,
        progress=True,
    )
    if os.environ.get("RANK", "0") == "0":
        typer.echo(f"epoch {result['epoch']} is best on dev, and is saved in {out}")
        _print_scores(result)


def evaluate(
    run: Run,
    file: Annotated[Path, Argument(metavar="FILE", help="Labelled pairs.")],
    as_json: Json = False,
    text_a: TextA = None,
    text_b: TextB = None,
    label: Label = None,
) -> None:
    """Print a run's accuracy, precision, recall and F1 on a file."""
    pairs = training.read_pairs(file, Columns(text_a, text_b, label))
    _set_up_messages()
    result = training.Matcher(run, progress=True).evaluate(pairs)
    if as_json:
        typer.echo(json.dumps(result))
    else:
        _print_scores(result)


def predict(
    run: Run,
    inputs: Annotated[
        list[str], Argument(metavar="SENTENCE SENTENCE | FILE", help="What to score.")
    ],
    attention: Annotated[bool, Option("--attention", help="Show each token's weight.")] = False,
    as_json: Json = False,
    text_a: TextA = None,
    text_b: TextB = None,
) -> None:
    """Score two sentences, or print a file's pairs as CSV with their scores."""
    if len(inputs) > 2:
        raise InputError("give one file, or two sentences, each in quotes")
    if len(inputs) == 2:
        pairs = training.Pairs(inputs[:1], inputs[1:])
    else:
        pairs = training.read_pairs(inputs[0], Columns(text_a, text_b), labelled=False)
    _set_up_messages()
    predictions = training.Matcher(run, progress=True).predict(pairs, attention=attention)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if as_json:
        for prediction in predictions:
            typer.echo(json.dumps(_record(prediction), ensure_ascii=False))
    elif len(inputs) == 2:
        (only,) = predictions
        typer.echo(f"{'same' if only.same else 'different'} (probability {only.probability:.4f})")
        for weights in filter(None, (only.attention_a, only.attention_b)):
            typer.echo(_cell(weights))
    else:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(_record(predictions[0]))
        writer.writerows(map(_cell, _record(prediction).values()) for prediction in predictions)


def _set_up_messages() -> None:
    """Show our notes on standard error, in place of transformers' loading reports."""
    from transformers.utils import logging as transformers_logging

    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    log = logging.getLogger(training.__name__)
    log.setLevel(logging.INFO)
    log.handlers = [_Notes()]


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(record.getMessage(), err=True)


def _print_scores(result: dict[str, Any]) -> None:
    names = list(result["at_half"])
    typer.echo(f"{result['pairs']:,} pairs")
    typer.echo(f"{'threshold':<18}" + "".join(f"{name:>11}" for name in names))
    rows = {f"{result['threshold']:.4f} (from dev)": result, "0.5": result["at_half"]}
    for title, scores in rows.items():
        typer.echo(f"{title:<18}" + "".join(f"{scores[name]:>11.2%}" for name in names))


def _record(prediction: "Prediction") -> dict[str, Any]:
    return {name: value for name, value in asdict(prediction).items() if value is not None}


def _cell(value: str | float | list[tuple[str, float]]) -> str:
    """Format a value so that neither a terminal nor a spreadsheet acts on a user's text."""
    if isinstance(value, int | float):
        return f"{value:.6g}"
    if isinstance(value, list):
        value = "  ".join(f"{token} {weight:.3f}" for token, weight in value)
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
