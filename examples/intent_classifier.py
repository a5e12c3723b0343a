"""Classify short queries by intent, with a BiLSTM over word vectors trained on the same text.

--train and --test take tables with the columns text and category, as BANKING77 (PolyAI) has.
Without them, the queries come from a few templates.
"""

import random
import re
import sys
import time
import unicodedata
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import Annotated

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
import typer
from gensim.models import FastText
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from typer import Option

import fastrnn
from fastrnn.errors import InputError
from fastrnn.training import read_columns

Example = tuple[str, str]  # text, intent
BATCH, WIDTH, MAX_WORDS = 64, 128, 512


def made_up() -> list[Example]:
    """Queries whose intent lies in the order of the words, which a bag of words loses."""
    places = ["savings", "my card", "the joint account", "my wallet"]
    openings = ["please move", "can you send", "I want to transfer", "how do I move"]
    amounts = ["money", "ten pounds", "my salary", "the rest", "everything"]
    routes = ["out of {0} and into {1}", "into {1} and out of {0}", "from {0} over to {1}"]
    return [
        (f"{opening} {amount} {route.format(source, target)}", f"pay into {target}")
        for opening, amount, route, source, target in product(
            openings, amounts, routes, places, places
        )
        if source != target
    ]


def read(path: Path) -> list[Example]:
    cells = read_columns(path, ["text", "category"])
    if not all(cells["category"]) or not any(cells["text"]):
        raise InputError(f"{path}: a row has no category, or no row has a text")
    return list(zip(cells["text"], map(str.casefold, cells["category"]), strict=True))


def split_words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text).translate(str.maketrans("‘’“”", "''\"\"")).lower()
    return re.findall(r"[\u4e00-\u9fff]|\w+|[^\w\s]", text)[:MAX_WORDS] or ["."]


def augmented(ids: list[int], synonyms: dict[int, list[int]]) -> list[int]:
    """Replace a tenth of the words by a neighbour in the vector space, and insert one more."""
    ids = [random.choice(synonyms[i]) if random.random() < 0.1 else i for i in ids]
    ids.insert(random.randint(0, len(ids)), random.choice(synonyms[random.choice(ids)]))
    return ids


class Classifier(nn.Module):
    def __init__(self, vectors: Tensor, intents: int, attention: bool, stock: bool) -> None:
        super().__init__()
        self.stock, self.dropout = stock, nn.Dropout(0.4)
        self.embedding = nn.Embedding.from_pretrained(vectors, freeze=False)
        self.lstm = (nn if stock else fastrnn).LSTM(
            WIDTH, WIDTH, batch_first=True, bidirectional=True
        )
        self.pool = fastrnn.AttentionPooling(2 * WIDTH, 64, 2 * WIDTH) if attention else None
        self.output = nn.Linear(2 * WIDTH, intents)

    def forward(self, queries: list[list[int]]) -> Tensor:
        lengths = torch.tensor([len(query) for query in queries])
        ids = pad_sequence([torch.tensor(query) for query in queries], batch_first=True)
        x = self.dropout(self.embedding(ids))
        if self.stock:
            packed, (h, _) = self.lstm(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
            states, _ = pad_packed_sequence(packed, batch_first=True)
        else:
            states, (h, _) = self.lstm(x, lengths=lengths)
        summary = torch.cat([h[0], h[1]], 1)  # the last state of each direction
        if self.pool:
            with fastrnn.backend("reference") if self.stock else nullcontext():
                summary, _ = self.pool(states, lengths, query=summary)
        return self.output(self.dropout(summary))


def baselines(train: list[Example], test: list[Example]) -> dict[str, np.ndarray]:
    """TF-IDF with logistic regression. Return whether each test answer is right."""
    words = TfidfVectorizer(tokenizer=split_words, token_pattern=None, ngram_range=(1, 2))
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5))
    right = {}
    for name, parts in {"words": [words], "words and letters": [words, letters]}.items():
        model = make_pipeline(make_union(*parts), LogisticRegression(C=100, max_iter=1000))
        answers = model.fit(*zip(*train, strict=True)).predict([text for text, _ in test])
        right[f"TF-IDF, {name}"] = answers == [intent for _, intent in test]
    return right


