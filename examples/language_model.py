"""A word-level language model: embedding, two recurrent layers with carried state, linear layer.

Without --text it reads the language reference that comes with Python.
"""

import math
import re
import sys
import time
import unicodedata
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any, Literal

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn
from typer import Option

import fastrnn
from fastrnn.errors import InputError

Cell = Literal["rnn", "gru", "lstm"]
Init = Literal["default", "xavier", "orthogonal"]

BATCH, STEPS, VOCABULARY = 32, 35, 10_000


class LanguageModel(nn.Module):
    def __init__(
        self, embedding: nn.Embedding, hidden: int, cell: Cell, init: Init, stock: bool = False
    ) -> None:
        super().__init__()
        layer = getattr(nn if stock else fastrnn, cell.upper())
        self.embedding, self.dropout = embedding, nn.Dropout(0.2)
        self.rnn = layer(embedding.embedding_dim, hidden, num_layers=2, dropout=0.2)
        self.output = nn.Linear(hidden, embedding.num_embeddings)
        if init != "default":
            fill = nn.init.orthogonal_ if init == "orthogonal" else nn.init.xavier_uniform_
            for name, parameter in self.rnn.named_parameters():
                for gate in parameter.detach().split(hidden):
                    fill(gate) if "weight" in name else gate.zero_()

    def forward(self, ids: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        states, state = self.rnn(self.dropout(self.embedding(ids)), state)
        return self.output(self.dropout(states)), state


def losses(model: LanguageModel, stream: Tensor) -> Iterator[Tensor]:
    """Yield the tokens' losses, window by window. The state carries on, and its gradient stops."""
    state = None
    for ids, targets in zip(stream[:-1].split(STEPS), stream[1:].split(STEPS), strict=True):
        logits, state = model(ids, state)
        yield F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        state = tuple(s.detach() for s in state) if isinstance(state, tuple) else state.detach()


@torch.no_grad()
def perplexity(model: LanguageModel, stream: Tensor) -> float:
    return math.exp(torch.cat(list(losses(model.eval(), stream))).mean().item())


def pretrained(words: list[str], path: Path) -> nn.Embedding:
    from fastrnn.training import read_vectors

    rows, table = read_vectors(path)
    embedding = nn.Embedding(len(words), table.shape[1])
    known = [i for i, word in enumerate(words) if word in rows]
    embedding.weight.data[known] = torch.tensor(
        table[[rows[words[i]] for i in known]] / table.std()
    )
    print(f"the vectors cover {len(known):,} of {len(words):,} words")
    return embedding


def main(
    text: Annotated[Path | None, Option(help="A UTF-8 text file.")] = None,
    vectors: Annotated[Path | None, Option(help="A word2vec or GloVe file.")] = None,
    cell: Cell = "lstm",
    init: Init = "default",
    hidden: Annotated[int, Option(min=1)] = 256,
    epochs: Annotated[int, Option(min=1)] = 4,
    stock: Annotated[bool, Option("--stock", help="Use torch.nn's layer.")] = False,
    seed: int = 0,
    plot: Path = Path("language-model.png"),
) -> None:
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    source = text.read_text("utf-8-sig") if text else "\n".join(dict.fromkeys(topics.values()))
    tokens = re.findall(
        r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+|[.,;:!?]",
        unicodedata.normalize("NFC", source).lower(),
    )
    if len(tokens) < 40 * BATCH:
        sys.exit(f"error: the text has {len(tokens)} words, and needs {40 * BATCH:,}")
    held = len(tokens) // 20
    counts = Counter(tokens[: -2 * held]).most_common(VOCABULARY - 1)
    words = ["<unknown>", *(word for word, count in counts if count > 1)]
    index = {word: i for i, word in enumerate(words)}
    ids = torch.tensor([index.get(token, 0) for token in tokens], device=device)
    train, dev, test = (
        part[: len(part) // BATCH * BATCH].view(BATCH, -1).T
        for part in ids.split([len(ids) - 2 * held, held, held])
    )
    print(f"{train.numel():,} training tokens, {len(words):,} words")

    embedding = pretrained(words, vectors) if vectors else nn.Embedding(len(words), hidden)
    model = LanguageModel(embedding, hidden, cell, init, stock).to(device)
    # Starting from the words' frequencies spares the recurrent layers from having to learn them.
    model.output.bias.data = F.log_softmax(
        (train.flatten().bincount(minlength=len(words)) + 1.0).log(), 0
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    norms, curve, best, started = [], [], model, time.perf_counter()
    for epoch in range(1, epochs + 1):
        for loss in losses(model.train(), train):
            optimizer.zero_grad()
            loss.mean().backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            optimizer.step()
        schedule.step()
        curve.append(perplexity(model, dev))
        if curve[-1] == min(curve):
            best = deepcopy(model)
        print(f"epoch {epoch}: dev perplexity {curve[-1]:.1f}, gradient norm {norms[-1]:.2f}")
    seconds = time.perf_counter() - started
    print(f"test perplexity {perplexity(best, test):.1f}")
    print(f"trained in {seconds:.1f} s on {'torch.nn' if stock else 'fastrnn'}.{cell.upper()}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.plot(range(1, epochs + 1), curve, marker="o")
    left.set(xlabel="epoch", ylabel="dev perplexity")
    right.plot(norms)
    right.set(xlabel="step", ylabel="gradient norm before clipping")
    figure.savefig(plot)
    print(f"drew {plot}")


if __name__ == "__main__":
    try:
        typer.run(main)
    except UnicodeDecodeError:
        sys.exit("error: the text is not UTF-8; save it as UTF-8")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
