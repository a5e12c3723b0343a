import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fastrnn.errors import InputError
from fastrnn.training import Matcher, Pairs, Settings, train
from fastrnn.training.runs import loop
from fastrnn.training.runs.folder import RunFolder
from tests.support import ROOT
from tests.support.text import (
    before_step,
    tiny_config,
    tiny_encoder,
    toy_pairs,
    train_until,
    write_pairs,
)

PAIRS = toy_pairs(44)  # 40 to train on: five steps an epoch
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="promised for the CPU")


def outcome(out):
    metrics = pd.read_csv(out / "metrics.csv").drop(columns="train_seconds")
    return load_file(out / "model.safetensors"), metrics.to_dict("list")


def snapshot(out):
    return {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    train(PAIRS, out, settings)
    return outcome(out)


def test_learns_and_keeps_the_best_epoch(run):
    matcher = Matcher(run)
    assert matcher.evaluate(toy_pairs(100, seed=2))["accuracy"] > 0.9
    result = json.loads((run / "run.json").read_text())["result"]
    history = pd.read_csv(run / "metrics.csv")
    assert result.pop("epoch") == history.dev_average_precision.idxmax() + 1
    assert matcher.evaluate(toy_pairs(60, seed=1)) == result


@cpu_only
@pytest.mark.parametrize("step", [1, 3, 6, 8])
def test_resume_after_a_crash(settings, unbroken, tmp_path, step):
    train_until(step, PAIRS, tmp_path, settings)
    train(PAIRS, tmp_path, settings, resume=True)
    torch.testing.assert_close(outcome(tmp_path), unbroken, rtol=0, atol=0)


@cpu_only
def test_reading_results_late_as_on_a_gpu(settings, unbroken, tmp_path, monkeypatch):
    monkeypatch.setitem(loop._STEPS_PER_READ, "cpu", 3)
    train_until(10, PAIRS, tmp_path, settings)
    train(PAIRS, tmp_path, settings, resume=True)
    torch.testing.assert_close(outcome(tmp_path), unbroken, rtol=0, atol=0)


@cpu_only
def test_ctrl_c_saves_the_step(settings, unbroken, tmp_path):
    interrupt = before_step(7, lambda _: signal.raise_signal(signal.SIGINT))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with interrupt, pytest.raises(KeyboardInterrupt):
            train(PAIRS, tmp_path, settings)
    finally:
        signal.signal(signal.SIGINT, usual)
    folder = RunFolder(tmp_path)
    assert folder.read_tensors(folder.checkpoint)[1]["step"] == 7
    assert Matcher(tmp_path).evaluate(PAIRS)["pairs"] == 44
    train(PAIRS, tmp_path, settings, resume=True)
    torch.testing.assert_close(outcome(tmp_path), unbroken, rtol=0, atol=0)


KILLED_WHILE_WRITING = """
import os, sys, torch
from fastrnn.training import Settings, train
from fastrnn.training.runs import folder
from tests.support.text import toy_pairs

def save_file(tensors, path, notes, original=folder.save_file):
    original(tensors, path, notes)
    if '"step": 8' in notes["fastrnn"]:
        os.truncate(path, 100)
        os.kill(os.getpid(), 9)

folder.save_file = save_file
torch.set_num_threads({threads})
train(toy_pairs(44), sys.argv[1], {settings!r}, checkpoint_seconds=0)
"""


@cpu_only
def test_resume_after_a_kill_in_the_middle_of_a_write(settings, unbroken, tmp_path):
    script = KILLED_WHILE_WRITING.format(settings=settings, threads=torch.get_num_threads())
    child = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, timeout=300)
    assert child.returncode == -9
    train(PAIRS, tmp_path, settings, resume=True)
    torch.testing.assert_close(outcome(tmp_path), unbroken, rtol=0, atol=0)
    assert not (tmp_path / ".partial").exists()


@cpu_only
def test_a_loss_that_is_not_finite_keeps_the_checkpoint(settings, unbroken, tmp_path):
    poison = before_step(4, lambda step: step.parameters[-1].data.fill_(torch.nan))
    with poison, pytest.raises(InputError, match="finite by step 4; the last good checkpoint"):
        train(PAIRS, tmp_path, settings, checkpoint_seconds=0)
    train(PAIRS, tmp_path, settings, resume=True)
    torch.testing.assert_close(outcome(tmp_path), unbroken, rtol=0, atol=0)


def test_resume_needs_the_same_settings_and_data(settings, tmp_path):
    train_until(3, PAIRS, tmp_path, settings)
    with pytest.raises(InputError, match="unfinished run; use --resume"):
        train(PAIRS, tmp_path, settings)
    with pytest.raises(InputError, match="--batch-size was 8 and is now 4"):
        train(PAIRS, tmp_path, replace(settings, batch_size=4), resume=True)
    with pytest.raises(InputError, match="train pairs have changed"):
        train(toy_pairs(44, seed=5), tmp_path, settings, resume=True)


