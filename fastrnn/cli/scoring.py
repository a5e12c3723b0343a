"""`fastrnn eval` and `fastrnn predict`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastrnn import training
from fastrnn.cli.options import (
    Freeze,
    Json,
    LabelOptions,
    Run,
    TableOptions,
    dtype_of,
    with_options,
)
from fastrnn.cli.output import as_cell, print_records, print_scores, set_up_messages
from fastrnn.errors import InputError


@with_options(LabelOptions)
def evaluate(
    run: Run,
    file: Annotated[Path, Argument(metavar="FILE", help="Labelled pairs.")],
    as_json: Json = False,
    freeze: Freeze = None,
    **shared: Any,
) -> None:
    """Print a run's accuracy, precision, recall, F1 and average precision on a file."""
    set_up_messages()
    pairs = training.read_pairs(file, LabelOptions(**shared).columns())
    result = training.Matcher(run, progress=True, freeze=dtype_of(freeze)).evaluate(pairs)
    if as_json:
        typer.echo(json.dumps(result))
    else:
        print_scores(result)


@with_options(TableOptions)
def predict(
    run: Run,
    inputs: Annotated[
        list[str], Argument(metavar="SENTENCE SENTENCE | FILE", help="What to score.")
    ],
    attention: Annotated[bool, Option("--attention", help="Show each token's weight.")] = False,
    as_json: Json = False,
    freeze: Freeze = None,
    **shared: Any,
) -> None:
    """Score two sentences, or print a file's rows as CSV with their scores."""
    from fastrnn.training.data.pairs import find_pairs

    if len(inputs) > 2:
        raise InputError("give one file, or two sentences, each in quotes")
    set_up_messages()
    if len(inputs) == 2:
        pairs, others = training.Pairs(inputs[:1], inputs[1:]), []
    else:
        pairs, layout, used = find_pairs(inputs[0], TableOptions(**shared).columns(), False)
        others = layout.others(used)
    predictions = training.Matcher(run, progress=True, freeze=dtype_of(freeze)).predict(
        pairs, attention=attention
    )
    if len(inputs) == 2 and not as_json:
        (only,) = predictions
        typer.echo(f"{'same' if only.same else 'different'} (probability {only.probability:.4f})")
        for weights in filter(None, (only.attention_a, only.attention_b)):
            typer.echo(as_cell(weights))
        return
    own = [name for name, value in vars(predictions[0]).items() if value is not None]
    rows = (
        [*(getattr(prediction, name) for name in own), *(cells[i] for _, cells in others)]
        for i, prediction in enumerate(predictions)
    )
    print_records([*own, *(name for name, _ in others)], rows, as_json)
