"""Training users' cells, beside jax.lax.scan and the loops that torch offers."""

import importlib.util
import types

import pytest
import torch
import torch.nn.functional as F

import fastrnn
from benchmarks.platforms import SECONDS, each_platform
from fastrnn._bench import layers
from fastrnn.cells.program import parse

SIZES = {64: (200, 16), 256: (100, 32)}  # steps and batch, by the hidden size
JAX = "JAX"


@fastrnn.cell(gates=4, states=2)
def lstm(x, r, state, v):
    i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


@fastrnn.cell(gates=2, vectors=1)
def janet(x, r, state, v):
    s = x[0] + r[0]
    return s.sigmoid() * state[0] + (1 - (s - v[0]).sigmoid()) * torch.tanh(x[1] + r[1])


@fastrnn.cell(gates=1, states=2, vectors=1)
def oscillator(x, r, state, v):
    y, z = state
    z = z + 0.1 * (torch.sin(x[0] + r[0]) - F.softplus(v[0]) * y - 0.5 * z)
    return y + 0.1 * z, z


@fastrnn.cell(gates=3, recurrent_gates=0, states=2, vectors=2)
def simple_unit(x, r, state, v):
    c = state[1]
    forget, out = torch.sigmoid(x[0] + v[0] * c), torch.sigmoid(x[1] + v[1] * c)
    c = torch.lerp(F.gelu(x[2]), c, forget)
    return out * c, c


CELLS = {name: (getattr(fastrnn.cells, name), 1) for name in fastrnn.cells.__all__[1:]}
CELLS |= {"slstm, 4 heads": (fastrnn.cells.slstm, 4)}
CELLS |= {cell.name: (cell, 1) for cell in (janet, oscillator, simple_unit)}


def recurrent_gates(xp, h, w, bias, heads):
    if heads == 1:
        return h @ w.T + bias
    blocks = w.reshape(-1, heads, w.shape[1], w.shape[1])
    return (
        xp.einsum("gnoi,bni->bgno", blocks, h.reshape(len(h), heads, -1)).reshape(len(h), -1) + bias
    )


def torch_loops(cell, layer, x, full):
    """The input is projected beforehand, and a step takes the recurrent product and the cell."""
    own, hidden = {n[:-3]: p for n, p in layer.named_parameters()}, layer.hidden_size
    names = [name for name in own if not name.endswith("_ih")]

    def step(gates, state, parameters):
        p, r = dict(zip(names, parameters, strict=True)), ()
        if "weight_hh" in p:
            r = recurrent_gates(torch, state[0], p["weight_hh"], p["bias_hh"], layer.heads).split(
                hidden, 1
            )
        new = cell(
            gates.split(hidden, 1), r, state, p["vectors"].unbind() if "vectors" in p else ()
        )
        return new if isinstance(new, tuple) else (new,)

    zeros = tuple(
        x.new_zeros(x.shape[1], hidden, requires_grad=True) for _ in range(cell.sizes.states)
    )
    parameters = tuple(own[name] for name in names)

    def loop(step):
        state, outputs = zeros, []
        for gates in F.linear(x, own["weight_ih"], own["bias_ih"]).unbind():
            state = step(gates, state, parameters)
            outputs.append(state[0])
        return torch.stack(outputs)

    steps = {"eager": step}
    if full:
        torch.compiler.reset()
        example = F.linear(x[0], own["weight_ih"]), zeros, parameters
        steps |= {"TorchScript": torch.jit.trace(step, example), "compiled": torch.compile(step)}
    return {name: lambda step=step: loop(step) for name, step in steps.items()}


def jax_scan(cell, layer, x):
    """The same program, in JAX's own functions."""
    import jax
    import jax.numpy as jnp

    constants, operations, results = parse(cell.program()).numbered()
    named = dict(neg=jnp.negative, sub=jnp.subtract, mul=jnp.multiply, div=jnp.divide)
    named |= dict(lt=jnp.less, le=jnp.less_equal, eq=jnp.equal, erf=jax.lax.erf)
    functions = types.SimpleNamespace(**named, sigmoid=jax.nn.sigmoid, softplus=jax.nn.softplus)
    sizes, names = cell.sizes, [name[:-3] for name, _ in layer.named_parameters()]

    def forward(x, *parameters):
        p = dict(zip(names, parameters, strict=True))

        def step(state, gates):
            values = jnp.split(gates, sizes.gates, 1)
            if sizes.recurrent_gates:
                r = recurrent_gates(jnp, state[0], p["weight_hh"], p["bias_hh"], layer.heads)
                values += jnp.split(r, sizes.recurrent_gates, 1)
            values += [*state, *p.get("vectors", ()), *constants]
            for op, args in operations:
                function = getattr(functions, op, None) or getattr(jnp, op)
                values.append(function(*(values[i] for i in args)))
            return [values[i] for i in results], values[results[0]]

        zeros = [jnp.zeros((x.shape[1], layer.hidden_size))] * sizes.states
        return jax.lax.scan(step, zeros, x @ p["weight_ih"].T + p["bias_ih"])[1]

    @jax.jit
    def both(seed, *leaves):
        out, backward = jax.vjp(forward, *leaves)
        return out, *backward(seed)

    seed = torch.arange(x.numel()).cos().view(x.shape)
    arguments = [jnp.asarray(t.detach().numpy()) for t in (seed, x, *layer.parameters())]
    return lambda: [torch.from_dlpack(t) for t in jax.block_until_ready(both(*arguments))]


def set_up(cell, hidden, platform, heads=1):
    torch.manual_seed(0)
    where = {"device": platform.device, "dtype": platform.dtype}
    layer = fastrnn.Recurrent(cell, hidden, hidden, heads=heads, **where)
    x = torch.randn(*SIZES[hidden], hidden, **where, requires_grad=True)
    leaves = [x, *layer.parameters()]
    return layer, x, leaves, {layers.OURS: layers.runner(lambda: layer(x)[0], leaves)}


@each_platform
@pytest.mark.parametrize("hidden", SIZES)
@pytest.mark.parametrize("name", CELLS)
def test_cell(report, name, hidden, platform, full):
    cell, heads = CELLS[name]
    layer, x, leaves, contenders = set_up(cell, hidden, platform, heads)
    loops = {
        n: layers.runner(loop, leaves) for n, loop in torch_loops(cell, layer, x, full).items()
    }
    if platform.device == "cpu" and importlib.util.find_spec("jax"):
        contenders[JAX] = jax_scan(cell, layer, x)
    result = layers.compare(contenders | loops, platform.dtype, SECONDS, settle=True)
    ratio = min(result.seconds[loop] for loop in loops) / result.seconds[layers.OURS]
    report(
        f"Users' cells, {platform}", f"{name} {hidden}", result, **{"over torch": f"{ratio:.1f}x"}
    )


@each_platform
@pytest.mark.parametrize("hidden", SIZES)
def test_a_users_lstm(report, hidden, platform):
    layer, x, _, contenders = set_up(lstm, hidden, platform)
    built_in = fastrnn.LSTM(hidden, hidden, device=platform.device, dtype=platform.dtype)
    built_in.load_state_dict(layer.state_dict())
    contenders["built in"] = layers.runner(lambda: built_in(x)[0], [x, *built_in.parameters()])
    report(
        f"A user's LSTM, {platform}",
        str(hidden),
        layers.compare(contenders, platform.dtype, SECONDS),
    )
