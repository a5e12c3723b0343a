"""embed, search and duplicates give what predict does."""

import sys
from itertools import combinations

import pandas as pd
import pytest
import torch

from benchmarks import memory
from fastrnn.errors import InputError
from fastrnn.training import Matcher
from fastrnn.training.runs import search
from tests.support import ROOT
from tests.support.text import toy_pairs

STORED = ROOT / "tests/stored/comparison-v1"
UNKNOWN = ["🍕🍕🍕", "🚗🚗🚗", "🍕🍕🍕!"]
SENTENCES = [*toy_pairs(12).text_a, "", "cat", "cat", *UNKNOWN]


@pytest.fixture(params=["bsla", "bsl", "sla", "siamese-lstm"])
def matcher(request, run, monkeypatch):
    monkeypatch.setattr(search, "_ROWS", 5)
    monkeypatch.setattr(search, "_COLUMNS", 7)
    return Matcher(run if request.param == "bsla" else STORED / request.param)


def scores(matcher, pairs):
    return [prediction.probability for prediction in matcher.predict(pairs)]


def test_embed_encodes_each_sentence_once(matcher):
    seen = []
    matcher.model.lstm.register_forward_hook(lambda _, args, out: seen.append(len(args[0])))
    vectors = matcher.embed(SENTENCES)
    assert sum(seen) == len(set(SENTENCES)) < len(vectors) == len(SENTENCES)
    with torch.no_grad():
        found = matcher.model.head(vectors[:7], vectors[8:15]).sigmoid().tolist()
    pairs = zip(SENTENCES[:7], SENTENCES[8:15], strict=True)
    assert found == pytest.approx(scores(matcher, pairs), abs=1e-5)


@pytest.mark.parametrize("k", [3, 100])
def test_search(matcher, k):
    queries = SENTENCES[-8:]
    for query, hits in zip(queries, matcher.search(queries, SENTENCES, k), strict=True):
        expected = scores(matcher, [(query, text) for text in SENTENCES])
        found = [hit.probability for hit in hits]
        assert found == pytest.approx(sorted(expected, reverse=True)[:k], abs=1e-5)
        assert found == pytest.approx([expected[hit.index] for hit in hits], abs=1e-5)
        assert all(hit.text == SENTENCES[hit.index] for hit in hits)
        assert len({hit.index for hit in hits}) == len(hits)


def test_duplicates(matcher):
    places = list(combinations(range(len(SENTENCES)), 2))
    predictions = matcher.predict(combinations(SENTENCES, 2))
    expected = {at: p.probability for at, p in zip(places, predictions, strict=True) if p.same}
    found = {(i, j): probability for i, j, probability in matcher.duplicates(SENTENCES)}
    assert list(found) == list(expected) and found == pytest.approx(expected, abs=1e-5)
    assert len(matcher.duplicates(SENTENCES, threshold=0)) == len(places)


def test_different_sentences_of_unknown_tokens_are_no_match(matcher):
    different, same = matcher.predict([UNKNOWN[:2], UNKNOWN[:1] * 2])
    assert different.probability < 1e-9 and same.same


def test_nothing_to_compare(run):
    matcher = Matcher(run)
    assert matcher.embed([]).shape == (0, 32) and matcher.predict([]) == []
    assert (
        matcher.search([], ["cat"]) == matcher.duplicates(["cat"]) == matcher.duplicates([]) == []
    )
    assert matcher.search(["cat"], []) == [[]]


def test_refusals(run, monkeypatch):
    with pytest.raises(InputError, match="esim .*no vector"):
        Matcher(STORED / "esim").search(["cat"], ["dog"])
    with pytest.raises(InputError, match="single string"):
        Matcher(run).search("cat", ["dog"])
    with pytest.raises(InputError, match="single column"):
        Matcher(run).duplicates(pd.DataFrame({"text": ["cat"]}))
    monkeypatch.setattr(search, "MAX_HITS", 5)
    with pytest.raises(InputError, match="over 5 pairs match"):
        Matcher(run).duplicates(["cat"] * 5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_follow_the_pairs():
    hits, _, megabytes = memory.in_own_process(memory.duplicates, 50_000, 32)
    assert hits == 5000
    assert megabytes < 200  # a tile takes 8, and there are 650
