"""`fastrnn train`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fastrnn import training
from fastrnn.cli import options as o
from fastrnn.cli.output import print_scores, set_up_messages
from fastrnn.errors import InputError
from fastrnn.training import Columns, Settings
from fastrnn.training import demo as demo_data
from fastrnn.training.memory import keep_freed_memory
from fastrnn.training.settings import CHECKPOINT_SECONDS, MODELS, applicable


def train(
    out: Annotated[Path, Option(help="The run folder to write.")],
    train: Annotated[Path | None, Option(help=o.TRAIN_HELP)] = None,
    dev: o.Dev = None,
    demo: Annotated[bool, Option("--demo", help="Train a tiny encoder on built-in pairs.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the last checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    model: Annotated[str, o.panel("Model", f"One of {', '.join(MODELS)}.")] = Settings.model,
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
    holdout: Annotated[
        float, o.panel("Data", "The share held out without --dev.")
    ] = Settings.holdout,
    max_pairs: o.MaxPairs = None,
    max_dev_pairs: o.MaxDevPairs = None,
    text_a: o.TextA = None,
    text_b: o.TextB = None,
    label: o.Label = None,
) -> None:
    """Train a model that tells whether two sentences mean the same."""
    chosen = o.chosen_settings(locals())
    if demo and (train or dev):
        raise InputError("--demo brings its own pairs; leave out --train and --dev")
    if demo:
        train, dev = demo_data.TRAIN, demo_data.DEV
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
            dev=dev,
            columns=Columns(text_a, text_b, label),
            resume=resume,
            overwrite=overwrite,
            compiled=compiled,
            checkpoint_seconds=checkpoint_seconds,
            progress=True,
        )
    except KeyboardInterrupt:
        if leads:
            typer.echo("add --resume to go on", err=True)
        raise
    if leads:
        typer.echo(f"epoch {result['epoch']} is best on dev, and is saved in {out}")
        print_scores(result)
