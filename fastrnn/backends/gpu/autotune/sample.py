"""A module and made-up input for a problem, and their comparison with the float64 reference."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn
from fastrnn import _torch_compat as compat
from fastrnn.calls import Problem
from fastrnn.cells import Definition
from fastrnn.cells.registry import CELLS
from fastrnn.ops import forcing

# The largest error, as a share of the tensor's largest value: three times what the kernels' host
# build makes. TF32 has float16's precision. float32 allows for tensor cores, which truncate sums.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 3e-3, torch.bfloat16: 2.2e-2}
FLOOR = 0.1  # a tensor whose values are all smaller is judged as if they were this large
MODULES = {"lstm": "LSTM", "gru": "GRU", "cho_gru": "GRU", "rnn_tanh": "RNN", "rnn_relu": "RNN"}
SHAKE, SAMPLES = 4, 3  # see TracedCheck
STRAYING = 0.1  # from torch's result on a long call, which has rounding errors of its own


def is_traced(problem: Problem) -> bool:
    return bool(problem.cell) and CELLS[problem.cell].traced


class _AllPairs(fastrnn.ManhattanHead):
    forward = fastrnn.ManhattanHead.all_pairs


class _Traced(Definition):
    """A cell of which only the program is left."""

    def __init__(self, text: str) -> None:
        self.text, self.init = text, None

    def program(self) -> str:
        return self.text


def module(problem: Problem, layers: int) -> nn.Module:
    torch.manual_seed(0)
    where: dict[str, Any] = {"device": problem.device, "dtype": problem.weight_dtype}
    if problem.op == "pooling":
        return fastrnn.AttentionPooling(problem.input_size, problem.hidden, **where)
    if problem.op != "recurrence":
        head = _AllPairs if problem.op == "all_pairs" else fastrnn.ManhattanHead
        return head(problem.input_size, **where)
    cell, options, step = problem.cell, problem.options, problem.form == "step"
    make = getattr(fastrnn, MODULES.get(cell, "Recurrent") + "Cell" * step)
    own = [] if cell in MODULES else [_Traced(cell)]
    where |= {"bias": problem.bias, "layer_norm": "layer_norm" in options}
    where |= {"reset_after": False} if cell == "cho_gru" else {}
    where |= {"nonlinearity": "relu"} if cell == "rnn_relu" else {}
    if not step:
        where |= {"num_layers": layers, "bidirectional": problem.directions == 2}
        where |= {"proj_size": problem.width} if problem.projected else {}
        where |= {o.split()[0]: 0.5 for o in options if o.startswith(("zoneout", "recurrent_"))}
    # The scan never sees the input's width, and the norm of very few features is ill-conditioned.
    layer = make(*own, max(problem.input_size, 8), problem.hidden, **where)
    # Rounding near the kink of a ReLU flips whole gradients, so each unit keeps to one side.
    noise = 0.1 if cell == "rnn_relu" else 1.0
    for key, value in layer.named_parameters():
        value, size = value.detach(), value.shape[-1]
        if key.startswith("gain"):
            value.normal_(0.7, 0.1).mul_(noise if key.startswith("gain_hh") else 1)
        else:
            value.normal_(0, noise * (0.7 * size**-0.5 if key.startswith("weight") else 0.3))
        if key.startswith("weight_ih") and noise < 1:
            value[::2] += 2 / size
            value[1::2] -= 2 / size
    return layer.train("zoneout in eval()" not in options)


class Inputs:
    """The arguments of one call of a module."""

    def __init__(self, problem: Problem, module: Any, batch: int, steps: int) -> None:
        self.problem, self.module, self.batch, self.steps = problem, module, batch, steps

        def normal(*shape: int, scale: float = 1.0, mean: float = 0.0) -> Tensor:
            values = torch.empty(shape, device=problem.device, dtype=problem.dtype)
            return values.normal_(mean, scale)

        self.lengths = torch.linspace(steps, (steps + 3) // 4, batch).long()
        timed = () if problem.form == "step" else (steps,)
        self.keywords: dict[str, Any] = {}
        if problem.form.endswith("lengths"):
            on_device = problem.form == "device lengths"
            self.keywords["lengths"] = self.lengths.flip(0).to(
                problem.device if on_device else "cpu"
            )
        if problem.op == "all_pairs":
            self.tensors = [normal(rows, problem.input_size) for rows in (batch, steps)]
            return
        if problem.op != "recurrence":
            count, scale = (1, 1.0) if problem.op == "pooling" else (2, 1 / steps)
            shape = batch, *timed, problem.input_size
            self.tensors = [normal(*shape, scale=scale) for _ in range(count)]
            return
        kink = problem.cell == "rnn_relu"
        x = normal(*timed, batch, module.input_size, scale=0.1 if kink else 1.0, mean=float(kink))
        if problem.form == "packed":
            self.packed = pack_padded_sequence(x, self.lengths)
            x = self.packed.data
        lead = (module.num_layers * problem.directions, batch) if timed else (batch,)
        sizes = problem.width, *[problem.hidden] * CELLS[problem.cell].extra_states
        self.tensors = [x, *(normal(*lead, size, scale=0.5) for size in sizes)]
        if is_traced(problem):  # it may be made only for states that it can reach
            with torch.no_grad(), fastrnn.backend("reference"):
                first = normal(*[2] * len(timed), batch, module.input_size)
                reached = _floats(module(first.to(problem.weight_dtype)))[-len(sizes) :]
            self.tensors[1:] = (s.where(s.isfinite(), 0.5).to(problem.dtype) for s in reached)
        if "resets" in problem.options:
            self.keywords["resets"] = normal(*x.shape[:-1]) > 0.7
        if "cell_states" in problem.options:
            self.keywords["cell_states"] = True

    def call(self, route: str, module: nn.Module, tensors: list[Tensor]) -> list[Tensor]:
        """Return the results. `route` is a back end, or "back end/kernel"."""
        problem = self.problem
        forcing.thread.name = route
        x: Any = self.packed._replace(data=tensors[0]) if problem.form == "packed" else tensors[0]
        rest: Any = [tuple(tensors[1:])] if len(tensors) > 2 else tensors[1:]
        if problem.weight_dtype == problem.dtype or route == "reference":
            results = module(x, *rest, **self.keywords)
        else:
            with torch.autocast(problem.device.type, problem.dtype):
                results = module(x, *rest, **self.keywords)
        return _floats(results)

    def runner(self, route: str, training: bool) -> Callable[[], list[Tensor]]:
        """Return a call to time, which gives the first result, and in training x's gradient."""
        tensors = [self.tensors[0].detach().requires_grad_(training), *self.tensors[1:]]
        leaves = [tensors[0], *self.module.parameters()]

        def run() -> list[Tensor]:
            with torch.set_grad_enabled(training):
                out = self.call(route, self.module, tensors)[0]
            grads = torch.autograd.grad(out, leaves, out.detach()) if training else ()
            if is_traced(self.problem):  # which may well grow without bound on made-up weights
                return []
            # Through layer norm, a long sequence's gradient may overflow in any implementation.
            return [out.detach(), *grads[: "layer_norm" not in self.problem.options]]

        return run


