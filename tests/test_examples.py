"""Each application runs briefly, on fastrnn and on stock modules."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import typer
from typer.testing import CliRunner

from benchmarks import recall
from examples import bike_demand, intent_classifier, language_model
from fastrnn.errors import InputError
from fastrnn.ops import log


def run(example, tmp_path, *options):
    app, plot = typer.Typer(), tmp_path / "plot.png"
    app.command()(example.main)
    plot.unlink(missing_ok=True)
    with log.record() as choices:
        result = CliRunner().invoke(
            app, [*map(str, options), f"--plot={plot}"], catch_exceptions=False
        )
    assert result.exit_code == 0, result.output
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert any(choice.backend != "reference" for choice in choices) == ("--stock" not in options)
    assert re.search(r"trained in [\d.]+ s", result.stdout)
    return result.stdout


def figure(output, title):
    return float(re.search(rf"{title}\s+([\d.]+)", output)[1])


def bike_file(path, date_format="%Y-%m-%d", **how):
    table = bike_demand.simulate()[: 10 * bike_demand.WEEK]
    table = table.assign(dteday=table.index.strftime(date_format), hr=table.index.hour)
    table.drop(table.index[[30, 31, -50]]).to_csv(path, index=False, **how)
    return path


@pytest.mark.parametrize(
    "options",
    [[], ["--stock"], ["--cell=gru", "--init=xavier"], ["--cell=rnn", "--init=orthogonal"]],
)
def test_language_model(tmp_path, options):
    (text := tmp_path / "text.txt").write_text("The cat sat on a mat, and the dog did not. " * 1000)
    (vectors := tmp_path / "glove.txt").write_text("cat" + " 1 -2" * 16 + "\n")
    files = f"--text={text}", f"--vectors={vectors}"
    output = run(language_model, tmp_path, *files, "--hidden=32", "--epochs=12", *options)
    assert "the vectors cover 1 of 13 words" in output
    assert figure(output, "test perplexity") < 2


def test_language_model_as_a_script_with_its_own_text(tmp_path):
    command = [sys.executable, "-m", "examples.language_model", "--hidden=8", "--epochs=1"]
    done = subprocess.run([*command, f"--plot={tmp_path}/a.png"], capture_output=True, text=True)
    assert figure(done.stdout, "test perplexity") < 1000


def test_recall():
    assert recall.accuracy("GRU", delay=3, steps=300, seed=0) >= recall.SOLVED


def test_forecaster_gives_the_same_on_stock_modules(tmp_path):
    brief = "--folds=1", "--epochs=2"
    ours, stock, cho, int8 = (
        figure(run(bike_demand, tmp_path, *brief, *more), "GRU +MAE")
        for more in ([], ["--stock"], ["--cho"], ["--int8"])
    )
    assert ours == pytest.approx(stock, abs=0.5)
    assert int8 == pytest.approx(ours, rel=0.01)
    assert max(ours, cho) < bike_demand.simulate().cnt.std() / 3


def test_forecaster_reads_a_file_as_people_save_it(tmp_path):
    clean = bike_demand.read(bike_file(tmp_path / "clean.csv"))
    assert len(clean) == 1680 and clean.cnt.isna().sum() == 3
    for form in ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y"):
        path = bike_file(tmp_path / "other.csv", form, sep=";", decimal=",")
        pd.testing.assert_frame_equal(bike_demand.read(path), clean)
    with pytest.raises(InputError, match="need 14 weeks"):
        run(bike_demand, tmp_path, f"--data={path}")


def test_no_forecast_sees_the_future(tmp_path, monkeypatch):
    monkeypatch.setattr(bike_demand, "FOLD", 3 * 24)
    monkeypatch.setattr(bike_demand, "ARIMA_HISTORY", 5 * 24)
    table, start = bike_demand.read(bike_file(tmp_path / "hours.csv")), 6 * 168
    changed = table.copy()
    changed.loc[changed.index[start + 24 :], bike_demand.OBSERVED] *= 7

    def forecasts(table):
        torch.manual_seed(0)
        ours = bike_demand.forecast_fold(table, start, epochs=1, stock=False, cho=False)
        return np.column_stack([ours, bike_demand.arima_fold(table.cnt, start, 24)])

    before, after = forecasts(table), forecasts(changed)
    np.testing.assert_array_equal(before[:48], after[:48])
    assert (before[48:] != after[48:]).any(0).all()


@pytest.mark.parametrize("options", [["--int8"], ["--stock"], ["--no-attention", "--no-augment"]])
def test_classifier(tmp_path, options):
    output = run(intent_classifier, tmp_path, "--epochs=8", "--no-baseline", *options)
    assert figure(output, "BiLSTM +accuracy") > 90


def test_classifier_on_files(tmp_path):
    rows = [f'"my {thing}\nis {state}",{state}' for thing in "abcdef" for state in ("Lost", "late")]
    (train := tmp_path / "train.csv").write_text("\n".join(["Text,Category", *rows * 5]))
    (test := tmp_path / "test.csv").write_text(
        "text;category\nmy zebra is lost;lost\nhello;other\n"
    )
    output = run(intent_classifier, tmp_path, f"--train={train}", f"--test={test}")
    assert figure(output, "BiLSTM +accuracy") == figure(output, "words +accuracy") == 50
