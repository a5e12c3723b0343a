"""Tiny encoders and data, made offline."""

import random
from contextlib import suppress
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from fastrnn.training import Pairs, train
from fastrnn.training.data.tokens import Tokens
from fastrnn.training.runs.step import Step

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["cat", "dog", "bird", "fish", "red", "blue", "big", "old", "猫", "狗"]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tiny_config(kind="bert", **changes):
    sizes = {
        "vocab_size": len(SPECIAL + WORDS),
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "max_position_embeddings": 32,
        "initializer_range": 0.2,
    }
    return AutoConfig.for_model(kind, **sizes | changes)


def tiny_encoder(kind="bert", **changes):
    torch.manual_seed(0)
    return AutoModel.from_config(tiny_config(kind, **changes))


def toy_pairs(count, seed=0):
    """Two sentences mean the same when they are about the same animal."""
    rng = random.Random(seed)

    def about(animal):
        return " ".join([*rng.choices(WORDS[4:8], k=rng.randrange(3)), animal])

    animals = [rng.sample(WORDS[:4], 2) for _ in range(count)]
    return Pairs(
        [about(pair[i % 2]) for i, pair in enumerate(animals)],
        [about(pair[1]) for pair in animals],
        [i % 2 for i in range(count)],
    )


def write_pairs(path, pairs):
    rows = zip(pairs.text_a, pairs.text_b, pairs.labels, strict=True)
    path.write_text("".join(f"{a}\t{b}\t{label}\n" for a, b, label in rows), "utf-8")
    return path


def random_tokens(pairs, steps=25, seed=0):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, steps + 1, (2, pairs))
    return Tokens(rng.integers(5, 15, lengths.sum()), lengths, steps), rng.integers(0, 2, pairs)


def before_step(number, action):
    """Patch the trainer so that `action(step)` runs before its step `number`, counted from 1."""
    original, calls = Step.__call__, []

    def call(step, *args):
        calls.append(None)
        if len(calls) == number:
            action(step)
        return original(step, *args)

    return mock.patch.object(Step, "__call__", call)


def train_until(number, *args, **kwargs):
    """Leave a run as a crash before step `number` would."""

    def crash(step):
        raise SystemExit

    with before_step(number, crash), suppress(SystemExit):
        train(*args, checkpoint_seconds=0, **kwargs)