class Check:
    """Holds kernels against the reference, on both passes and on inference."""

    def __init__(self, problem: Problem, module: nn.Module, batch: int, steps: int) -> None:
        self.inputs = inputs = Inputs(problem, module, batch, steps)
        self.tolerance = TOLERANCE[torch.float16 if problem.tf32 else problem.dtype]
        if (
            "layer_norm" in problem.options
        ):  # which magnifies rounding, the more the fewer the units
            self.tolerance *= max(3, 64 / problem.hidden)
        elif 0 < problem.hidden < 16:  # a few values may all be small by chance
            self.tolerance *= 3
        self.slack: dict[str, float] = {}
        exact = [tensor.double() for tensor in inputs.tensors]
        self.expected = self.results("reference", copy.deepcopy(module).double(), exact)
        torch.cuda.synchronize()

    def results(self, route: str, module: nn.Module, tensors: list[Tensor]) -> dict[str, Tensor]:
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        leaves = {f"input {i}": t for i, t in enumerate(tensors)} | dict(module.named_parameters())
        results: dict[str, Tensor] = {}
        for mode, training in ((" in inference", False), ("", True)):
            torch.manual_seed(1)  # for the masks
            with torch.set_grad_enabled(training):
                outputs = self.inputs.call(route, module, tensors)
            results |= {f"output {i}{mode}": out.detach() for i, out in enumerate(outputs)}
        dtype, device = self.inputs.problem.dtype, outputs[0].device
        seeds = [torch.randn(out.shape, device=device).to(dtype).to(out.dtype) for out in outputs]
        grads = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
        return results | {f"the gradient of {n}": g for n, g in zip(leaves, grads, strict=True)}

    def errors(self, route: str) -> dict[str, float]:
        with compat.unset_memory_as_nan():
            results = self.results(route, self.inputs.module, self.inputs.tensors)
        return {name: _error(results[name], truth) for name, truth in self.expected.items()}

    def fault(self, route: str) -> str | None:
        """Say how a kernel's values or gradients differ from the reference's, if they do."""
        for name, error in self.errors(route).items():
            if not error <= (allowed := self.tolerance + self.slack.get(name, 0)):
                return f"{name} is off by {error:.3g} of its size; {allowed:g} is allowed"
        return None


