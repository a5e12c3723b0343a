"""`fastrnn train`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fastrnn import training
from fastrnn.cli.options import TRAIN_HELP, TrainingOptions, panel, with_options
from fastrnn.cli.output import print_scores, set_up_messages
from fastrnn.errors import InputError
from fastrnn.training import Settings
from fastrnn.training import demo as demo_data
from fastrnn.training.runs.allocator import keep_freed_memory
from fastrnn.training.settings import MODELS, applicable


@with_options(TrainingOptions)
def train(
    out: Annotated[Path, Option(help="The run folder to write.")],
    train: Annotated[Path | None, Option(help=TRAIN_HELP)] = None,
    demo: Annotated[bool, Option("--demo", help="Train a tiny encoder on built-in pairs.")] = False,
    start_from: Annotated[Path | None, Option("--from", help="Go on from a run's model.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    model: Annotated[
        str | None, panel("Model", f"One of {', '.join(MODELS)}.", show_default=Settings.model)
    ] = None,
    holdout: Annotated[
        float, panel("Data", "The share held out without --dev.")
    ] = Settings.holdout,
    **shared: Any,
) -> None:
    """Train a model that tells whether two sentences mean the same."""
    options = TrainingOptions(**shared)
    if start_from is not None:
        from fastrnn.training.runs.folder import RunFolder

        earlier = RunFolder(start_from).read_manifest()["settings"].model
        if model not in (None, earlier):
            raise InputError(f"--from brings its own --model, {earlier}; leave that out")
        model = earlier
    model = model or Settings.model
    chosen = {**options.settings(), "model": model, "holdout": holdout}
    if demo and (train or options.dev):
        raise InputError("--demo brings its own pairs; leave out --train and --dev")
    if demo:
        train, options.dev = demo_data.TRAIN, demo_data.DEV
        chosen = applicable(model, demo_data.SETTINGS) | chosen
    if train is None:
        raise InputError(
            "repeat the run's whole command, and add --resume"
            if resume
            else "give --train FILE, or --demo to try the built-in pairs"
        )
    settings = Settings(**chosen)
    set_up_messages()
    keep_freed_memory()
    leads = os.environ.get("RANK", "0") == "0"
    try:
        result = training.train(
            train,
            out,
            settings,
            start_from=start_from,
            resume=resume,
            overwrite=overwrite,
            **options.keywords(),
        )
    except KeyboardInterrupt:
        if leads:
            typer.echo("add --resume to go on", err=True)
        raise
    if leads:
        typer.echo(f"epoch {result['epoch']} is best on dev, and is saved in {out}")
        print_scores(result)
