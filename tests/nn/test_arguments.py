"""Every argument and form of input that torch.nn takes, and the calls that it refuses."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)

import fastrnn
from fastrnn.ops import log
from tests.support.kernels import TOLERANCE
from tests.support.modules import (
    CELLS,
    HIDDEN,
    INPUT,
    any_module,
    assert_all_close,
    call,
    compare,
    each_kind,
    each_layer,
    each_module,
    floats,
    loss_of,
    sample,
    state_for,
    trace,
    with_stock,
)
from tests.support.targets import CPU, each_target


@each_target
@each_layer
def test_layer_arguments(target, kind):
    @settings(max_examples=6 if target.interpreted else 60)
    @given(
        st.fixed_dictionaries(
            {
                "num_layers": st.integers(1, 3),
                "bias": st.booleans(),
                "batch_first": st.booleans(),
                "bidirectional": st.booleans(),
                **({"proj_size": st.integers(0, HIDDEN - 1)} if kind == "LSTM" else {}),
                **({"nonlinearity": st.sampled_from(["tanh", "relu"])} if kind == "RNN" else {}),
            }
        ),
        st.sampled_from(["padded", "unbatched", "sorted", "unsorted", "lengths"]),
        st.booleans(),
    )
    def check(arguments, form, with_state):
        torch.manual_seed(0)
        ours, stock = with_stock(kind, target, **arguments)
        first, lengths = arguments["batch_first"], [2, 4, 1]
        x = torch.randn((3, 4, INPUT) if first else (4, 3, INPUT))
        use = stock_use = call
        if form == "unbatched":
            x = x[0]
        elif form == "sorted":
            x = pack_padded_sequence(x, sorted(lengths, reverse=True), first)
        elif form == "unsorted":
            x = pack_padded_sequence(x, lengths, first, enforce_sorted=False)
        elif form == "lengths":

            def use(module, x, hx):
                return module(x, hx, lengths=lengths)

            def stock_use(module, x, hx):
                out, state = module(pack_padded_sequence(x, lengths, first, False), hx)
                return pad_packed_sequence(out, first)[0], state

        hx = state_for(ours, *[3] * (form != "unbatched")) if with_state else None
        compare(target, ours, stock, x, hx, use=use, stock_use=stock_use)

    check()


@each_target
@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize(("bias", "lead"), [(True, (3,)), (False, ())])
def test_cell_arguments(target, kind, bias, lead):
    def two_steps(cell, x, hx):
        return cell(x), cell(x, cell(x, hx))

    ours, stock = with_stock(kind, target, bias=bias)
    compare(target, ours, stock, torch.randn(*lead, INPUT), state_for(ours, *lead), use=two_steps)


@each_target
@each_layer
def test_packed_by_hand(target, kind):
    packed = PackedSequence(torch.randn(6, INPUT), torch.tensor([3, 2, 1]))
    compare(target, *with_stock(kind, target, bidirectional=True), packed)


@each_target
@each_layer
def test_length_zero_returns_the_initial_state(target, kind):
    ours, _ = with_stock(kind, target, num_layers=2, bidirectional=True)
    hx = [t.to(target.device) for t in floats(state_for(ours, 2))]
    x = torch.full((3, 2, INPUT), torch.nan, device=target.device)
    with target.serves():
        out, state = ours(x, tuple(hx) if kind == "LSTM" else hx[0], lengths=torch.tensor([0, 0]))
    assert not out.any()
    torch.testing.assert_close(floats(state), hx, rtol=0, atol=0)


@each_layer
def test_dropout_between_layers_draws_the_masks_that_torch_does(kind):
    def seeded(module, x):
        torch.manual_seed(1)
        return module(x)

    compare(CPU, *with_stock(kind, CPU, num_layers=3, dropout=0.4), sample(kind), use=seeded)


@each_target
@each_module
def test_empty_batch(target, kind):
    ours, exact = any_module(kind, target)
    x = sample(kind, batch=0).transpose(0, 1) if kind in ("pooling", "head") else sample(kind, 3, 0)
    with fastrnn.backend(target.backend):
        assert_all_close(trace(ours, (x,), call), trace(exact, (x,), call))


@each_module
def test_meta_device(kind):
    ours, exact = any_module(kind, CPU)
    result = ours.to("meta")(sample(kind).to("meta"))
    loss_of(result).backward()
    assert [t.shape for t in floats(result)] == [
        t.shape for t in floats(exact(sample(kind).double()))
    ]
    assert all(p.grad.shape == p.shape for p in ours.parameters())


@each_module
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_dtypes_on_the_cpu(kind, dtype):
    ours, exact = any_module(kind, CPU)
    exact.load_state_dict(ours.to(dtype).state_dict())
    x = sample(kind).to(dtype)
    with CPU.serves():
        results = trace(ours, (x,), call)
    assert {t.dtype for t in results} == {dtype}
    assert_all_close(results, trace(exact, (x,), call), TOLERANCE[dtype])


@each_layer
@pytest.mark.parametrize("batch_first", [False, True])
def test_results_have_torchs_strides(kind, batch_first):
    ours, stock = with_stock(kind, CPU, batch_first=batch_first, bidirectional=True)
    x = sample(kind)
    for result, expected in zip(floats(ours(x)), floats(stock(x.double())), strict=True):
        assert result.stride() == expected.stride()


def _bad_calls(module):
    x, hx = sample(type(module).__name__), state_for(module, 2)

    def changed(change):
        return tuple(map(change, hx)) if isinstance(hx, tuple) else change(hx)

    yield x[..., :-1], hx
    yield x.double(), None
    yield x.long(), None
    yield x[None, None], None
    yield x[0], hx
    yield x, changed(lambda s: s[..., :-1])
    yield x, changed(lambda s: s[..., :1, :].expand(*s.shape[:-2], 3, -1))
    yield x, changed(lambda s: s.double())
    yield x, changed(lambda s: s[None])
    if x.dim() == 3:
        yield x[:0], None
        yield x, changed(lambda s: torch.cat([s, s]))


@each_kind
def test_bad_calls_raise_torchs_exception_before_any_kernel(kind):
    ours, stock = with_stock(kind, CPU)
    for x, hx in _bad_calls(ours):
        with pytest.raises((RuntimeError, ValueError)) as expected:
            stock.float()(x, hx)
        with log.record() as choices, pytest.raises(expected.type):
            ours(x, hx)
        assert not choices


@each_kind
def test_mixed_devices(kind):
    with pytest.raises(RuntimeError, match="same device"):
        with_stock(kind, CPU)[0](sample(kind).to("meta"))


@pytest.mark.parametrize(
    ("packed", "hx"),
    [
        (pack_sequence([torch.randn(2, INPUT + 1)]), None),
        (pack_sequence([torch.randn(2, INPUT)] * 3), torch.zeros(1, 2, HIDDEN)),
        (PackedSequence(torch.randn(3, INPUT), torch.tensor([2, 2])), None),
        (PackedSequence(torch.randn(3, INPUT), torch.tensor([1, 2])), None),
        (PackedSequence(torch.randn(3, INPUT), torch.tensor([4, -1])), None),
        (
            PackedSequence(torch.randn(3, INPUT), torch.tensor([2, 1]), torch.tensor([0, 2, 1])),
            None,
        ),
        (PackedSequence(torch.randn(0, INPUT), torch.tensor([], dtype=torch.int64)), None),
    ],
)
def test_bad_packed_input(packed, hx):
    with pytest.raises(RuntimeError):
        fastrnn.GRU(INPUT, HIDDEN)(packed, hx)


@pytest.mark.parametrize(
    ("lengths", "error"),
    [([1, 4], ValueError), ([-1, 2], ValueError), ([1], ValueError), ([1.0, 2.0], TypeError)],
)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_bad_lengths(lengths, error, backend):
    with fastrnn.backend(backend), pytest.raises(error, match="lengths"):
        fastrnn.GRU(INPUT, HIDDEN)(sample("GRU"), lengths=lengths)


@pytest.mark.parametrize("name", ["weight_ih_l1", "weight_hh_l0", "bias_hh_l1_reverse"])
@pytest.mark.parametrize("damage", ["shape", "dtype", "freed"])
def test_damaged_weights_raise(name, damage):
    layer = fastrnn.LSTM(INPUT, HIDDEN, 2, bidirectional=True)
    weight = getattr(layer, name)
    if damage == "freed":
        weight.untyped_storage().resize_(0)
    else:
        setattr(layer, name, nn.Parameter(weight[1:] if damage == "shape" else weight.double()))
    with pytest.raises(RuntimeError):
        layer(sample("LSTM"))
