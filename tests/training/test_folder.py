import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fastrnn.errors import InputError
from fastrnn.training import Matcher
from tests.support import ROOT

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
    assert new["format_version"] == 1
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
    (tmp_path / "run.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="upgrade"):
        Matcher(tmp_path)
