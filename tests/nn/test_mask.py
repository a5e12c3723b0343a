"""`mask=` on the built-in layers, against torch's layer on the steps that are left."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastrnn
from tests.support.modules import INPUT, compare, each_layer, floats, state_for, with_stock
from tests.support.targets import CPU, each_target

MASK = torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]]).T > 0


def one_by_one(layer, x, hx):
    outputs, states = [], []
    for b, kept in enumerate(MASK.T):
        state = tuple(s[:, b] for s in hx) if isinstance(hx, tuple) else hx[:, b]
        out = x.new_zeros(len(x), 2 * layer.hidden_size)
        if kept.any():
            out[kept], state = layer(x[kept, b], state)
        outputs.append(out)
        states.append(floats(state))
    return torch.stack(outputs, 1), [torch.stack(s, 1) for s in zip(*states, strict=True)]


def masked(layer, x, hx):
    return layer(x, hx, mask=MASK.to(x.device))


def packed(layer, x, hx):
    def pack(t):
        return pack_padded_sequence(t, [5, 4, 5, 2], enforce_sorted=False)

    out, state = layer(pack(x), hx, mask=pack(MASK))
    return pad_packed_sequence(out)[0], state


def with_lengths(layer, x, hx):
    mask = MASK.clone()
    mask[3:, 1] = True
    return layer(x, hx, lengths=[5, 3, 5, 5], mask=mask)


@each_layer
@each_target
@pytest.mark.parametrize("use", [masked, packed, with_lengths])
def test_masked_steps_are_left_out(target, kind, use):
    ours, stock = with_stock(kind, target, num_layers=2, bidirectional=True)
    x = torch.randn(5, 4, INPUT).masked_fill(~MASK[..., None], torch.nan)
    compare(target, ours, stock, x, state_for(ours, 4), use=use, stock_use=one_by_one)


def test_other_layouts_and_a_reset_in_a_gap():
    class Checking(fastrnn.GRU):
        def check_input(self, *args):
            super().check_input(*args)

    x, resets = torch.randn(5, 4, INPUT), torch.zeros(5, 4, dtype=torch.bool)
    resets[1, 1] = True
    for layer in (
        fastrnn.GRU(INPUT, 6),
        Checking(INPUT, 6),
        fastrnn.freeze(torch.nn.GRU(INPUT, 6)),
    ):
        out = layer(x, mask=MASK, resets=resets)[0]
        torch.testing.assert_close(out[2, 1], layer(x[2:3, 1])[0][0])
        layer.batch_first = True
        turned = layer(x.transpose(0, 1), mask=MASK.T, resets=resets.T)[0]
        torch.testing.assert_close(turned, out.transpose(0, 1))
        torch.testing.assert_close(layer(x[:, 0], mask=MASK[:, 0])[0], out[:, 0])


def test_bad_masks_and_lengths_are_refused():
    layer, x = with_stock("GRU", CPU)[0], torch.randn(5, 4, INPUT)
    for keywords, reason in [
        ({"mask": MASK.long()}, "mask must be a bool"),
        ({"mask": MASK.T}, "Expected mask size"),
        ({"mask": MASK, "lengths": [1, 2, 3, 6]}, "between 0 and"),
        ({"mask": MASK, "lengths": [1]}, "one integer for each"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=reason):
            layer(x, **keywords)