class TracedCheck:
    """The same for a user's cell, of whose kinks and conditioning nothing is known.

    A kernel may be off by as much as the reference moves when its arguments are shaken by several
    roundings. A fault must show on each of a few samples, since a kink may be crossed by chance.
    """

    def __init__(self, problem: Problem, module: nn.Module, batch: int, steps: int) -> None:
        self.arguments, self.checks = (problem, module, batch, steps), list[Check]()

    def _check(self, index: int) -> Check:
        if index == len(self.checks):
            torch.manual_seed(2 + index)
            check, problem = Check(*self.arguments), self.arguments[0]
            size = SHAKE * torch.finfo(torch.float16 if problem.tf32 else problem.dtype).eps
            module = copy.deepcopy(check.inputs.module).double()
            tensors = [tensor.double() for tensor in check.inputs.tensors]
            for tensor in (*tensors, *module.parameters()):
                tensor.detach().mul_(1 + size * torch.randn_like(tensor))
            shaken = check.results("reference", module, tensors)
            check.slack = {name: _error(shaken[name], t) for name, t in check.expected.items()}
            self.checks.append(check)
        return self.checks[index]

    def fault(self, route: str) -> str | None:
        for index in range(SAMPLES):
            if not (fault := self._check(index).fault(route)):
                break
        return fault


def strays(results: list[Tensor], expected: list[Tensor] | None) -> str | None:
    """Some faults show only in a call that is too long for the reference.

    Without torch's results to expect, this finds only what is not finite.
    """
    for name, result, truth in zip(
        ("output", "gradient"), results, expected or [t.nan_to_num() for t in results], strict=False
    ):
        if not (error := _error(result, truth)) <= STRAYING:
            return f"its {name} on a long call is off by {error:.3g} of its size"
    return None


def _error(result: Tensor, truth: Tensor) -> float:
    result, truth = (t.where(truth.isfinite(), 0) for t in (result, truth))
    return ((result - truth).abs().max() / truth.abs().max().clamp(min=FLOOR)).item()


def _floats(results: Any) -> list[Tensor]:
    if isinstance(results, tuple):
        return [tensor for part in results for tensor in _floats(part)]
    return [results] if results is not None and results.is_floating_point() else []
