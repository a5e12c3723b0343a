import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit, logit

from fastrnn.models import BSLA, SLA, WordEmbedding
from fastrnn.training import Pairs, Settings
from fastrnn.training.runs.loss import Loss, meanings
from fastrnn.training.runs.metrics import choose_threshold, scores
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
    settings = replace(SETTINGS, negatives=1.0)
    eager, compiled = Step(copy.deepcopy(model), settings), Step(model, settings, compiled=True)
    for indices in [*BATCHES, np.arange(3)]:
        torch.testing.assert_close(
            compiled(TOKENS, LABELS, indices), eager(TOKENS, LABELS, indices)
        )


def test_rates_rise_then_fall():
    assert [rate_factor(step, 6, 1 / 3) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rate_factor(0, 1, 0) == rate_factor(0, 1, 1) == 1


def drawn(rng, matches, others):
    """Logits whose classes overlap, and are told apart best at 2."""
    labels = np.repeat([1, 0], [matches, others])
    return labels.tolist(), rng.normal(1.5 + labels)


def test_a_small_dev_set_gives_a_steady_threshold():
    rng = np.random.default_rng(0)
    found = np.array([choose_threshold(*drawn(rng, 100, 100)) for _ in range(30)])
    assert np.abs(logit(found) - 2).max() < 0.35


def test_the_threshold_finds_rare_matches():
    labels, logits = drawn(np.random.default_rng(0), 100, 1200)
    found = scores(labels, expit(logits), choose_threshold(labels, logits))
    best = max(scores(labels, logits, cut)["f1"] for cut in np.linspace(1, 4, 31))
    assert found["recall"] > 0.3 and found["f1"] > 0.9 * best


def test_the_threshold_of_trivial_sets():
    assert choose_threshold([0, 1], np.array([1.0, 3.0])) == pytest.approx(expit(2))
    assert choose_threshold([0] * 9 + [1], np.r_[-np.arange(9.0), 20]) == pytest.approx(expit(10))
    assert choose_threshold([1, 1], np.array([1.0, 3.0])) == 0.5


def test_a_batch_with_a_long_sentence_is_learnt_in_parts_to_the_same_result(monkeypatch):
    model, (tokens, labels) = SLA(WordEmbedding(15, 6)).double(), random_tokens(8, steps=150)
    in_parts, whole = Step(copy.deepcopy(model), SETTINGS), Step(model, SETTINGS)
    sizes = []
    in_parts.model.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    found = in_parts(tokens, labels, np.arange(8))
    assert len(sizes) > 1 and max(sizes) <= 16 * 96
    monkeypatch.setattr("fastrnn.training.runs.step._STEPS_AT_ONCE", 150)
    torch.testing.assert_close(found, whole(tokens, labels, np.arange(8)), rtol=1e-5, atol=1e-5)


def test_the_loss_for_search_is_its_formula(model):
    pairs = Pairs(list("abca"), list("bcxy"), [1, 1, 0, 1])
    meaning = torch.from_numpy(meanings(pairs))
    assert [row.eq(meaning[0, 0]).tolist() for row in meaning] == [[1, 1, 1, 1], [1, 1, 0, 1]]
    batch, target = (
        TOKENS.batch(np.arange(4), model, torch.device("cpu")),
        torch.tensor([1, 1, 0, 1.0]),
    )
    p, q = model.embed(*batch).chunk(2)
    # Only x means something else, so only the first sentences have a choice.
    own, other = model.head(p, q), model.head(p, q[2].expand_as(p))
    expected = (F.softplus(other - own) * target).sum() / 2
    losses = [Loss(model, weight)(batch, target, meaning)[0] for weight in (3.0, 0.0)]
    torch.testing.assert_close(losses[0] - losses[1], 3 * expected)


def test_scores():
    found = scores([1, 1, 1, 0, 0], np.array([0.9, 0.2, 0.1, 0.8, 0.3]), 0.5)
    assert found == pytest.approx({"accuracy": 0.4, "precision": 0.5, "recall": 1 / 3, "f1": 0.4})
