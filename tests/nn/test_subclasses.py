"""Options and overridden methods, in subclasses and in converted layers."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn
from fastrnn.functional import RATES
from tests.support.modules import HIDDEN, INPUT, compare, each_layer, floats, sample, state_for
from tests.support.targets import CPU


class Mine(fastrnn.GRU):
    def schedule(self, rate):
        self.zoneout = rate


MAKERS = {
    "ours": lambda: fastrnn.GRU(INPUT, HIDDEN),
    "subclass": lambda: Mine(INPUT, HIDDEN),
    "converted": lambda: fastrnn.convert(nn.GRU(INPUT, HIDDEN)),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(
        fastrnn.GRU(INPUT, HIDDEN), "weight_hh_l0"
    ),
}


def seeded(layer, x):
    torch.manual_seed(1)
    return layer(x)[0]


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize(("name", "value"), [*((r, 0.5) for r in RATES), ("reset_after", False)])
def test_an_assigned_option_takes_effect(make, name, value):
    x = sample("GRU")
    torch.manual_seed(0)
    layer = make()
    torch.manual_seed(0)
    expected = fastrnn.GRU(INPUT, HIDDEN, **{name: value})
    setattr(layer, name, value)
    torch.testing.assert_close(seeded(layer, x), seeded(expected, x))
    assert f"{name}={value}" in repr(copy.copy(layer) if type(layer) is Mine else layer)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize(
    ("name", "value"), [("zoneout", 5.0), ("weight_dropout", "0.1"), ("layer_norm", True)]
)
def test_an_assigned_option_is_checked(make, name, value):
    with pytest.raises(ValueError, match=name):
        setattr(make(), name, value)


def test_rates_of_other_number_types_and_in_the_functional_form():
    layer = fastrnn.GRU(INPUT, HIDDEN)
    layer.zoneout, layer.weight_dropout = np.float32(0.5), torch.tensor(0.25)
    assert (layer.zoneout, layer.weight_dropout) == (0.5, 0.25)
    weights = [[fastrnn.functional.Weights(*layer.all_weights[0])]]
    with pytest.raises(ValueError, match="zoneout"):
        fastrnn.functional.recurrent("gru", sample("GRU"), None, weights, zoneout=-1)


def test_a_subclass_schedules_a_rate():
    layer, x = Mine(INPUT, HIDDEN), sample("GRU")
    layer.schedule(0.0)
    layer.schedule(1.0)
    assert not layer(x)[0].any()
    del layer.zoneout
    assert layer(x)[0].any()


def test_what_a_subclass_sets_while_it_is_built_is_its_own_and_it_is_told():
    class Own(Mine):
        def __init__(this):
            super().__init__(INPUT, HIDDEN)
            this.schedule(0.0)

    layer = Own()
    with pytest.warns(UserWarning, match="Own has a zoneout of its own"):
        layer.schedule(1.0)
    assert layer(sample("GRU"))[0].any()


def test_a_converted_layers_own_attribute_stays_its_own():
    layer, x = nn.GRU(INPUT, HIDDEN), sample("GRU")
    layer.zoneout = 0.5
    with pytest.warns(UserWarning, match="of its own"):
        fastrnn.convert(layer).zoneout = 1.0
    assert layer(x)[0].any()


def test_revert_leaves_no_option_behind():
    assert vars(fastrnn.revert(fastrnn.GRU(2, 3))).keys() == vars(nn.GRU(2, 3)).keys()


def test_a_users_class_after_ours_gets_its_arguments_by_name():
    class Wide(nn.GRU):
        def __init__(self, inputs, hidden, **keywords):
            super().__init__(inputs, 2 * hidden, **keywords)

    assert type("Both", (fastrnn.GRU, Wide), {})(2, 3, 2).weight_hh_l1.shape == (18, 6)


def test_an_rnn_goes_by_its_mode_as_torchs_does():
    layer = fastrnn.RNN(INPUT, HIDDEN)
    layer.mode = "RNN_RELU"
    assert layer(sample("RNN"))[0].min() == 0


@pytest.mark.parametrize("where", ["instance", "class", "before convert"])
def test_a_method_that_is_replaced_later(where):
    layer = (
        type("Late", (fastrnn.GRU,), {})(INPUT, HIDDEN) if where == "class" else nn.GRU(INPUT, 6)
    )
    if where == "instance":
        fastrnn.convert(layer)
    (type(layer) if where == "class" else layer).permute_hidden = lambda *args: 0 * args[-2]
    with torch.no_grad():
        assert not fastrnn.convert(layer)(sample("GRU"))[1].any()


def overriding(library, kind, calls):
    class Overriding(getattr(library, kind)):
        def check_forward_args(self, input, hidden, batch_sizes):
            calls.append(tuple(input.shape))
            super().check_forward_args(input, hidden, batch_sizes)

        def permute_hidden(self, hx, permutation):
            hx = super().permute_hidden(hx, permutation)
            return tuple(2 * state for state in hx) if kind == "LSTM" else 2 * hx

    return Overriding(INPUT, HIDDEN, batch_first=True)


@each_layer
@pytest.mark.parametrize("form", ["padded", "unbatched", "packed"])
def test_methods_that_torchs_forward_calls_may_be_overridden(kind, form):
    calls = [], []
    ours, stock = overriding(fastrnn, kind, calls[0]), overriding(nn, kind, calls[1]).double()
    stock.load_state_dict(ours.state_dict())
    x = sample(kind)
    packed = pack_padded_sequence(x, [1, 2, 2], batch_first=True, enforce_sorted=False)
    x = {"padded": x, "unbatched": x[0], "packed": packed}[form]
    compare(CPU, ours, stock, x, state_for(ours, *[3] * (form != "unbatched")))
    assert calls[0] == calls[1]


@pytest.mark.parametrize("batched", [False, True])
def test_our_arguments_work_beside_an_overridden_method(batched):
    class Unchecked(fastrnn.LSTM):
        def check_input(self, input, batch_sizes):
            pass

    layer, plain = (kind(INPUT, HIDDEN, layer_norm=True) for kind in (Unchecked, fastrnn.LSTM))
    plain.load_state_dict(layer.state_dict())
    x, lengths = (sample("LSTM"), [3, 1]) if batched else (sample("LSTM")[:, 0], 2)
    extras = {"lengths": lengths, "resets": x[..., 0] > 0, "cell_states": True}
    torch.testing.assert_close(floats(layer(x, **extras)), floats(plain(x, **extras)))


def test_an_overriding_subclass_compiles_into_one_graph():
    class Doubled(fastrnn.GRU):
        def permute_hidden(self, hx, permutation):
            return 2 * hx

    layer, x = Doubled(INPUT, HIDDEN), sample("GRU")
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(compiled, layer(x))
