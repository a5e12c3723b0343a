"""What users write today for each option: a Python loop over a cell, on the layer's own weights."""

import torch
import torch.nn.functional as F


def _cell(layer, x, state, w_hh=None):
    w_hh = layer.weight_hh_l0 if w_hh is None else w_hh
    # The function behind nn.LSTMCell.
    return torch.lstm_cell(x, state, layer.weight_ih_l0, w_hh, layer.bias_ih_l0, layer.bias_hh_l0)


def resets(layer, x, h, c, kept):
    return _cell(layer, x, (h * kept, c * kept))


def mask(layer, x, h, c, real):
    return [a.where(real, b) for a, b in zip(_cell(layer, x, (h, c)), (h, c), strict=True)]


def recurrent_dropout(layer, x, h, c, mask):
    return _cell(layer, x, (h * mask, c))


def weight_dropout(layer, x, h, c, w_hh):
    return _cell(layer, x, (h, c), w_hh)


def zoneout(layer, x, h, c, _):
    new = _cell(layer, x, (h, c))
    return [
        a.where(torch.rand_like(a) < layer.zoneout, b) for a, b in zip((h, c), new, strict=True)
    ]


def cell_states(layer, x, h, c, _):
    return _cell(layer, x, (h, c))


def layer_norm(layer, x, h, c, _):
    size = layer.gain_ih_l0.shape
    gates = F.layer_norm(F.linear(x, layer.weight_ih_l0), size, layer.gain_ih_l0, layer.bias_ih_l0)
    gates += F.layer_norm(F.linear(h, layer.weight_hh_l0), size, layer.gain_hh_l0, layer.bias_hh_l0)
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * F.layer_norm(c, c.shape[1:], layer.gain_c_l0, layer.bias_c_l0).tanh(), c


def cho_gru(layer, x, h, c, blocks):
    (w_gates, w_n), (b_gates, b_n) = blocks
    x_gates, x_n = F.linear(x, layer.weight_ih_l0, layer.bias_ih_l0).split(len(b_gates), 1)
    r, z = (x_gates + F.linear(h, w_gates, b_gates)).sigmoid().chunk(2, 1)
    return torch.lerp((x_n + F.linear(r * h, w_n, b_n)).tanh(), h, z), c


def run(option, step, layer, x, flags):
    """Loop over `step`, which is the function named `option`, compiled or not."""
    h = c = x.new_zeros(x.shape[1], layer.hidden_size)
    extras = [None] * len(x)
    if option == "resets":
        extras = (~flags).unsqueeze(2).to(x.dtype)
    elif option == "mask":
        extras = flags.unsqueeze(2)
    elif option == "recurrent_dropout":
        extras = [F.dropout(torch.ones_like(h), layer.recurrent_dropout)] * len(x)
    elif option == "weight_dropout":
        extras = [F.dropout(layer.weight_hh_l0, layer.weight_dropout)] * len(x)
    elif option == "cho_gru":
        parameters = layer.weight_hh_l0, layer.bias_hh_l0
        extras = [[p.split(2 * layer.hidden_size) for p in parameters]] * len(x)
    hs, cs = [], []
    for x_t, extra in zip(x, extras, strict=True):
        h, c = step(layer, x_t, h, c, extra)
        hs.append(h)
        cs.append(c)
    if option == "mask":
        return torch.stack(hs) * extras
    return torch.stack(hs) + torch.stack(cs) if option == "cell_states" else torch.stack(hs)
