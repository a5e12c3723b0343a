"""What a user chooses about a run."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastrnn.errors import InputError

CHECKPOINT_SECONDS = 300.0
TIMING_SECONDS = 20.0
MAX_WIDTH = 8192

WORD_MODELS = ("siamese-lstm", "abcnn", "esim", "bimpm", "capsule-bigru", "sla")
BERT_MODELS = ("bsl", "bsla")
MODELS = (*WORD_MODELS, *BERT_MODELS)


class Columns(NamedTuple):
    """Columns by name or by number from 1. Those left as None are found from the file."""

    text_a: str | None = None
    text_b: str | None = None
    label: str | None = None


_RANGES = {
    "epochs": (1, math.inf),
    "batch_size": (1, math.inf),
    "max_length": (3, 8192),
    "hidden_size": (1, MAX_WIDTH),
    "embedding_size": (1, MAX_WIDTH),
    "encoder_lr": (0, math.inf),
    "lr": (0, math.inf),
    "head_lr": (0, math.inf),
    "weight_decay": (0, math.inf),
    "warmup": (0, 1),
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
}


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result, apart from the data.

    Run folders store these fields. A new one needs a default under which old runs are unchanged.
    """

    model: str = "bsla"
    encoder: str | None = None
    epochs: int = 20
    batch_size: int = 64
    max_length: int = 25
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
            if self.model not in models and getattr(self, name) != getattr(Settings, name):
                raise InputError(f"{option(name)} is for {', '.join(models)}; not for {self.model}")


def applicable(model: str, chosen: dict[str, Any]) -> dict[str, Any]:
    """Return those of the `chosen` settings that `model` has."""
    return {name: value for name, value in chosen.items() if model in _ONLY_FOR.get(name, [model])}


def option(field: str) -> str:
    """Return the command-line option that sets a field of `Settings` or `Columns`."""
    return "--" + field.replace("_", "-")
