"""How far back the example's language model remembers: `python -m benchmarks.recall`.

A sequence opens with one of eight symbols, goes on with noise, and must end by naming that symbol.
"""

from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

from examples.language_model import Cell, Init, LanguageModel

SYMBOLS, HIDDEN, BATCH = 8, 32, 32
DELAYS = (5, 10, 20, 40, 80, 160)
SOLVED = 0.95
# Name -> cell, initialisation, and the starting bias of the gate that keeps the old state.
CONTENDERS: dict[str, tuple[Cell, Init, float | None]] = {
    "RNN": ("rnn", "default", None),
    "RNN, orthogonal": ("rnn", "orthogonal", None),
    "GRU": ("gru", "default", None),
    "LSTM": ("lstm", "default", None),
    "LSTM, orthogonal": ("lstm", "orthogonal", None),
    "GRU, gate bias 3": ("gru", "default", 3.0),
    "LSTM, gate bias 3": ("lstm", "default", 3.0),
}


def draw(delay: int, count: int) -> Tensor:
    ids = torch.randint(SYMBOLS, 2 * SYMBOLS, (1 + delay, count))
    ids[0] -= SYMBOLS
    return ids


def accuracy(name: str, delay: int, steps: int, seed: int) -> float:
    """Train afresh, until the task is solved or for `steps`, and score new sequences."""
    torch.manual_seed(seed)
    cell, init, gate_bias = CONTENDERS[name]
    model = LanguageModel(nn.Embedding(2 * SYMBOLS, HIDDEN), HIDDEN, cell, init)
    model.dropout.p = model.rnn.dropout = 0.0
    if gate_bias is not None:
        for bias in (model.rnn.bias_ih_l0, model.rnn.bias_ih_l1):
            nn.init.constant_(bias[HIDDEN : 2 * HIDDEN], gate_bias)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for step in range(1, steps + 1):
        ids = draw(delay, BATCH)
        optimizer.zero_grad()
        F.cross_entropy(model(ids)[0][-1], ids[0]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 100 == 0 or step == steps:
            with torch.no_grad():
                ids = draw(delay, 500)
                right = (model(ids)[0][-1].argmax(1) == ids[0]).float().mean().item()
            if right >= SOLVED:
                break
    return right


def main(
    steps: Annotated[int, typer.Option(min=1)] = 3000,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Print, for each cell and seed, the longest delay learnt before the first failure."""
    for name in CONTENDERS:
        reached = []
        for seed in range(seeds):
            longest = 0
            for delay in DELAYS:
                if accuracy(name, delay, steps, seed) < SOLVED:
                    break
                longest = delay
            reached.append(longest)
        print(f"| {name} | {', '.join(map(str, reached))} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
