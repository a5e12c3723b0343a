"""Each option that torch.nn lacks, through the modules, against a plain loop in float64.

The loop here follows the papers, one sequence at a time, and shares no code with the package.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastrnn
from fastrnn.ops import masks, stack
from tests.support.modules import assert_all_close, compare, state_for, trace
from tests.support.targets import CPU, each_target

INPUT, HIDDEN, STEPS, LENGTHS = 5, 9, 4, [3, 4, 1]


def one_step(layer, p, x, h, c, mask):
    def product(kind, value, rows):
        result = p[f"weight_{kind}"][rows] @ value
        if layer.layer_norm:
            result = F.layer_norm(result, result.shape, p[f"gain_{kind}"][rows])
        return result + p[f"bias_{kind}"][rows]

    if isinstance(layer, torch.nn.GRU):
        gates, last = slice(2 * HIDDEN), slice(2 * HIDDEN, None)
        r, z = (product("ih", x, gates) + product("hh", h * mask, gates)).sigmoid().chunk(2)
        recurrent = product("hh", h * mask * (1 if layer.reset_after else r), last)
        n = (product("ih", x, last) + recurrent * (r if layer.reset_after else 1)).tanh()
        return (1 - z) * n + z * h, c
    total = product("ih", x, slice(None)) + product("hh", h * mask, slice(None))
    if isinstance(layer, torch.nn.RNN):
        return total.tanh(), c
    i, f, g, o = total.chunk(4)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    shown = F.layer_norm(c, c.shape, p["gain_c"], p["bias_c"]) if layer.layer_norm else c
    return o.sigmoid() * shown.tanh(), c


def one_direction(layer, p, xs, h, c, boundaries, reverse, mask, zones):
    hs, cs = {}, {}
    for t in reversed(range(len(xs))) if reverse else range(len(xs)):
        if t + reverse in boundaries:
            h, c = 0 * h, 0 * c
        new_h, new_c = one_step(layer, p, xs[t], h, c, mask)
        h = hs[t] = torch.lerp(new_h, h, zones[t, :HIDDEN])
        c = cs[t] = torch.lerp(new_c, c, zones[t, -HIDDEN:])
    return *(torch.stack([s[t] for t in range(len(xs))]) for s in (hs, cs)), h, c


def plain_loop(layer, x, hx, resets, drawn):
    """Two layers in two directions. `drawn` has the masks in the order that they were drawn."""
    lstm = isinstance(layer, torch.nn.LSTM)
    h0, c0 = hx if lstm else (hx, hx)
    sequences = [x[:length, b] for b, length in enumerate(LENGTHS)]
    finals, drawn = [], iter(drawn)

    def next_mask(rate, shape, otherwise):
        return next(drawn) if rate and layer.training else x.new_full(shape, otherwise)

    for index in range(2):
        connections = [next_mask(layer.weight_dropout, (), 1) for _ in range(2)]
        inputs = next_mask(layer.recurrent_dropout, (2, 3), 1)
        zones = next_mask(layer.zoneout, (2, STEPS, 3, HIDDEN), layer.zoneout)
        both = []
        for d, suffix in enumerate([f"_l{index}", f"_l{index}_reverse"]):
            p = {n[: -len(suffix)]: w for n, w in layer.named_parameters() if n.endswith(suffix)}
            p["weight_hh"] = p["weight_hh"] * connections[d]
            rows = []
            for b, xs in enumerate(sequences):
                boundaries = [t for t in range(len(xs)) if resets is not None and resets[t, b]]
                state = h0[2 * index + d, b], c0[2 * index + d, b]
                rows.append(
                    one_direction(layer, p, xs, *state, boundaries, d, inputs[d, b], zones[d, :, b])
                )
            finals.append([torch.stack([row[i] for row in rows]) for i in (2, 3)])
            both.append(rows)
        sequences, cells = (
            [torch.cat([a[i], b[i]], 1) for a, b in zip(*both, strict=True)] for i in (0, 1)
        )
    out, cells = map(torch.nn.utils.rnn.pad_sequence, (sequences, cells))
    h, c = (torch.stack(states) for states in zip(*finals, strict=True))
    return (out, h, c, cells) if lstm else (out, h)


RATES = {"recurrent_dropout": 0.3, "weight_dropout": 0.3, "zoneout": 0.3}
CASES = [
    *(("LSTM", {name: rate}) for name, rate in RATES.items()),
    ("LSTM", {"resets": True}),
    ("LSTM", {"layer_norm": True}),
    ("GRU", {"layer_norm": True}),
    ("GRU", {"reset_after": False}),
    *((kind, {**RATES, "resets": True, "layer_norm": True}) for kind in ("LSTM", "GRU", "RNN")),
    ("GRU", {**RATES, "resets": True, "layer_norm": True, "reset_after": False}),
]


@each_target
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(
    ("kind", "options"), CASES, ids=lambda v: v if isinstance(v, str) else "+".join(v)
)
def test_against_a_plain_loop(target, kind, options, training, monkeypatch):
    if target.interpreted and len(options) == 1:
        pytest.skip("the interpreter is slow, and the combined cases cover each option")
    options = dict(options)
    resets = torch.rand(STEPS, 3) < 0.4 if options.pop("resets", False) else None
    layer = getattr(fastrnn, kind)(INPUT, HIDDEN, 2, bidirectional=True, **options).train(training)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    drawn = []
    for name in ("bernoulli", "dropout_mask"):

        def recorded(*arguments, draw=getattr(stack, name)):  # noqa: B008
            mask = draw(*arguments)
            drawn.append(mask.cpu().double())
            return mask

        monkeypatch.setattr(stack, name, recorded)

    def fused(layer, x, hx):
        flags = None if resets is None else resets.to(x.device)
        return layer(x, hx, lengths=LENGTHS, resets=flags, cell_states=kind == "LSTM")

    exact, inputs = (
        copy.deepcopy(layer).double(),
        (torch.randn(STEPS, 3, INPUT), state_for(layer, 3)),
    )
    with target.serves():
        results = trace(layer.to(target.device), inputs, fused)
    assert_all_close(results, trace(exact, inputs, lambda *args: plain_loop(*args, resets, drawn)))


@each_target
def test_resets_cut_a_document_into_independent_parts(target):
    def whole(layer, x):
        resets = torch.tensor([[False, False, True, False, False]], device=x.device)
        return layer(x, resets=resets)[0]

    def parts(layer, x):
        return torch.cat([layer(part)[0] for part in x.split([2, 3], 1)], 1)

    layer = fastrnn.LSTM(INPUT, HIDDEN, 2, batch_first=True, bidirectional=True)
    stock = fastrnn.revert(copy.deepcopy(layer)).double()
    compare(
        target, layer.to(target.device), stock, torch.randn(1, 5, INPUT), use=whole, stock_use=parts
    )


def test_packed_resets_and_cell_states():
    layer = fastrnn.LSTM(INPUT, HIDDEN, bidirectional=True)
    x, resets = torch.randn(STEPS, 3, INPUT), torch.rand(STEPS, 3) < 0.4
    packed, flags = (pack_padded_sequence(t, LENGTHS, enforce_sorted=False) for t in (x, resets))
    out, state, cells = layer(packed, resets=flags, cell_states=True)
    padded = pad_packed_sequence(out)[0], state, pad_packed_sequence(cells)[0]
    torch.testing.assert_close(padded, layer(x, lengths=LENGTHS, resets=resets, cell_states=True))
    with pytest.raises(ValueError, match="packed as the input is"):
        layer(packed, resets=pack_padded_sequence(resets, [4, 3, 1]))


@pytest.mark.parametrize(
    ("kind", "options"), [("LSTM", {}), ("GRU", {"reset_after": False}), ("RNN", {})]
)
def test_a_cell_streams_what_its_layer_gives(kind, options):
    layer = getattr(fastrnn, kind)(INPUT, HIDDEN, layer_norm=True, **options)
    cell = getattr(fastrnn, f"{kind}Cell")(INPUT, HIDDEN, layer_norm=True, **options)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    x, state = torch.randn(STEPS, 3, INPUT), None
    with CPU.serves():
        for x_t in x:
            state = cell(x_t, state)
    torch.testing.assert_close(state[0] if kind == "LSTM" else state, layer(x)[0][-1])


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.75, 1.0])
def test_masks_have_their_rate_and_keep_the_mean(rate):
    flags = masks.bernoulli((301, 333), rate, torch.device("cpu"))
    assert flags.float().mean().item() == pytest.approx(rate, abs=0.005)
    mean = masks.dropout_mask((301, 333), rate, torch.ones(1)).mean().item()
    assert mean == pytest.approx(float(rate < 1), abs=0.02)


def test_reset_parameters_restores_the_norms():
    layer = fastrnn.LSTM(INPUT, HIDDEN, layer_norm=True)
    layer.reset_parameters()
    assert layer.gain_hh_l0.eq(1).all() and not layer.bias_c_l0.any() and layer.bias_hh_l0.any()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: fastrnn.GRU(5, 4)(x, cell_states=True), ValueError, "no cell state"),
        (lambda x: fastrnn.LSTM(5, 4, reset_after=False), TypeError, "reset_after"),
        (lambda x: fastrnn.LSTM(5, 4, zoneout=1.5), ValueError, "zoneout"),
        (lambda x: fastrnn.RNN(5, 1, layer_norm=True), ValueError, "one unit"),
        (lambda x: fastrnn.GRU(5, 4)(x, resets=x[..., 0]), TypeError, "bool"),
        (lambda x: fastrnn.GRU(5, 4)(x, resets=x[0] > 0), RuntimeError, "resets size"),
        (lambda x: fastrnn.revert(fastrnn.GRU(5, 4, reset_after=False)), ValueError, "reset_after"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.randn(3, 2, 5))
