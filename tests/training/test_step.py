import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastrnn.models import BSLA
from fastrnn.training import Settings
from fastrnn.training.runs.metrics import best_threshold, scores
from fastrnn.training.runs.step import Step, parameter_groups, rate_factor
from tests.support.text import NO_DROPOUT, random_tokens, tiny_encoder

SETTINGS = Settings(batch_size=8, precision="fp32", clip=0.01)
TOKENS, LABELS = random_tokens(24)
BATCHES = np.arange(24).reshape(3, 8)


@pytest.fixture
def model():
    return BSLA(tiny_encoder(**NO_DROPOUT))


def test_equals_clipping_then_plain_adamw(model):
    plain = copy.deepcopy(model.double())
    step, optimizer = Step(model, SETTINGS), torch.optim.AdamW(parameter_groups(plain, SETTINGS))
    for indices in BATCHES:
        logits = plain(*TOKENS.batch(indices, plain, step.device)).float()
        loss = F.binary_cross_entropy_with_logits(logits, torch.tensor(LABELS[indices]).float())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), SETTINGS.clip)
        optimizer.step()
        total, _, found_norm = step(TOKENS, LABELS, indices).tolist()
        assert norm > SETTINGS.clip
        assert (total / 8, found_norm) == pytest.approx((loss.item(), norm.item()))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_step_that_is_not_finite_changes_nothing(model):
    before = copy.deepcopy(model.state_dict())
    assert Step(model, SETTINGS)(TOKENS, LABELS * np.nan, BATCHES[0])[2].isnan()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_bf16_is_near_fp32(model):
    half = Step(copy.deepcopy(model), replace(SETTINGS, precision="bf16"))
    found = half(TOKENS, LABELS, BATCHES[0])
    expected = Step(model, SETTINGS)(TOKENS, LABELS, BATCHES[0])
    assert not torch.equal(found, expected)
    torch.testing.assert_close(found[::2], expected[::2], rtol=0.05, atol=0)


def test_compiled_steps_equal_eager_ones(model, monkeypatch):
    """The GPU's path, traced as one graph but without generating code."""
    compile_whole = partial(torch.compile, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda module, mode: compile_whole(module))
    eager, compiled = Step(copy.deepcopy(model), SETTINGS), Step(model, SETTINGS, compiled=True)
    for indices in [*BATCHES, np.arange(3)]:
        torch.testing.assert_close(
            compiled(TOKENS, LABELS, indices), eager(TOKENS, LABELS, indices)
        )


def test_rates_rise_then_fall():
    assert [rate_factor(step, 6, 1 / 3) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rate_factor(0, 1, 0) == rate_factor(0, 1, 1) == 1


def test_no_threshold_is_more_accurate():
    rng = np.random.default_rng(0)
    probabilities = rng.integers(1, 20, 200) / 20
    labels = (rng.random(200) < probabilities**3).astype(int).tolist()
    best = max(np.mean((probabilities >= cut) == labels) for cut in np.linspace(0, 1, 101))
    assert scores(labels, probabilities, best_threshold(labels, probabilities))["accuracy"] == best
    assert best_threshold([0, 1], np.array([0.7, 0.9])) == pytest.approx(0.8)
    assert best_threshold([1, 1], np.array([0.7, 0.9])) == 0.5


def test_scores():
    found = scores([1, 1, 1, 0, 0], np.array([0.9, 0.2, 0.1, 0.8, 0.3]), 0.5)
    assert found == pytest.approx({"accuracy": 0.4, "precision": 0.5, "recall": 1 / 3, "f1": 0.4})
