"""Vocabularies and pretrained vectors."""

import gzip
import logging

import numpy as np
import pytest
import torch

from fastrnn.errors import InputError
from fastrnn.training import Matcher, Settings, read_vectors, train
from fastrnn.training.data.vocabulary import Vocabulary, split_words
from tests.support.text import toy_pairs

VECTORS = {
    "Cat": [1, 2, 3],
    "cat": [9, 9, 9],
    "dog": [4, 5, -6],
    "猫": [0.5, 0, 0],
    "owl": [7, 8, 9],
}
GLOVE = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in VECTORS.items())
BINARY = b"".join(
    f"{w} ".encode() + np.float32(row).tobytes() + b"\n" for w, row in VECTORS.items()
)


def test_chinese_and_english_are_split_alike():
    assert split_words("Where's 猫咪？ＡＢＣ café") == [
        "where",
        "'",
        "s",
        "猫",
        "咪",
        "?",
        "abc",
        "café",
    ]


def test_an_unknown_word_matches_only_itself():
    vocabulary = Vocabulary(["cat"], [])
    paris, rome, again, cat = vocabulary.encode("Paris Rome paris cat")
    assert paris == again != rome
    assert vocabulary.convert_ids_to_tokens([paris, cat]) == ["[UNK]", "cat"]
    assert 0 not in vocabulary.encode("[PAD]") + vocabulary.encode("")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("glove.txt", GLOVE.encode()),
        ("word2vec.vec", f"5 3\n{GLOVE}".replace("\n", " \n").encode()),
        ("windows.txt", ("\ufeff5 3\n" + GLOVE + "\n").replace("\n", "\r\n").encode()),
        ("blank-lines.txt", f"\n{GLOVE}\n\n".encode()),
        ("tabs.txt", GLOVE.replace(" ", "\t").encode()),
        ("glove.txt.gz", gzip.compress(GLOVE.encode(), mtime=0)),
        ("word2vec.bin", b"5 3\n" + BINARY),
        ("word2vec.bin.gz", gzip.compress(b"5 3\n" + BINARY, mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_forms_of_vectors(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    rows, table = read_vectors(tmp_path / name)
    expected = {word.lower(): row for word, row in VECTORS.items() if word != "cat"}
    assert {word: table[row].tolist() for word, row in rows.items()} == expected


@pytest.mark.parametrize(
    "content",
    ["", "just some words\n", "a 1 2\nb 1\n", "a 1 nan\n", "9 2\na 1 2\n", "1 999999999\n", None],
)
def test_bad_vectors_are_named(tmp_path, content):
    if content is not None:
        (tmp_path / "bad.txt").write_text(content)
    with pytest.raises(InputError, match="bad.txt"):
        read_vectors(tmp_path / "bad.txt")


def test_a_run_keeps_its_vectors_and_reports_their_coverage(tmp_path, caplog):
    (path := tmp_path / "glove.txt").write_text(GLOVE, "utf-8")
    settings = Settings(model="sla", vectors=path, epochs=1, lr=0, precision="fp32")
    with caplog.at_level(logging.INFO, "fastrnn.training"):
        train(toy_pairs(50), tmp_path / "run", settings)
    assert "the vectors cover 2 of 8 training words (25.0%)" in caplog.text
    path.unlink()
    matcher = Matcher(tmp_path / "run")
    rows = matcher.model.embedding(torch.tensor(matcher.tokenizer.encode("cat dog owl")))
    expected = torch.tensor([VECTORS[word] for word in ("Cat", "dog", "owl")]).float()
    torch.testing.assert_close(rows / rows[0, 0], expected)
    (prediction,) = matcher.predict([("owl", "猫 yak")], attention=True)
    assert [token for token, _ in prediction.attention_b] == ["猫", "[UNK]"]


def test_vectors_that_cannot_serve_are_refused(tmp_path):
    (path := tmp_path / "glove.txt").write_text("yak 1 2\n")
    for change, message in (({}, "none of the training"), ({"embedding_size": 5}, "has 2 numbers")):
        with pytest.raises(InputError, match=message):
            train(toy_pairs(50), tmp_path / "run", Settings(model="sla", vectors=path, **change))


@pytest.mark.parametrize(
    "chosen",
    [{"vectors": "a"}, {"model": "sla", "encoder": "a"}, {"model": "esim", "head": "aligned"}],
)
def test_an_option_of_another_model_is_refused(chosen):
    with pytest.raises(InputError, match="not for"):
        Settings(**chosen)
