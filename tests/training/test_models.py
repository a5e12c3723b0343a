"""What holds for all eight models."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fastrnn
from fastrnn.models import ABCNN, BiMPM, WordEmbedding
from fastrnn.models.stock import StockModel
from fastrnn.training import Matcher, Settings, train
from fastrnn.training.recipes import RECIPES
from fastrnn.training.runs.step import Step
from fastrnn.training.settings import BERT_MODELS, MODELS, WORD_MODELS, applicable
from tests.support import ROOT
from tests.support.text import NO_DROPOUT, random_tokens, tiny_encoder, toy_pairs, train_until

each_model = pytest.mark.parametrize("name", MODELS)


def build(name):
    torch.manual_seed(0)
    source = tiny_encoder(**NO_DROPOUT) if name in BERT_MODELS else WordEmbedding(15, 10)
    return RECIPES[name].build(source, Settings(model=name, hidden_size=6)).eval()


def small(name, encoder, **changes):
    chosen = {"encoder": encoder, "embedding_size": 16, "hidden_size": 16, "batch_size": 16}
    return Settings(model=name, precision="fp32", **applicable(name, chosen | changes))


def test_every_model_has_a_recipe():
    assert tuple(RECIPES) == MODELS


@each_model
@settings(max_examples=10)
@given(sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=4))
def test_a_score_depends_on_neither_padding_nor_neighbours(name, sizes):
    model, lengths = build(name).double(), torch.tensor(sizes).T
    ids = torch.randint(1, 15, (2, len(sizes), 12))  # the padding holds other words
    together = model(ids.flatten(0, 1), lengths.flatten())
    for i, size in enumerate(sizes):
        real = torch.arange(max(size)) < lengths[:, i, None]
        alone = model(ids[:, i, : max(size)] * real, lengths[:, i])
        torch.testing.assert_close(together[i], alone[0], rtol=0, atol=1e-9)


@each_model
def test_the_stock_copy_has_the_same_values_and_gradients(name):
    ours = build(name).double()
    stock, (tokens, _) = StockModel(ours), random_tokens(5, steps=9)
    found = []
    for model in (ours, stock):
        with torch.profiler.profile() as profile:
            logits = model(*tokens.batch(np.arange(5), model, torch.device("cpu")))
        found.append([logits, *torch.autograd.grad(logits.square().sum(), model.parameters())])
        used = {event.name for event in profile.events()} & {"aten::lstm", "aten::gru"}
        assert bool(used) == (model is stock and name != "abcnn")
    torch.testing.assert_close(*found)
    layers = [part for part in ours.modules() if isinstance(part, nn.RNNBase)]
    assert all(isinstance(layer, fastrnn.LSTM | fastrnn.GRU) for layer in layers)


@pytest.mark.parametrize("name", WORD_MODELS)
def test_it_traces_whole_and_steps_in_bfloat16(name):
    model, (tokens, labels) = build(name), random_tokens(4, steps=9)
    batch = tokens.batch(np.arange(4), model, torch.device("cpu"), bucketed=True)
    torch.compiler.reset()
    traced = torch.compile(model, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.testing.assert_close(traced(*batch), model(*batch))
    step = Step(model.train(), Settings(model=name, precision="bf16"))
    assert step(tokens, labels, np.arange(4)).isfinite().all()


@pytest.mark.parametrize("name", MODELS[:-1])
def test_it_learns_and_its_folder_scores_alike(name, encoder, tmp_path):
    chosen = small(name, encoder, epochs=4, lr=1e-2, encoder_lr=5e-3, head_lr=1e-2)
    dev = toy_pairs(60, seed=1)
    result = train(toy_pairs(400), tmp_path, chosen, dev=dev)
    assert result["accuracy"] > 0.9
    matcher = Matcher(tmp_path)
    assert matcher.evaluate(dev)["accuracy"] == result["accuracy"]
    odd = matcher.predict([("", ""), ("unheard of", "猫 " * 40)])
    assert all(0 <= prediction.probability <= 1 for prediction in odd)


def test_a_word_model_resumes_bit_for_bit(tmp_path):
    chosen, pairs = small("esim", None, epochs=2), toy_pairs(60)
    train(pairs, tmp_path / "whole", chosen)
    train_until(6, pairs, tmp_path / "broken", chosen)
    train(pairs, tmp_path / "broken", chosen, resume=True)
    weights = [Matcher(tmp_path / name).model.state_dict() for name in ("whole", "broken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS[:-1])
def test_stored_runs_score_as_they_did(name):
    """These folders were written by the first release that had the models. Never rewrite them."""
    folder = ROOT / "tests/stored/comparison-v1"
    stored = json.loads(folder.with_suffix(".json").read_text("utf-8"))
    found = [p.probability for p in Matcher(folder / name).predict(map(tuple, stored["pairs"]))]
    assert found == pytest.approx(stored[name], abs=1e-4)


def test_bimpm_matches_as_its_paper_writes_it():
    model, seen = BiMPM(WordEmbedding(15, 5), 4, perspectives=3).double().eval(), []
    model.context.register_forward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
    model.aggregate.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.randint(15, (2, 5)), torch.tensor([3, 5]))
    states, matched = seen

    def match(a, b, weights):
        return F.cosine_similarity(weights * a, weights * b)

    sentences = states[0, :3], states[1]
    for side in (0, 1):
        for t, token in enumerate(sentences[side]):
            expected = []
            for direction, w in enumerate(model.perspectives):
                a, others = token.chunk(2)[direction], sentences[1 - side].chunk(2, 1)[direction]
                cosines = F.cosine_similarity(a[None], others)
                expected += [
                    match(a, others[0 if direction else -1], w[0]),
                    torch.stack([match(a, b, w[1]) for b in others]).amax(0),
                    match(a, cosines @ others / cosines.sum().abs(), w[2]),
                    match(a, others[cosines.argmax()], w[3]),
                ]
            torch.testing.assert_close(matched[side, t], torch.cat(expected), rtol=0, atol=1e-3)


def test_abcnn_equals_a_plain_reading_of_its_paper():
    model, ids = ABCNN(WordEmbedding(15, 5), 4).double(), torch.randint(15, (2, 5))

    def attention(a, b):
        table = 1 / (1 + (a[:, None] - b).norm(dim=2))
        return table, table.T

    pair = [model.embedding(ids[0, :3]), model.embedding(ids[1])]
    levels = [[x.mean(0) for x in pair]]
    for block in model.blocks:
        maps = [table @ block.attention_map[: table.shape[1]] for table in attention(*pair)]
        wide = [
            block.convolve(torch.cat(two, 1).T).tanh().T for two in zip(pair, maps, strict=True)
        ]
        levels.append([y.mean(0) for y in wide])
        weighted = [y * a.sum(1, keepdim=True) for y, a in zip(wide, attention(*wide), strict=True)]
        pair = [F.avg_pool1d(y.T, 3, 1).T for y in weighted]
    expected = model.head(torch.stack([F.cosine_similarity(*level, 0) for level in levels]))
    torch.testing.assert_close(model(ids, torch.tensor([3, 5])), expected)


@each_model
def test_scoring_reads_past_the_length_of_training(name):
    folder = ROOT / "tests/stored" / ("run-v1" if name == "bsla" else f"comparison-v1/{name}")
    opening = "big " * 26
    pairs = [(opening + "cat", opening + "dog"), (opening + "cat", opening + "cat")]
    other, same = Matcher(folder).predict(pairs)
    assert abs(other.probability - same.probability) > 1e-6


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    ("name", "dynamo"),
    [*((n, False) for n in ("siamese-lstm", "sla", *BERT_MODELS)), ("bsla", True)],
)
def test_an_onnx_file_takes_other_lengths_and_batches(name, dynamo, tmp_path):
    model, path = build(name), tmp_path / "model.onnx"
    example = torch.randint(1, 15, (4, 6)), torch.tensor([6, 6, 6, 6])
    axes = {"ids": {0: "rows", 1: "steps"}, "lengths": {0: "rows"}}
    torch.onnx.export(model, example, path, dynamo=dynamo, input_names=[*axes], dynamic_axes=axes)
    ids, lengths = torch.randint(1, 15, (6, 9)), torch.tensor([4, 9, 9, 2, 1, 7])
    session = onnxruntime.InferenceSession(path)
    (found,) = session.run(None, {"ids": ids.numpy(), "lengths": lengths.numpy()})
    assert found == pytest.approx(model(ids, lengths).detach().numpy(), abs=1e-4)
