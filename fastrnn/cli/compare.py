"""`fastrnn compare`."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fastrnn import training
from fastrnn.cli import options as o
from fastrnn.cli.output import set_up_messages
from fastrnn.errors import InputError
from fastrnn.training import Columns, Settings
from fastrnn.training.memory import keep_freed_memory
from fastrnn.training.settings import CHECKPOINT_SECONDS, MODELS, TIMING_SECONDS, applicable


def compare(
    train: Annotated[Path, Option(help=o.TRAIN_HELP)],
    out: Annotated[Path, Option(help="The folder for the runs and the report.")],
    dev: o.Dev = None,
    test: Annotated[Path | None, Option(help="Pairs for the reported scores.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start the models afresh.")] = False,
    timing_seconds: Annotated[
        float, Option(help="How long to time each model beside stock modules.")
    ] = TIMING_SECONDS,
    models: Annotated[
        list[str] | None,
        o.panel(
            "Model", f"Some of {', '.join(MODELS)}.", "--models", "--model", show_default="all"
        ),
    ] = None,
    encoder: o.Encoder = None,
    vectors: o.Vectors = None,
    embedding_size: o.EmbeddingSize = None,
    max_length: o.MaxLength = Settings.max_length,
    hidden_size: o.HiddenSize = None,
    head: o.Head = Settings.head,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    encoder_lr: o.EncoderRate = Settings.encoder_lr,
    lr: o.Rate = None,
    head_lr: o.HeadRate = Settings.head_lr,
    weight_decay: o.WeightDecay = Settings.weight_decay,
    warmup: o.Warmup = Settings.warmup,
    clip: o.Clip = Settings.clip,
    precision: o.Precision = Settings.precision,
    seed: o.Seed = Settings.seed,
    compiled: o.Compiled = None,
    checkpoint_seconds: o.CheckpointSeconds = CHECKPOINT_SECONDS,
    max_pairs: o.MaxPairs = None,
    max_dev_pairs: o.MaxDevPairs = None,
    max_test_pairs: Annotated[int | None, o.panel("Data", "Likewise for the test pairs.")] = None,
    text_a: o.TextA = None,
    text_b: o.TextB = None,
    label: o.Label = None,
) -> None:
    """Train several models on the same pairs, and report their scores and training times.

    Without --dev or --test, they are drawn from --train, 9:1:1 and balanced. Repeat the command to
    go on after a stop.
    """
    chosen = o.chosen_settings(locals())
    names = re.findall(r"[^,\s]+", ",".join(models or MODELS).lower())
    if unknown := [name for name in names if name not in MODELS]:
        raise InputError(f"--models takes {', '.join(MODELS)}; not {unknown[0]!r}")
    settings = [Settings(model=name, **applicable(name, chosen)) for name in names]
    set_up_messages()
    keep_freed_memory()
    from fastrnn.training.report import summary

    try:
        tables = training.compare(
            train,
            out,
            settings,
            dev=dev,
            test=test,
            columns=Columns(text_a, text_b, label),
            max_test_pairs=max_test_pairs,
            timing_seconds=timing_seconds,
            overwrite=overwrite,
            compiled=compiled,
            checkpoint_seconds=checkpoint_seconds,
            progress=True,
        )
    except KeyboardInterrupt:
        typer.echo(f"repeat the command{' without --overwrite' * overwrite} to go on", err=True)
        raise
    for table in summary(tables).values():
        typer.echo(f"\n{table}")
    typer.echo(f"\nthe report is {out / 'report.md'}")