def main(
    train: Annotated[Path | None, Option(help="Labelled queries.")] = None,
    test: Annotated[Path | None, Option(help="By default, a fifth of --train.")] = None,
    attention: bool = True,
    augment: bool = True,
    baseline: Annotated[bool, Option(help="Fit TF-IDF with logistic regression too.")] = True,
    epochs: Annotated[int, Option(min=1)] = 12,
    stock: Annotated[bool, Option("--stock", help="Use torch.nn's modules.")] = False,
    int8: Annotated[bool, Option("--int8", help="Test with the LSTM frozen to int8.")] = False,
    seed: int = 0,
    plot: Path = Path("intent-classifier.png"),
) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    examples = read(train) if train else made_up()
    random.shuffle(examples)
    fifth = len(examples) // 5
    examples, held = (examples, read(test)) if test else (examples[fifth:], examples[:fifth])
    intents = {name: i for i, name in enumerate(sorted({intent for _, intent in examples}))}
    if len(intents) < 2 or not held:
        raise InputError("expected at least five queries, of two categories or more")
    print(f"{len(examples):,} training queries, {len(held):,} test, {len(intents)} intents")

    texts, test_texts = ([split_words(text) for text, _ in part] for part in (examples, held))
    vectors = FastText(
        texts, sg=1, vector_size=WIDTH, min_count=1, epochs=30, bucket=50_000, workers=1, seed=seed
    ).wv
    # A word that only the test queries have gets its vector from its spelling.
    words = list(dict.fromkeys(word for text in texts + test_texts for word in text))
    index = {word: i for i, word in enumerate(words)}
    queries, test_queries = (
        [[index[w] for w in text] for text in part] for part in (texts, test_texts)
    )
    synonyms = {
        index[word]: [index[other] for other, _ in vectors.most_similar(word, topn=5)]
        or [index[word]]
        for word in vectors.index_to_key * augment
    }
    table = torch.tensor(vectors[words] - vectors.vectors.mean(0))
    model = Classifier(0.4 * F.layer_norm(table, [WIDTH]), len(intents), attention, stock)

    labels = torch.tensor([intents[intent] for _, intent in examples])
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    steps = epochs * -(-len(queries) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    curve, started = [], time.perf_counter()
    for _ in range(epochs):
        for batch in torch.randperm(len(queries)).split(BATCH):
            chosen = [queries[i] for i in batch.tolist()]
            logits = model([augmented(q, synonyms) for q in chosen] if augment else chosen)
            loss = F.cross_entropy(logits, labels[batch], label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            curve.append(loss.item())
    seconds = time.perf_counter() - started

    model.eval()
    if int8:
        fastrnn.freeze(model, torch.int8)
    with torch.no_grad():
        scores = [model(test_queries[i : i + BATCH]) for i in range(0, len(held), BATCH)]
    answers = torch.cat(scores).argmax(1).numpy()
    right = {"BiLSTM": answers == [intents.get(intent, -1) for _, intent in held]}
    right |= baselines(examples, held) if baseline else {}
    longest = np.argsort([-len(query) for query in test_queries], kind="stable")[
        : len(held) // 10 + 1
    ]
    for name, hits in right.items():
        print(f"{name:<26} accuracy {hits.mean():.2%}, longest tenth {hits[longest].mean():.2%}")
    print(f"trained in {seconds:.1f} s on {'torch.nn' if stock else 'fastrnn'}.LSTM")

    figure, (left, bars) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.plot(curve)
    left.set(xlabel="step", ylabel="training loss")
    bars.bar_label(
        bars.barh(list(right), [100 * hits.mean() for hits in right.values()]), fmt="%.1f"
    )
    bars.set(xlabel="test accuracy, %", xlim=(0, 112))
    figure.savefig(plot)
    print(f"drew {plot}")


if __name__ == "__main__":
    try:
        typer.run(main)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
