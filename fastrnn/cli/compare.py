"""`fastrnn compare`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fastrnn import training
from fastrnn.cli.options import TRAIN_HELP, TrainingOptions, panel, with_options
from fastrnn.cli.output import set_up_messages
from fastrnn.errors import InputError
from fastrnn.training import Settings
from fastrnn.training.runs.allocator import keep_freed_memory
from fastrnn.training.settings import MODELS, TIMING_SECONDS, applicable


@with_options(TrainingOptions)
def compare(
    train: Annotated[Path, Option(help=TRAIN_HELP)],
    out: Annotated[Path, Option(help="The folder for the runs and the report.")],
    test: Annotated[Path | None, Option(help="Pairs for the reported scores.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start the models afresh.")] = False,
    timing_seconds: Annotated[
        float, Option(help="How long to time each model beside stock modules.")
    ] = TIMING_SECONDS,
    models: Annotated[
        list[str] | None,
        panel("Model", f"Some of {', '.join(MODELS)}.", "--models", "--model", show_default="all"),
    ] = None,
    max_test_pairs: Annotated[
        int | None, panel("Data", "Test on a random sample this large.")
    ] = None,
    **shared: Any,
) -> None:
    """Train several models on the same pairs, and report their scores and training times.

    Without --dev or --test, they are drawn from --train, 9:1:1 and balanced.

    Repeat the command to go on after a stop.
    """
    options = TrainingOptions(**shared)
    names = re.findall(r"[^,\s]+", ",".join(models or MODELS).lower())
    if unknown := [name for name in names if name not in MODELS]:
        raise InputError(f"--models takes {', '.join(MODELS)}; not {unknown[0]!r}")
    settings = [Settings(model=name, **applicable(name, options.settings())) for name in names]
    set_up_messages()
    keep_freed_memory()
    from fastrnn.training.experiment.report import summary

    try:
        tables = training.compare(
            train,
            out,
            settings,
            test=test,
            max_test_pairs=max_test_pairs,
            timing_seconds=timing_seconds,
            overwrite=overwrite,
            **options.keywords(),
        )
    except KeyboardInterrupt:
        typer.echo(f"repeat the command{' without --overwrite' * overwrite} to go on", err=True)
        raise
    for table in summary(tables).values():
        typer.echo(f"\n{table}")
    typer.echo(f"\nthe report is {out / 'report.md'}")
