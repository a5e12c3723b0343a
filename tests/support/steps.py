"""Random steps, and a plain loop over a step to hold `Recurrent` against."""

import copy
import random

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import fastrnn

# Each keeps values of about unit size so, and none has a jump.
UNARY = [
    *(torch.sigmoid, torch.tanh, torch.sin, torch.cos, torch.erf, torch.neg, F.softsign, F.silu),
    *(F.gelu, F.elu, F.mish, F.softplus, F.logsigmoid, torch.relu, torch.abs, F.leaky_relu),
    lambda a: torch.exp(-a * a),
    lambda a: torch.log(1 + a**2),
    lambda a: torch.sqrt(a * a + 0.5),
    lambda a: (1 + a * a) ** -0.3,
    lambda a: a.clamp(-0.7, 0.9),
    lambda a: 0.5 - 0.25 * a,
    lambda a: a,
    torch.zeros_like,
]
BINARY = [
    *(torch.maximum, torch.minimum, torch.logaddexp),
    lambda a, b: 0.6 * (a + b),
    lambda a, b: torch.sub(a, b, alpha=0.5),
    lambda a, b: a * torch.tanh(b),
    lambda a, b: torch.sigmoid(a + b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > 0, a * b.sigmoid(), 0.1 * a),
    lambda a, b: torch.lerp(a, b, a.sigmoid()),
    lambda a, b: (0.5 + a.sigmoid()) ** b.tanh(),
    lambda a, b: a - a.detach() * b.sigmoid(),
]


def random_cell(seed):
    rng = random.Random(seed)
    gates, states, vectors = rng.randint(1, 5), rng.randint(1, 4), rng.randint(0, 3)
    recurrent = rng.choice([gates, gates, 0, rng.randint(1, 5)])
    additive, reads_h = recurrent == gates and rng.random() < 0.6, rng.random() < 0.6

    @fastrnn.cell(gates=gates, recurrent_gates=recurrent, states=states, vectors=vectors)
    def step(x, r, state, v):
        rng = random.Random(seed)
        values = [a + b for a, b in zip(x, r, strict=True)] if additive else [*x, *r]
        values += [*state[not reads_h :], *v]
        for _ in range(rng.randint(1, 14)):
            arguments = rng.choice(values[-3:]), rng.choice(values)
            unary = rng.random() < 0.35
            values.append(rng.choice(UNARY if unary else BINARY)(*arguments[: 2 - unary]))
        return torch.tanh(values[-1] + values[0]), *rng.choices(values, k=states - 1)

    step.reads_h = reads_h
    return step


cells = st.integers(0, 2**16).map(random_cell)


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def loop(layer, cell, x, hx=None, mask=None, resets=None):
    """What a user would write: the layer's own parameters, and the Python step, by autograd."""
    steps, batch, hidden = *x.shape[:2], layer.hidden_size
    sizes = layer.proj_size or hidden, *[hidden] * (cell.sizes.states - 1)
    mask = torch.ones(steps, batch, dtype=torch.bool) if mask is None else mask
    finals, directions = [], 1 + layer.bidirectional
    for index in range(layer.num_layers * directions):
        if index % directions == 0:
            outputs, inputs = [], x
        reverse = index % directions
        suffix = f"_l{index // directions}{'_reverse' * reverse}"
        own = {n.removesuffix(suffix): p for n, p in layer.named_parameters() if n.endswith(suffix)}
        state = [x.new_zeros(batch, size) for size in sizes]
        state = state if hx is None else [s[index] for s in as_tuple(hx)]
        out = [None] * steps
        for t in range(steps)[:: -1 if reverse else 1]:
            if resets is not None and t + reverse < steps:
                inside = mask[t + reverse :].any(0) & (mask[t + 1 :].any(0) | (not reverse))
                cut = resets[t + reverse] & inside & (mask[: t + 1].any(0) | (not reverse))
                state = [s.masked_fill(cut[:, None], 0) for s in state]
            new = _step(layer, cell, own, inputs[t].masked_fill(~mask[t, :, None], 0), state)
            keep = getattr(layer, "zoneout", 0)
            new = [keep * s + (1 - keep) * n for s, n in zip(state, new, strict=True)]
            state = [n.where(mask[t, :, None], s) for s, n in zip(state, new, strict=True)]
            out[t] = state[0].masked_fill(~mask[t, :, None], 0)
        outputs.append(torch.stack(out))
        finals.append(state)
        x = torch.cat(outputs, 2)
    return x, tuple(map(torch.stack, zip(*finals, strict=True)))


def _step(layer, cell, own, x, state):
    def gates(product, end):
        if "gain_ih" in own:
            product = F.layer_norm(product, product.shape[1:], own[f"gain_{end}"])
        return (product + own.get(f"bias_{end}", 0)).split(layer.hidden_size, 1)

    r = ()
    if "weight_hh" in own:
        w = own["weight_hh"].unflatten(0, (cell.sizes.recurrent_gates, layer.heads, -1))
        product = torch.einsum("gnoi,bni->bgno", w, state[0].unflatten(1, (layer.heads, -1)))
        r = gates(product.flatten(1), "hh")
    v = tuple(own.get("vectors", ()))
    h, *others = as_tuple(cell(gates(x @ own["weight_ih"].T, "ih"), r, tuple(state), v))
    return [h @ own["weight_hr"].T if "weight_hr" in own else h, *others]


def in_float64(layer):
    return copy.deepcopy(layer).to("cpu", torch.float64)
