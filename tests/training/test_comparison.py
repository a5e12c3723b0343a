import json
import shutil
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pandas as pd
import pytest
from typer.testing import CliRunner

from fastrnn.cli import app
from fastrnn.errors import InputError
from fastrnn.training import Matcher, Pairs, Settings, compare, read_pairs
from fastrnn.training.data.splits import paper_split
from fastrnn.training.experiment.comparison import _with_encoder
from fastrnn.training.experiment.report import FILES
from fastrnn.training.settings import MODELS
from tests.support import ROOT
from tests.support.text import before_step, toy_pairs, write_pairs

SMALL = {"epochs": 2, "batch_size": 16, "hidden_size": 4, "embedding_size": 4, "precision": "fp32"}
TWO = [Settings(model=name, **SMALL) for name in ("sla", "abcnn")]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr("fastrnn._bench.timing._BURST", 0)


def quick(out, settings=TWO, **more):
    return compare(toy_pairs(66), out, settings, timing_seconds=0, checkpoint_seconds=0, **more)


def refuse(*_):
    raise AssertionError("no step should run")


def test_the_whole_experiment_from_one_file(encoder, tmp_path):
    path, out = write_pairs(tmp_path / "pairs.tsv", toy_pairs(110)), tmp_path / "out"
    hostile = shutil.copytree(encoder, tmp_path / "a`|<b>")
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    files = [f"--train={path}", f"--out={out}", f"--encoder={hostile}"]
    result = CliRunner().invoke(app, ["compare", *files, *options, "--timing-seconds=0"])
    assert result.exit_code == 0, result.output
    assert all((out / name).stat().st_size for name in FILES)
    scores, times, added, curves = (
        pd.read_csv(out / f"{name}.csv", index_col=0)
        for name in ("scores", "times", "added", "curves")
    )
    assert tuple(scores.index) == tuple(times.index) == MODELS
    assert list(curves.loc["esim", "epoch"]) == [1, 2]
    report = (out / "report.md").read_text("utf-8")
    assert "90 train, 10 dev, 10 test" in report
    assert "a???b>`" in report
    for name in MODELS:
        found = Matcher(out / name).evaluate(out / "split" / "test.jsonl")
        assert scores.loc[name, "f1"] == pytest.approx(found["f1"])
        assert scores.loc[name, "accuracy_at_half"] == pytest.approx(found["at_half"]["accuracy"])
        row = next(line for line in report.splitlines() if line.startswith(f"| {name} "))
        assert f"{100 * found['accuracy']:.2f}" in row and row in result.stdout
        seconds = curves.loc[name, "train_seconds"].sum()
        assert times.loc[name, "train_seconds"] == pytest.approx(seconds)
    assert list(times.stock_projected_seconds) == pytest.approx(list(12 * times.stock_step_seconds))
    for ingredient, without in (("attention", "bsl"), ("BERT", "sla")):
        for table, column in ((scores, "f1"), (times, "stock_projected_seconds")):
            difference = table.loc["bsla", column] - table.loc[without, column]
            assert added.loc[ingredient, column] == pytest.approx(difference)


def test_the_split_is_seeded_balanced_and_loses_nothing():
    names = [str(i) for i in range(1100)]
    pairs = Pairs(names, names, [int(i % 3 == 0) for i in range(1100)])
    split = paper_split(pairs, ["dev", "test"], seed=0)
    assert {name: len(part) for name, part in split.items()} == {
        "train": 900,
        "dev": 100,
        "test": 100,
    }
    assert sum(split["dev"].labels) == sum(split["test"].labels) == 50
    assert sorted(text for part in split.values() for text in part.text_a) == sorted(names)
    assert split == paper_split(pairs, ["dev", "test"], 0) != paper_split(pairs, ["dev", "test"], 1)
    with pytest.raises(InputError, match="only 2"):
        paper_split(pairs.take(range(6)), ["dev", "test"], 0)


@pytest.mark.parametrize("step", [3, 11, 20], ids=["training", "timing", "the second model"])
def test_it_goes_on_where_it_stopped(tmp_path, step):
    whole = quick(tmp_path / "whole")

    def crash(_):
        raise SystemExit

    with before_step(step, crash), suppress(SystemExit):
        quick(tmp_path / "broken")
    assert not (tmp_path / "broken" / "report.md").exists()
    resumed = quick(tmp_path / "broken")
    assert resumed.scores.equals(whole.scores)
    assert resumed.curves.train_loss.equals(whole.curves.train_loss)
    with before_step(1, refuse):
        assert quick(tmp_path / "broken").times.equals(resumed.times)


def test_changes_are_met_before_any_work(tmp_path):
    first = quick(tmp_path, TWO[:1])
    longer = [TWO[1], replace(TWO[0], epochs=3)]
    with before_step(1, refuse):
        with pytest.raises(InputError, match="sla: cannot resume: --epochs was 2"):
            quick(tmp_path, longer)
        with pytest.raises(InputError, match="cannot load the encoder"):
            quick(tmp_path, [TWO[1], Settings(encoder=str(tmp_path / "none"))], overwrite=True)
        with pytest.raises(InputError, match="must share --seed"):
            quick(tmp_path, [TWO[0], replace(TWO[1], seed=1)])
    assert quick(tmp_path).times.loc[["sla"]].equals(first.times)
    assert len(quick(tmp_path, longer, overwrite=True).curves.loc["sla"]) == 3


def test_other_test_pairs_are_scored_afresh(tmp_path):
    for test in (toy_pairs(20, seed=1), toy_pairs(30, seed=2)):
        scores = quick(tmp_path, TWO[:1], dev=toy_pairs(10), test=test).scores
        assert scores.loc["sla", "f1"] == Matcher(tmp_path / "sla").evaluate(test)["f1"]
    assert not (tmp_path / "split").exists()


def test_other_peoples_files_are_safe(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(InputError, match="report.md is not from a comparison"):
        quick(tmp_path, overwrite=True)
    assert (tmp_path / "report.md").read_text() == "mine"


def test_the_default_encoder_follows_the_language():
    for text, language in (("iPhone怎么截图", "chinese"), ("What does 猫 mean?", "uncased")):
        assert _with_encoder(Settings(), Pairs([text], [text])).encoder.endswith(language)


def test_a_stored_comparison_opens(tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/comparison-v1", tmp_path / "out")
    data = {name: read_pairs(out / "split" / f"{name}.jsonl") for name in ("train", "dev", "test")}
    stored = [json.loads((out / name / "run.json").read_text())["settings"] for name in MODELS[:-1]]
    with (
        before_step(1, refuse),
        mock.patch("fastrnn.training.experiment.comparison.Matcher", refuse),
    ):
        tables = compare(data.pop("train"), out, [Settings(**s) for s in stored], **data)
    assert tuple(tables.scores.index) == MODELS[:-1]


def test_a_model_that_is_added_joins_the_earlier_ones_on_the_papers_settings(tmp_path):
    first = quick(tmp_path, TWO[:1])
    both = quick(tmp_path, TWO[1:])
    assert list(both.scores.index) == ["sla", "abcnn"] and both.times[:1].equals(first.times)
    settings = Matcher(tmp_path / "sla").settings
    assert (settings.max_length, settings.negatives) == (25, 0)
    others = quick(tmp_path, [replace(TWO[1], seed=1)], overwrite=True)
    assert list(others.scores.index) == ["abcnn"] and Matcher(tmp_path / "sla")
