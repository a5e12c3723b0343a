"""Time a model's training step on fastrnn and on stock modules, side by side."""

import os
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch

from fastrnn._bench import timing
from fastrnn.models import PairModel
from fastrnn.models.stock import StockModel
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.data.splits import sample
from fastrnn.training.data.tokens import tokenize
from fastrnn.training.runs.inference import infer
from fastrnn.training.runs.matcher import Matcher
from fastrnn.training.runs.step import Step

_BATCHES = 64
# TF32, which cuDNN uses by default, rounds to 10 bits.
_AGREEMENT = {"cpu": 1e-3, "cuda": 5e-2}


def step_times(matcher: Matcher, pairs: Pairs, seconds: float) -> dict[str, Any]:
    """Return each side's median seconds a step, and the conditions.

    Both sides are eager, and have the same weights, pairs, precision and optimiser. The learning
    rate is zero, which costs the same and keeps the weights equal.
    """
    settings = replace(matcher.settings, negatives=0.0)  # the stock copy has only the paper's loss
    rng = np.random.default_rng(settings.seed)
    pairs = sample(pairs, _BATCHES * settings.batch_size, rng)
    tokens, labels = tokenize(pairs, matcher.tokenizer, settings.max_length), np.array(pairs.labels)
    size = min(settings.batch_size, len(pairs))
    batches = rng.permutation(len(pairs))[: len(pairs) // size * size].reshape(-1, size)
    models: dict[str, PairModel] = {
        "fastrnn": matcher.model,
        "stock": StockModel(matcher.model),
    }
    ours, theirs = (
        next(infer(model, tokens, batches[0]))[1].sigmoid() for model in models.values()
    )
    device = ours.device
    # The mean, because a near tie in a maximum may fall either way for a single pair.
    if not (difference := (ours - theirs).abs().mean().item()) <= _AGREEMENT[device.type]:
        raise RuntimeError(f"{settings.model} differs from its stock copy by {difference:.2g}")

    def advance(step: Step, source: "cycle[np.ndarray]") -> None:
        step(tokens, labels, next(source), 0.0)

    steps = {name: Step(model.train(), settings) for name, model in models.items()}
    contenders = {name: partial(advance, step, cycle(batches)) for name, step in steps.items()}
    precision = "bf16" if steps["fastrnn"].bf16 else "fp32"
    return {
        **timing.medians(contenders, seconds),
        "conditions": f"{_hardware(device)}, {precision}",
    }


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"CPU with {vectors}, {torch.get_num_threads()} of {os.cpu_count()} threads"
