"""Launch plans at sizes that the host build is too slow to run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrnn.cells.registry import BUILT_IN, CELLS

pytest.importorskip("fastrnn._cuda", reason="the CUDA kernels were not built")

from fastrnn.backends.gpu.cuda.plan import Algorithm, Limits, Shape, make_plan  # noqa: E402
from fastrnn.backends.gpu.cuda.products import THREADS, WARPS, count  # noqa: E402

H100 = Limits(132, 227 * 1024)
CARDS = [H100, Limits(108, 163 * 1024), Limits(20, 99 * 1024), Limits(1, 99 * 1024)]


@st.composite
def shapes(draw):
    cell = CELLS[draw(st.sampled_from(list(BUILT_IN)))]
    hidden = draw(st.integers(1, 200) | st.integers(1, 9000))
    projected, itemsize = cell.extra_states and draw(st.booleans()), draw(st.sampled_from([2, 4]))
    return Shape(
        cell,
        hidden,
        width=draw(st.integers(1, hidden)) if projected else hidden,
        batch=draw(st.integers(1, 200) | st.integers(1, 100_000)),
        directions=draw(st.integers(1, 2)),
        itemsize=itemsize,
        exact=itemsize == 4 and draw(st.booleans()),
        projected=projected,
        layer_norm=draw(st.integers(0, 3)) == 3,
        one_step=draw(st.booleans()),
        plain=cell.gates > 1 and draw(st.booleans()),
    )


@settings(max_examples=150)
@given(shapes(), st.sampled_from(CARDS), st.booleans())
def test_plans_cover_the_layer_and_fit_the_card(shape, card, backward):
    plain = not (shape.projected or shape.layer_norm or shape.cell is CELLS["cho_gru"])
    for algorithm in Algorithm:
        plan = make_plan(algorithm, shape, card, backward)
        if isinstance(plan, str):
            assert algorithm != Algorithm.PHASED and not (algorithm == Algorithm.STEP and plain)
            continue
        split, main = plan.split, plan.split.main
        assert plan.shared_bytes <= card.shared_bytes
        if split.slices > 1 and algorithm != Algorithm.STEP:
            assert split.groups * shape.directions * split.slices <= card.blocks
        assert (main.folds - 1) * main.chunk_share < main.chunks <= main.folds * main.chunk_share
        assert main.tile_share <= (2 if shape.exact else 3) * (
            1 + (split.resident and algorithm == Algorithm.GRID)
        )
        if algorithm != Algorithm.GRID:
            assert split.groups * split.rows >= shape.batch
        if algorithm != Algorithm.PHASED:
            assert split.slices * split.units >= shape.hidden
            assert split.rows * split.units <= THREADS * split.vector
            assert split.slices % split.parts == split.units % split.vector == 0
        if algorithm <= Algorithm.LINKED:
            assert split.rows <= 8 and count(main.tiles, main.tile_share) * main.folds <= WARPS


@pytest.mark.parametrize("backward", [False, True])
def test_a_large_layer_stays_on_chip_and_splits_its_backward_sum(backward):
    shape = Shape(CELLS["lstm"], 768, 768, 128, 2, 2, False, False, False, False)
    split = make_plan(Algorithm.GRID, shape, H100, backward).split
    assert split.resident and split.groups * split.rows >= shape.batch
    assert (split.parts > 1) == backward
    assert split.units % 8 == 0  # whole sectors


@pytest.mark.parametrize("backward", [False, True])
def test_a_long_sequence_with_a_small_batch_has_its_weights_in_registers(backward):
    shape = Shape(CELLS["lstm"], 768, 768, 16, 1, 2, False, False, False, False, plain=True)
    split = make_plan(Algorithm.LINKED, shape, H100, backward).split
    assert split.rows <= 4 and Algorithm.LINKED.held(backward)[1] >= 0.75 * split.main.chunk_share
