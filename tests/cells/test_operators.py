"""Each operator that a step may use gives torch's values and gradients, at its kinks too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastrnn
from fastrnn.backends import native
from fastrnn.cells.graph import PRIMITIVES
from tests.support.targets import TARGETS, Target

NAMED = """neg abs floor ceil round sign sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
sinh cosh atan erf sigmoid tanh relu reciprocal square"""
MODULES = """ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Softplus LogSigmoid Softsign Hardtanh
Hardsigmoid Hardswish Hardshrink Softshrink Tanhshrink"""
PAIRS = "add sub mul div maximum minimum max min logaddexp pow"


def assigned(a, b):
    a[b < 0] = 0.5
    return a + b.clone().zero_() + b.clone().copy_(a)


OPERATORS = {
    **{name: lambda a, b, n=name: getattr(torch, n)(a) for name in NAMED.split()},
    **{name: lambda a, b, n=name: getattr(nn, n)()(a) for name in MODULES.split()},
    **{name: getattr(torch, name) for name in PAIRS.split()},
    **{f"** {n}": lambda a, b, n=n: a**n for n in (0, 1, 3, -2, 0.5, -0.5, 1.7, 33)},
    "2 **": lambda a, b: 2**a,
    "rsub": lambda a, b: 1 - a + 3 / (2 + b * b),
    "alpha": lambda a, b: torch.add(a, b, alpha=3) + torch.addcmul(a, a, b, value=2),
    "addcdiv": lambda a, b: torch.addcdiv(a, a, 1 + b.abs(), value=0.5),
    "lerp": lambda a, b: torch.lerp(a, b, 0.3) + torch.lerp(a, b, b.sigmoid()),
    "clamp": lambda a, b: a.clamp(-1, 0.5) + b.clamp(min=0) + a.clip(max=1) + b.clamp_min(1),
    "clamp at a tensor": lambda a, b: a.clamp(min=b) + 2 * a.clamp_max(-b),
    "clamp by tensors": lambda a, b: a.clamp(-b.abs() - 0.1, b.abs() + 0.1),
    "comparisons": lambda a, b: (a < b) * a + (a >= 0.5) * b + (a == b) * 2.0 + (a != 0).float(),
    "logic": lambda a, b: torch.where((a > 0) & ~(b <= 0) | ((a < -1) ^ (b < 0)), a, 0.25),
    "sum of truths": lambda a, b: ((a > 0) + (b > 0)) * a + torch.logical_and(a, b).to(a.dtype),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, -2),
    "constants": lambda a, b: torch.ones_like(a) + torch.full_like(a, 3) * torch.tensor(0.5) * b,
    "straight through": lambda a, b: a + (a.round() - a).detach(),
    "no_grad": lambda a, b: a + torch.no_grad()(lambda: a.round() - a)() + (a * b).detach_() * b,
    "assignments": lambda a, b: assigned(a * 2, b),
    "views": lambda a, b: a.view_as(b) + b.reshape(a.shape),
    "integers": lambda a, b: (a > 0).long() * b + torch.full_like(a, 2.7, dtype=torch.long) * a,
    "remainder": lambda a, b: a % 0.25,
    "in place": lambda a, b: F.relu((a * b).add_(0.5).mul_(b), inplace=True),
    "arguments": lambda a, b: F.softplus(a, 2, 3) + F.elu(b, 0.3) + F.leaky_relu(a, 0.2),
    "more arguments": lambda a, b: F.gelu(a, approximate="tanh") + F.threshold(b, 0.5, 2.0),
    "celu": lambda a, b: F.celu(a, 0.5) + F.hardtanh(b, -0.5, 2),
}
KINKS = [0, 0.5, 1, 1.5, 2, 2.5, 6]
SIZES = torch.tensor([*KINKS, 1e-4, 0.03, 0.3, 0.77, 1.21, 3.4, 5.1, 9.3])
POINTS = torch.cartesian_prod(*[torch.cat([SIZES, -SIZES[1:]])] * 2).double()
SERVING = [*(t for t in TARGETS if t.backend != "cuda"), Target("reference", "cpu")]


def run(function, points, device="cpu"):
    """The two arguments are the two states, so that no product mixes infinities in."""
    cell = fastrnn.cell(gates=1, recurrent_gates=0, states=2)(
        lambda x, r, state, v: (function(*state), state[1])
    )
    a, b = (column[None].to(device).requires_grad_() for column in points.T.contiguous())
    layer = fastrnn.RecurrentCell(cell, 1, len(points), dtype=points.dtype, device=device)
    result = layer(a.new_zeros(1, 1), (a, b))[0]
    return [t[0].cpu() for t in with_gradients(result, a, b)]


def with_gradients(result, a, b):
    return result, *torch.autograd.grad((result + 0 * (a + b)).sum(), (a, b))


def exact(function, points):
    a, b = (column.double().requires_grad_() for column in points.T.contiguous())
    return with_gradients(function(a, b), a, b)


@pytest.mark.parametrize("target", SERVING, ids=lambda target: target.backend)
@pytest.mark.parametrize("name", OPERATORS)
def test_values_and_gradients(target, name):
    for dtype in {torch.float32, torch.float64} & {*target.dtypes}:
        points = POINTS.to(dtype)
        with target.serves():
            results = run(OPERATORS[name], points, target.device)
        expected = exact(OPERATORS[name], points)
        defined = expected[0].to(dtype).isfinite()
        # torch's own derivative of hardsigmoid has a float32 constant.
        error = 1e-5 if dtype == torch.float32 else 1e-7 if name == "Hardsigmoid" else 1e-13
        torch.testing.assert_close(
            results[0], expected[0].to(dtype), rtol=error, atol=error / 10, equal_nan=True
        )
        for grad, truth in zip(results[1:], expected[1:], strict=True):
            where = defined & truth.to(dtype).isfinite()
            torch.testing.assert_close(
                grad[where], truth[where].to(dtype), rtol=error, atol=error / 5
            )


@pytest.mark.parametrize("instruction_set", native.load("cpu").instruction_sets, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["floor", "sqrt", "exp", "expm1", "log", "log1p", "atan", "sin", "cos", "erf"]
)
def test_cpu_functions_over_their_whole_range(instruction_set, dtype, name):
    sizes = torch.cat([torch.logspace(-30, 30, 4001), torch.linspace(0, 100, 4001)]).to(dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    result = run(OPERATORS[name], torch.stack([x, x], 1))[0]
    eps, expected = torch.finfo(dtype).eps, getattr(torch, name)(x.double()).to(dtype)
    least = eps if name in ("sin", "cos") else 2 * torch.finfo(dtype).tiny
    torch.testing.assert_close(result, expected, rtol=8 * eps, atol=least, equal_nan=True)


def test_cpu_has_every_primitive():
    assert set(PRIMITIVES) < set(native.load("cpu").operations)
