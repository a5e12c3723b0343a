import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fastrnn.errors import InputError
from fastrnn.training import Matcher, Settings, train
from fastrnn.training.runs.folder import RunFolder
from tests.support import ROOT
from tests.support.text import toy_pairs, train_until

# Written by the first release. Every later one must open it, so never make it again.
VERSION_1 = ROOT / "tests/stored/run-v1"


def test_layout(run):
    files = {str(path.relative_to(run)) for path in run.rglob("[!.]*") if path.is_file()}
    assert files == {
        "run.json",
        "model.safetensors",
        "metrics.csv",
        "assets/config.json",
        "assets/tokenizer.json",
        "assets/tokenizer_config.json",
        "plots/loss.png",
        "plots/accuracy.png",
        "plots/gradient-norm.png",
    }
    new, old = (json.loads((folder / "run.json").read_text()) for folder in (run, VERSION_1))
    assert new["format_version"] == 2
    for part in ("settings", "data", "result"):
        assert new[part].keys() >= old[part].keys()
    new, old = (load_file(folder / "model.safetensors") for folder in (run, VERSION_1))
    assert new.keys() == old.keys()
    new, old = ((folder / "metrics.csv").read_text().split()[0] for folder in (run, VERSION_1))
    assert new.startswith(old)


def test_version_1_scores_as_it_did():
    expected = json.loads((VERSION_1 / "predictions.json").read_text())
    found = Matcher(VERSION_1).predict([(row["text_a"], row["text_b"]) for row in expected])
    for prediction, row in zip(found, expected, strict=True):
        assert prediction.probability == pytest.approx(row["probability"], abs=1e-4)
        assert prediction.same == row["same"]


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.parametrize(
    "name", ["run.json", "model.safetensors", "assets/config.json", "assets/tokenizer.json"]
)
def test_damage_is_named(run, tmp_path, name, lost):
    copy = shutil.copytree(run, tmp_path / "run")
    if lost:
        (copy / name).unlink()
    else:
        (copy / name).write_bytes((run / name).read_bytes()[:50])
    with pytest.raises(InputError, match=Path(name).parts[0]):
        Matcher(copy)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="upgrade"):
        Matcher(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_no_asset_may_be_missing(run, tmp_path, name):
    for number, folder in enumerate((run, VERSION_1)):
        copy = shutil.copytree(folder, tmp_path / str(number))
        (copy / "assets" / name).unlink()
        with pytest.raises(InputError, match="assets.* missing"):
            Matcher(copy)


def test_overwriting_takes_the_runs_files_and_leaves_the_users(tmp_path):
    out = shutil.copytree(VERSION_1, tmp_path / "run")
    (out / "plots").mkdir()
    for name in ("assets/notes.txt", "plots/mine.svg"):
        (out / name).write_text("mine")
    train(toy_pairs(20), out, Settings("sla", embedding_size=4, epochs=1), overwrite=True)
    assets = {path.name for path in (out / "assets").iterdir()}
    assert assets == {"notes.txt", "vocabulary.json", "embedding.json"}
    (out / "assets/vocab.txt").write_text("mine")
    train(toy_pairs(20), out, Settings("sla", embedding_size=4, epochs=1), overwrite=True)
    assert (out / "plots/mine.svg").read_text() == (out / "assets/vocab.txt").read_text() == "mine"


def test_an_unfinished_run_of_format_1_resumes_with_the_settings_that_it_had(tmp_path):
    settings, pairs = Settings("sla", embedding_size=4, epochs=2, batch_size=9), toy_pairs(20)
    train_until(4, pairs, tmp_path, replace(settings, max_length=25, negatives=0))
    manifest = json.loads((tmp_path / "run.json").read_text()) | {"format_version": 1}
    del manifest["assets"], manifest["origin"], manifest["settings"]["negatives"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    folder = RunFolder(tmp_path)
    tensors, notes = folder.read_tensors(folder.checkpoint)
    del notes["history"][0]["dev_average_precision"], notes["best"]["average_precision"]
    notes["best"]["accuracy"] = 1.0
    folder.write_tensors(folder.checkpoint, tensors, notes)
    assert train(pairs, tmp_path, settings, resume=True)["epoch"] == 1
    assert Matcher(tmp_path).settings == replace(settings, max_length=25, negatives=0)
