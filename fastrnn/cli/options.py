"""Options that several commands share."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fastrnn.training import Settings


def panel(name: str, help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=name, **more)


TRAIN_HELP = "Labelled pairs: TSV, CSV or JSON Lines."
Dev = Annotated[Path | None, Option(help="Pairs that choose the epoch and threshold.")]

Encoder = Annotated[
    str | None, panel("Model", "For bsl and bsla: a Hugging Face name, or a folder.")
]
Vectors = Annotated[str | None, panel("Model", "For the others: a word2vec or GloVe file.")]
EmbeddingSize = Annotated[
    int | None, panel("Model", "The width of learnt embeddings.", show_default="300")
]
MaxLength = Annotated[int, panel("Model", "Tokens kept per sentence.")]
HiddenSize = Annotated[
    int | None, panel("Model", "The layers' size.", show_default="the model's own")
]
Head = Annotated[str, panel("Model", "For sla and bsla: pooled or aligned.")]

Epochs = Annotated[
    int | None, panel("Training", "Passes over the data.", show_default=str(Settings.epochs))
]
BatchSize = Annotated[
    int | None, panel("Training", "Pairs per step.", show_default=str(Settings.batch_size))
]
EncoderRate = Annotated[float, panel("Training", "The encoder's peak rate.")]
Rate = Annotated[
    float | None,
    panel("Training", "The other layers' peak rate.", show_default="2e-4 with BERT, else 2e-3"),
]
HeadRate = Annotated[float, panel("Training", "The head's peak rate.")]
WeightDecay = Annotated[float, panel("Training", "AdamW's decay.")]
Warmup = Annotated[float, panel("Training", "The share of warm-up steps.")]
Clip = Annotated[float, panel("Training", "Largest gradient norm; 0 for any.")]
Precision = Annotated[str, panel("Training", "auto, fp32 or bf16.")]
Seed = Annotated[int, panel("Training", "Seeds weights, order and dropout.")]
Compiled = Annotated[
    bool | None,
    panel("Training", "Use torch.compile.", "--compile/--no-compile", show_default="on a GPU"),
]
CheckpointSeconds = Annotated[
    float, panel("Training", "Time between checkpoints within an epoch.", min=0)
]

MaxPairs = Annotated[int | None, panel("Data", "Train on a random sample this large.")]
MaxDevPairs = Annotated[int | None, panel("Data", "Likewise for the dev pairs.")]
TextA = Annotated[str | None, panel("Data", "The first sentence's column: name, or number from 1.")]
TextB = Annotated[str | None, panel("Data", "The second sentence's column.")]
Label = Annotated[str | None, panel("Data", "The label's column.")]


def chosen_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Pick the fields of `Settings` out of a command's arguments."""
    return {f.name: given[f.name] for f in fields(Settings) if given.get(f.name) is not None}
