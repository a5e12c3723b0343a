"""One BSLA training step, from the paper's way to fastrnn's, an ingredient at a time."""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertConfig, BertModel

import fastrnn
from fastrnn.models import BSLA
from fastrnn.models.stock import StockLayer
from fastrnn.training import Settings
from fastrnn.training.data.tokens import Tokens, send
from fastrnn.training.runs.step import Step, parameter_groups, prefers_bf16
from fastrnn.training.settings import PAPER

# Tokens -> sentences of that length in LCQMC's training file, as bert-base-chinese cuts them,
# with [CLS] and [SEP] and truncated to 25. The mean is 12.73.
LCQMC_LENGTHS = {
    4: 13, 5: 15, 6: 965, 7: 4045, 8: 26782, 9: 45945, 10: 59640, 11: 68854, 12: 66515,
    13: 53125, 14: 41629, 15: 29563, 16: 21447, 17: 15257, 18: 7480, 19: 6019, 20: 4827,
    21: 3822, 22: 3358, 23: 2856, 24: 2314, 25: 13061,
}  # fmt: skip
CHINESE_VOCABULARY = 21128


@dataclass(frozen=True)
class Ingredients:
    """The defaults are the paper's way: stock modules in fp32 that all read the padding."""

    bf16: bool = False
    fused_adamw: bool = False
    ragged_lstm: bool = False
    compiled_encoder: bool = False
    packed_encoder: bool = False
    kernels: bool = False
    cheap_dropout: bool = False


def contenders(
    full: bool = False, device: str = "cpu", config: BertConfig | None = None
) -> dict[str, Callable[[], Tensor]]:
    """Return name -> a whole step on one typical batch of 64 pairs, which returns its loss.

    "paper-style", "best stock" and "fastrnn" are always there. A name that starts with "+" adds
    one ingredient to the entry above it. `full` adds the slow ones, among them the "stock, ..."
    candidates for the title of best stock. All share one set of weights, to save memory.
    `config` stands in for BERT-base.
    """
    torch.manual_seed(0)
    config = config or BertConfig(vocab_size=CHINESE_VOCABULARY)
    model = BSLA(BertModel(config)).to(device)
    tokens, labels = typical_batch(config.vocab_size)
    gpu = torch.device(device).type == "cuda"
    bf16 = prefers_bf16(torch.device(device))

    ladder = {"paper-style": Ingredients()}
    if full and bf16:
        ladder["+ bf16"] = Ingredients(bf16=True)
    if full:
        ladder["stock, padded LSTM"] = Ingredients(bf16=bf16, fused_adamw=True)
    eager = Ingredients(bf16=bf16, fused_adamw=True, ragged_lstm=True)
    if full:
        ladder["stock, eager" if gpu else "stock, compiled"] = replace(
            eager, compiled_encoder=not gpu
        )
    ladder["best stock"] = best = replace(eager, compiled_encoder=gpu)
    ladder["+ packing"] = packed = replace(best, packed_encoder=True)
    ladder["+ fastrnn kernels"] = fused = replace(packed, kernels=True)
    if not gpu:
        ladder["+ 16-bit dropout draws"] = replace(fused, cheap_dropout=True)

    trainer = Step(model, Settings(), compiled=gpu)
    # AdamW's moments are a gigabyte. Its fused and plain forms keep step counts differently.
    moments = {True: trainer.optimizer.state, False: copy.copy(trainer.optimizer.state)}
    steps = {
        name: _plain_step(model, chosen, tokens, labels, moments[chosen.fused_adamw])
        for name, chosen in ladder.items()
    }
    everything = np.arange(len(tokens))
    steps["fastrnn"] = lambda: trainer(tokens, labels, everything)[0] / len(tokens)
    return steps


def typical_batch(vocabulary: int) -> tuple[Tokens, np.ndarray]:
    """Random tokens and labels, with lengths at evenly spaced quantiles of LCQMC's."""
    rng, sentences, steps = np.random.default_rng(0), 2 * Settings.batch_size, PAPER["max_length"]
    population = np.repeat(list(LCQMC_LENGTHS), list(LCQMC_LENGTHS.values()))
    picks = ((np.arange(sentences) + 0.5) / sentences * len(population)).astype(int)
    lengths = rng.permutation(population[picks]).reshape(2, -1)
    ids = rng.integers(1, vocabulary, lengths.sum())
    return Tokens(ids, lengths, steps), rng.integers(0, 2, Settings.batch_size)


def _plain_step(
    shared: BSLA, chosen: Ingredients, tokens: Tokens, labels: np.ndarray, moments: defaultdict
) -> Callable[[], Tensor]:
    """The usual hand-written loop around a copy of `shared` that keeps its parameters."""
    model = copy.deepcopy(shared, {id(p): p for p in shared.parameters()})
    model.encoder.packs = chosen.packed_encoder
    model.encoder.cheap_dropout = chosen.cheap_dropout
    if not chosen.kernels:
        lengths = torch.from_numpy(tokens.lengths.flatten()) if chosen.ragged_lstm else None
        model.register_module("lstm", StockLayer(model.lstm, lengths))
    if chosen.compiled_encoder:
        model.encoder.compile(mode="reduce-overhead")
    settings, device = Settings(), next(model.parameters()).device
    optimizer = torch.optim.AdamW(
        parameter_groups(model, settings), fused=chosen.fused_adamw or None
    )
    optimizer.state = moments

    def step() -> Tensor:
        batch = tokens.batch(np.arange(len(tokens)), model, device)
        target = send(torch.from_numpy(labels).float(), device)
        if chosen.compiled_encoder:
            torch.compiler.cudagraph_mark_step_begin()
        with nullcontext() if chosen.kernels else fastrnn.backend("reference"):
            with torch.autocast(device.type, torch.bfloat16, enabled=chosen.bf16):
                loss = F.binary_cross_entropy_with_logits(model(*batch).float(), target)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
