import csv
import io
import json

import pytest
from typer.testing import CliRunner

from fastrnn.cli import app
from fastrnn.training import Matcher, demo, read_pairs
from tests.support.text import toy_pairs, write_pairs


def fastrnn(*args):
    return CliRunner().invoke(app, list(map(str, args)))


def test_demo(encoder, tmp_path):
    result = fastrnn("train", "--demo", "--encoder", encoder, "--epochs", 1, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert "train: 256 pairs; 0 of 512 sentences truncated" in result.stderr
    assert all(word in result.stdout for word in ("64 pairs", "accuracy", "recall", "f1"))


def test_demo_splits_share_no_sentence():
    train, dev = read_pairs(demo.TRAIN), read_pairs(demo.DEV)
    assert not {*train.text_a, *train.text_b} & {*dev.text_a, *dev.text_b}


def test_data_is_checked_before_the_encoder(tmp_path):
    (tmp_path / "bad.tsv").write_text("a\tb\t1\nc\td\t7\n")
    out = tmp_path / "run"
    result = fastrnn("train", "--train", tmp_path / "bad.tsv", "--encoder", tmp_path, "--out", out)
    assert result.exit_code == 1
    assert "bad.tsv, row 2: the label '7'" in result.stderr + str(result.exception)
    assert not out.exists()


def test_eval(run, tmp_path):
    path = write_pairs(tmp_path / "test.tsv", toy_pairs(70, seed=3))
    scores = json.loads(fastrnn("eval", run, path, "--json").stdout)
    assert scores == Matcher(run).evaluate(path)
    assert scores["pairs"] == 70
    assert f"{scores['f1']:.2%}" in fastrnn("eval", run, path).stdout


def test_predict_two_sentences(run):
    assert fastrnn("predict", run, "red cat", "cat").stdout.startswith("same")
    assert fastrnn("predict", run, "red cat", "dog").stdout.startswith("different")
    result = fastrnn("predict", run, "猫 [SEP]", "dog " * 34, "--attention", "--json")
    found = json.loads(result.stdout)
    tokens, weights = zip(*found["attention_a"], strict=True)
    assert tokens == ("[CLS]", "猫", "[UNK]", "[UNK]", "[UNK]", "[SEP]")
    assert sum(weights) == pytest.approx(1)
    assert [token for token, _ in found["attention_b"]] == ["[CLS]", *["dog"] * 30, "[SEP]"]
    assert "1 of 2 sentences truncated" in result.stderr


def test_predict_a_file_keeps_text_as_text(run, tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text("=1+1 cat\t[bold]cat\n\x1b[2Jdog\t\nold fish\tbird\n")
    rows = list(csv.DictReader(io.StringIO(fastrnn("predict", run, path, "--no-header").stdout)))
    assert [row["text_a"] for row in rows] == ["'=1+1 cat", " [2Jdog", "old fish"]
    assert rows[0]["text_b"] == "[bold]cat"
    (expected,) = Matcher(run).predict([("old fish", "bird")])
    assert float(rows[2]["probability"]) == pytest.approx(expected.probability, abs=1e-5)


def table_of(result):
    assert result.exit_code == 0, result.exception
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_predict_keeps_the_other_columns(run, tmp_path):
    (path := tmp_path / "pairs.csv").write_text("id,q1,q2,=x,same\n007,cat,dog,-5,@me\n")
    result = fastrnn("predict", run, path)
    (row,) = table_of(result)
    assert list(row.items())[4:] == [("id", "007"), ("'=x", "-5"), ("same_input", "'@me")]
    assert "text_a is 'q1', text_b is 'q2'" in result.stderr


def test_predict_keeps_the_types_of_json(run, tmp_path):
    record = {"text_a": "cat", "text_b": "dog", "id": 7, "open": True, "by": None, "tags": ["é"]}
    (path := tmp_path / "pairs.json").write_text(json.dumps([record]))
    assert json.loads(fastrnn("predict", run, path, "--json").stdout).items() >= record.items()


def test_search_and_dedupe(run, tmp_path):
    (path := tmp_path / "tickets.csv").write_text("id,text\nT1,red cat\nT2,dog\nT3,big cat\n")
    hits = table_of(fastrnn("search", run, path, "old dog", "red cat", "-k", 1))
    assert [(hit["id"], hit["row"], hit["same"]) for hit in hits] == [
        ("T2", "3", "1"),
        ("T1", "2", "1"),
    ]
    (pair,) = table_of(fastrnn("dedupe", run, path))
    assert (pair["id_a"], pair["id_b"], pair["text_b"]) == ("T1", "T3", "big cat")


def test_a_frozen_model_scores_alike(run):
    def score(*options):
        return json.loads(fastrnn("predict", run, "cat", "dog", "--json", *options).stdout)[
            "probability"
        ]

    assert 0 < abs(score("--freeze", "int8") - score()) < 0.01
