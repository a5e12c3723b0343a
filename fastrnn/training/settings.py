"""What a user chooses about a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fastrnn.errors import InputError

CHECKPOINT_SECONDS = 300.0
TIMING_SECONDS = 20.0
MAX_WIDTH = 8192
MAX_LENGTH = 8192
PAPER = {"max_length": 25, "negatives": 0.0}  # what `compare` takes for settings left as None
NEGATIVES = 1.0

WORD_MODELS = ("siamese-lstm", "abcnn", "esim", "bimpm", "capsule-bigru", "sla")
BERT_MODELS = ("bsl", "bsla")
MODELS = (*WORD_MODELS, *BERT_MODELS)


class Columns(NamedTuple):
    """How to read a table. Whatever is left as None is found from the table, or asked for.

    Columns go by name, or by number from 1.
    """

    text_a: str | None = None
    text_b: str | None = None
    label: str | None = None
    positive: str | None = None
    """The label that means "the same", where labels are not 1 and 0."""
    header: bool | None = None
    """Whether the first row holds the columns' names."""
    encoding: str | None = None
    sheet: str | None = None
    """Which sheet of a workbook."""


_RANGES = {
    "epochs": (1, math.inf),
    "batch_size": (1, math.inf),
    "max_length": (3, MAX_LENGTH),
    "hidden_size": (1, MAX_WIDTH),
    "embedding_size": (1, MAX_WIDTH),
    "encoder_lr": (0, math.inf),
    "lr": (0, math.inf),
    "head_lr": (0, math.inf),
    "weight_decay": (0, math.inf),
    "warmup": (0, 1),
    "negatives": (0, math.inf),
    "clip": (0, math.inf),
    "holdout": (0, 1),
    "max_pairs": (1, math.inf),
    "max_dev_pairs": (1, math.inf),
    "seed": (0, 2**32 - 1),
}
_CHOICES = {"model": MODELS, "head": ("pooled", "aligned"), "precision": ("auto", "fp32", "bf16")}
_ONLY_FOR = {
    "encoder": BERT_MODELS,
    "vectors": WORD_MODELS,
    "embedding_size": WORD_MODELS,
    "head": ("sla", "bsla"),
    "negatives": ("siamese-lstm", "sla", *BERT_MODELS),
}


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result, apart from the data.

    docs/training.md describes each field, as the option of its name.
    """

    model: str = "bsla"
    encoder: str | None = None
    epochs: int = 20
    batch_size: int = 64
    max_length: int | None = None  # becomes the length of the longest training sentence
    hidden_size: int | None = None
    head: str = "pooled"
    encoder_lr: float = 3e-5
    lr: float | None = None  # becomes the model's default
    head_lr: float = 2e-3
    weight_decay: float = 0.01
    warmup: float = 0.1
    clip: float = 1.0
    precision: str = "auto"
    holdout: float = 0.1
    max_pairs: int | None = None
    max_dev_pairs: int | None = None
    seed: int = 0
    vectors: str | None = None
    embedding_size: int | None = None
    negatives: float | None = (
        None  # becomes NEGATIVES, for a model that has a vector for a sentence
    )

    def __post_init__(self) -> None:
        if self.lr is None:
            object.__setattr__(self, "lr", 2e-4 if self.model in BERT_MODELS else 2e-3)
        if self.vectors is not None:
            object.__setattr__(self, "vectors", str(self.vectors))
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (low <= value <= high and math.isfinite(value)):
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise InputError(f"{option(name)} must be {bounds}, not {value}")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{option(name)} must be {' or '.join(choices)}, not {value!r}")
        for name, models in _ONLY_FOR.items():
            if self.model not in models and getattr(self, name) not in (getattr(Settings, name), 0):
                raise InputError(f"{option(name)} is for {', '.join(models)}; not for {self.model}")
        if self.negatives and self.head == "aligned":
            raise InputError("--negatives needs the pooled head")

    def filled(self, values: Mapping[str, Any]) -> "Settings":
        """Return these settings, with each of `PAPER`'s fields that is None taken from `values`."""
        return replace(self, **{n: values[n] for n in PAPER if getattr(self, n) is None})


def applicable(model: str, chosen: dict[str, Any]) -> dict[str, Any]:
    """Return those of the `chosen` settings that `model` has."""
    return {name: value for name, value in chosen.items() if model in _ONLY_FOR.get(name, [model])}


def option(field: str) -> str:
    """Return the command-line option that sets a field of `Settings` or `Columns`."""
    return "--" + field.replace("_", "-")
