import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.bsla_contenders import LCQMC_LENGTHS
from fastrnn.models.packing import pack


def lcqmc_batches(count):
    shares = np.array(list(LCQMC_LENGTHS.values()))
    rng = np.random.default_rng(0)
    return rng.choice(list(LCQMC_LENGTHS), (count, 128), p=shares / shares.sum()).tolist()


@settings(deadline=None)
@given(st.lists(st.integers(0, 70), min_size=1, max_size=40), st.booleans())
def test_each_sentence_lies_whole_in_one_row(lengths, bucketed):
    sentence, position, slot = pack(lengths, 70, bucketed=bucketed)
    assert (sentence >= 0).sum() == sum(lengths)
    for index, length in enumerate(lengths):
        slots = slot[index, :length]
        assert sentence.flatten()[slots].tolist() == [index] * length
        assert position.flatten()[slots].tolist() == list(range(length))
        assert len((slots // sentence.shape[1]).unique()) <= 1


def test_rows_are_narrow_and_full():
    packings = [pack(lengths, 25).sentence for lengths in lcqmc_batches(50)]
    assert np.mean([(rows < 0).float().mean() for rows in packings]) < 0.005
    assert max(rows.shape[1] for rows in packings) < 48


def test_bucketed_shapes_are_few():
    shapes = {pack(lengths, 25, bucketed=True).sentence.shape for lengths in lcqmc_batches(200)}
    assert len(shapes) <= 4


@pytest.mark.parametrize("length", [-1, 26])
def test_length_out_of_range(length):
    with pytest.raises(ValueError, match="between 0 and"):
        pack([3, length], 25)
