"""The main job on a GPU's default path."""

from dataclasses import replace

import pytest

from fastrnn.ops import log
from fastrnn.training import Settings, train
from fastrnn.training.runs.folder import RunFolder
from tests.support.text import toy_pairs


def trained(out, encoder):
    """Return the back end of each kind of kernel call, and the epoch's losses."""
    settings = Settings(encoder=encoder, epochs=1, batch_size=2, hidden_size=8)
    with log.record() as choices:
        pairs = {"train": toy_pairs(6), "dev": toy_pairs(2, seed=1)}
        train(out=out, settings=replace(settings, precision="fp32"), compiled=False, **pairs)
    history = RunFolder(out).read_history()
    return {(c.op, c.backend) for c in choices}, [history.train_loss[0], history.dev_loss[0]]


def test_bsla_trains_on_a_pretend_card_as_on_the_cpu(encoder_without_dropout, pretend, tmp_path):
    on_cpu, expected = trained(tmp_path / "cpu", encoder_without_dropout)
    card = pretend(cuda="host", triton="interpret")
    served, losses = trained(tmp_path / "card", encoder_without_dropout)
    assert len(served) == len(on_cpu) == 8
    assert served == {(op, "triton" if "all_pairs" in op else "cuda") for op, _ in on_cpu}
    assert losses == pytest.approx(expected, rel=1e-2) and card.children == 4


@pytest.mark.card
def test_default_path_trains_bsla(encoder, defaults, tmp_path):
    served, losses = trained(tmp_path / "run", encoder)
    print(served)
    assert {backend for _, backend in served} <= {"cuda", "triton", "torch"}
    assert all(0 < loss < 10 for loss in losses)