def test_a_finished_run_is_replaced_only_when_asked(run, settings, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    before = snapshot(out)
    with pytest.raises(InputError, match="finished run"):
        train(PAIRS, out, settings)
    with pytest.raises(InputError, match="cannot load the encoder"):
        train(PAIRS, out, replace(settings, encoder=str(tmp_path)), overwrite=True)
    with pytest.raises(InputError, match="cannot encode --max-length 99"):
        train(PAIRS, out, replace(settings, max_length=99), overwrite=True)
    assert snapshot(out) == before
    result = train(PAIRS, out, settings, overwrite=True)
    assert result["pairs"] == 4
    assert train(PAIRS, out, settings, resume=True) == result
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("part", ["tokenizer", "weights"])
def test_an_incomplete_encoder_is_refused(settings, tmp_path, part):
    encoder = shutil.copytree(settings.encoder, tmp_path / "encoder")
    if part == "tokenizer":
        (encoder / "tokenizer.json").unlink()
    else:
        tiny_config(num_hidden_layers=2).save_pretrained(encoder)
    with pytest.raises(InputError, match=f"encoder.*{part}"):
        train(PAIRS, tmp_path / "run", replace(settings, encoder=str(encoder)))


def test_other_peoples_files_are_safe(settings, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(InputError, match="not from a run"):
        train(PAIRS, tmp_path, settings, overwrite=True)


def test_one_trainer_per_folder(settings, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(InputError, match="another process"):
        train(PAIRS, tmp_path, settings)


def test_samples(settings, tmp_path):
    train(PAIRS, tmp_path, replace(settings, epochs=1, max_pairs=9, max_dev_pairs=5), dev=PAIRS)
    data = json.loads((tmp_path / "run.json").read_text())["data"]
    assert (data["train"]["pairs"], data["dev"]["pairs"]) == (9, 5)


@pytest.mark.parametrize("change", [{"epochs": 0}, {"lr": float("nan")}, {"head": "both"}])
def test_bad_settings(change):
    with pytest.raises(InputError, match=f"--{next(iter(change))} must be"):
        Settings(**change)


@cpu_only
def test_two_processes_give_what_one_does(encoder_without_dropout, tmp_path):
    # The last batch has one pair, so the second process gets none; dev does not halve either.
    pairs = write_pairs(tmp_path / "train.tsv", toy_pairs(17))
    # No pair of dev repeats: rounding would break the tie, and so move the average precision.
    dev = write_pairs(tmp_path / "dev.tsv", toy_pairs(7, seed=4))
    settings = Settings(encoder=encoder_without_dropout, epochs=2, batch_size=8, precision="fp32")
    train(pairs, tmp_path / "one", replace(settings, negatives=0), dev=dev)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "fastrnn", "train", "--train", pairs, "--dev", dev, "--out", tmp_path / "two"]
    command += ["--encoder", settings.encoder, "--epochs=2", "--batch-size=8", "--precision=fp32"]
    command += ["--negatives=0"]  # each process would take them from its own share
    child = subprocess.run(launch + command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr
    assert "cpu x 2" in child.stderr
    assert child.stdout.count("7 pairs") == 1
    one, two = (outcome(tmp_path / name)[1] for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=1e-4, atol=1e-5)


def test_the_default_length_covers_the_sentences_up_to_the_encoders_limit(settings, tmp_path):
    for words, expected in ((27, 29), (99, 32)):
        pairs = Pairs(["cat " * words, *PAIRS.text_a[1:]], PAIRS.text_b, PAIRS.labels)
        train(pairs, tmp_path, replace(settings, epochs=1), dev=PAIRS, overwrite=True)
        assert Matcher(tmp_path).settings.max_length == expected


def test_an_encoder_with_tied_weights(settings, tmp_path):
    encoder = shutil.copytree(settings.encoder, tmp_path / "encoder")
    sizes = {f"{side}coder_{name}": 1 for side in ("en", "de") for name in ("layers", "ffn_dim")}
    tiny_encoder("bart", decoder_attention_heads=2, **sizes).save_pretrained(encoder)
    result = train(PAIRS, tmp_path / "run", replace(settings, encoder=str(encoder)), dev=PAIRS)
    assert Matcher(tmp_path / "run").evaluate(PAIRS)["f1"] == result["f1"]


@pytest.mark.parametrize("origin", ["run-v1", "comparison-v1/sla", "comparison-v1/abcnn"])
def test_going_on_from_a_run(origin, tmp_path):
    origin, still = ROOT / "tests/stored" / origin, {"lr": 0, "encoder_lr": 0, "head_lr": 0}
    pairs = Pairs([f"{text} newt" for text in PAIRS.text_a], PAIRS.text_b, PAIRS.labels)
    train(pairs, tmp_path / "still", Settings(epochs=1, **still), start_from=origin)
    before, after = (
        [p.probability for p in Matcher(f).predict(pairs)] for f in (origin, tmp_path / "still")
    )
    assert after == pytest.approx(before, abs=1e-5)
    train(pairs, tmp_path / "on", Settings(epochs=1), start_from=origin)
    learnt = Matcher(tmp_path / "on")
    assert [p.probability for p in learnt.predict(pairs)] != pytest.approx(before, abs=1e-5)
    assert "newt" in getattr(learnt.tokenizer, "learnt", ["newt"])
    with pytest.raises(InputError, match="--from brings its own --hidden-size"):
        train(pairs, tmp_path / "wide", Settings(hidden_size=99), start_from=origin)
    with pytest.raises(InputError, match="another --out"):
        train(pairs, tmp_path / "on", Settings(), start_from=tmp_path / "on", overwrite=True)
