import pytest
import torch

from benchmarks.bsla_contenders import contenders, typical_batch
from tests.support.text import NO_DROPOUT, tiny_config


def test_the_batch_is_typical():
    assert typical_batch(100)[0].lengths.mean() == pytest.approx(12.73, abs=0.05)


def test_contenders_train_the_same_model(monkeypatch):
    monkeypatch.setattr("fastrnn._torch_compat.cpu_has_bfloat16", lambda: False)
    config = tiny_config(**NO_DROPOUT)
    names = list(contenders(config=config))
    assert (names[0], names[1], names[-1]) == ("paper-style", "best stock", "fastrnn")
    losses = {}
    for name in names:
        step = contenders(config=config)[name]
        losses[name] = [step().item() for _ in range(3)]
        assert losses[name][2] < losses[name][0]
    # The paper-style LSTM reads the padding, so it alone computes something else.
    for name in names[1:]:
        assert losses[name] == pytest.approx(losses["fastrnn"], rel=1e-5)


def test_stock_contenders_use_torchs_lstm():
    steps = contenders(config=tiny_config())
    for name, stock in (("paper-style", True), ("best stock", True), ("fastrnn", False)):
        with torch.profiler.profile() as profile:
            steps[name]()
        events = {event.name for event in profile.events()}
        assert ("aten::lstm" in events) == stock
        assert not (stock and any(event.startswith("fastrnn::") for event in events))
