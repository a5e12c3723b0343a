"""Options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Argument, Option

from fastrnn.training import Columns, Settings
from fastrnn.training.settings import CHECKPOINT_SECONDS, NEGATIVES


def panel(name: str, help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=name, **more)


TRAIN_HELP = "Labelled pairs: TSV, CSV, JSON, Parquet or Excel."
Run = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


class Frozen(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    int8 = "int8"


Freeze = Annotated[Frozen | None, Option(help="Pack the recurrent layers once, for the CPU.")]


def dtype_of(choice: Frozen | None) -> Any:
    return choice and getattr(torch, choice.value)


@dataclass
class TableOptions:
    """The options of every command that reads a table."""

    text_a: Annotated[
        str | None, panel("Data", "The first sentence's column: name, or number from 1.")
    ] = None
    text_b: Annotated[str | None, panel("Data", "The second sentence's column.")] = None
    header: Annotated[
        bool | None, panel("Data", "Whether the first row holds names.", "--header/--no-header")
    ] = None
    encoding: Annotated[str | None, panel("Data", "Such as utf-8, cp1252 or gbk.")] = None
    sheet: Annotated[str | None, panel("Data", "Which sheet of a workbook.")] = None

    def columns(self) -> Columns:
        return Columns(*map(vars(self).get, Columns._fields))


@dataclass
class LabelOptions(TableOptions):
    label: Annotated[str | None, panel("Data", "The label's column.")] = None
    positive: Annotated[str | None, panel("Data", "The label that means 'the same'.")] = None


@dataclass
class TrainingOptions(LabelOptions):
    """The options of both `train` and `compare`."""

    dev: Annotated[Path | None, Option(help="Pairs that choose the epoch and threshold.")] = None
    encoder: Annotated[
        str | None, panel("Model", "For bsl and bsla: a Hugging Face name, or a folder.")
    ] = None
    vectors: Annotated[str | None, panel("Model", "For the others: a word2vec or GloVe file.")] = (
        None
    )
    embedding_size: Annotated[
        int | None, panel("Model", "The width of learnt embeddings.", show_default="300")
    ] = None
    max_length: Annotated[
        int | None,
        panel("Model", "Tokens of a sentence to train on.", show_default="all; 25 in compare"),
    ] = None
    hidden_size: Annotated[
        int | None, panel("Model", "The layers' size.", show_default="the model's own")
    ] = None
    head: Annotated[str, panel("Model", "For sla and bsla: pooled or aligned.")] = Settings.head
    epochs: Annotated[
        int | None, panel("Training", "Passes over the data.", show_default=str(Settings.epochs))
    ] = None
    batch_size: Annotated[
        int | None, panel("Training", "Pairs per step.", show_default=str(Settings.batch_size))
    ] = None
    encoder_lr: Annotated[float, panel("Training", "The encoder's peak rate.")] = (
        Settings.encoder_lr
    )
    lr: Annotated[
        float | None,
        panel("Training", "The other layers' peak rate.", show_default="2e-4 with BERT, else 2e-3"),
    ] = None
    head_lr: Annotated[float, panel("Training", "The head's peak rate.")] = Settings.head_lr
    weight_decay: Annotated[float, panel("Training", "AdamW's decay.")] = Settings.weight_decay
    warmup: Annotated[float, panel("Training", "The share of warm-up steps.")] = Settings.warmup
    clip: Annotated[float, panel("Training", "Largest gradient norm; 0 for any.")] = Settings.clip
    negatives: Annotated[
        float | None,
        panel(
            "Training",
            "The weight of the loss for search.",
            show_default=f"{NEGATIVES:g}; 0 in compare",
        ),
    ] = None
    precision: Annotated[str, panel("Training", "auto, fp32 or bf16.")] = Settings.precision
    seed: Annotated[int, panel("Training", "Seeds weights, order and dropout.")] = Settings.seed
    compiled: Annotated[
        bool | None,
        panel("Training", "Use torch.compile.", "--compile/--no-compile", show_default="on a GPU"),
    ] = None
    checkpoint_seconds: Annotated[
        float, panel("Training", "Time between checkpoints within an epoch.", min=0)
    ] = CHECKPOINT_SECONDS
    max_pairs: Annotated[int | None, panel("Data", "Train on a random sample this large.")] = None
    max_dev_pairs: Annotated[int | None, panel("Data", "Likewise for the dev pairs.")] = None

    def settings(self) -> dict[str, Any]:
        """Return the fields of `Settings` that have a value here."""
        values = {field.name: vars(self).get(field.name) for field in fields(Settings)}
        return {name: value for name, value in values.items() if value is not None}

    def keywords(self) -> dict[str, Any]:
        """Return the rest, as `training.train` and `training.compare` take it."""
        return {
            "dev": self.dev,
            "columns": self.columns(),
            "compiled": self.compiled,
            "checkpoint_seconds": self.checkpoint_seconds,
            "progress": True,
        }


def with_options(options: type) -> Callable[[Any], Any]:
    """Show Typer the fields of `options` in place of a command's final `**shared`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        *own, _ = inspect.signature(command).parameters.values()
        shared = inspect.signature(options).parameters.values()
        vars(command)["__signature__"] = inspect.Signature([*own, *shared])
        return command

    return decorate
