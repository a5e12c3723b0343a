"""`fastrnn eval` and `fastrnn predict`."""

import csv
import io
import json
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from fastrnn import training
from fastrnn.cli.options import Label, TextA, TextB
from fastrnn.cli.output import print_scores, set_up_messages
from fastrnn.errors import InputError
from fastrnn.training import Columns

if TYPE_CHECKING:
    from fastrnn.training.runs.matcher import Prediction

Run = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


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
    set_up_messages()
    result = training.Matcher(run, progress=True).evaluate(pairs)
    if as_json:
        typer.echo(json.dumps(result))
    else:
        print_scores(result)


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
    set_up_messages()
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
