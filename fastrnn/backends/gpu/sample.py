"""Comparing a design with the float64 reference, on made-up values for a call like the user's."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from fastrnn.backends.gpu import fallback
from fastrnn.backends.gpu.design import Design
from fastrnn.backends.gpu.kinds import arguments
from fastrnn.backends.gpu.tensors import matmul_tf32, rnn_tf32
from fastrnn.calls import Call, Pooling, Recurrence, Tensors

MAX_STEPS, MAX_BATCH = 5, 256
# The largest error, as a share of the tensor's largest value. TF32 has float16's precision.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
FLOOR = 0.1  # a tensor whose values are all smaller is judged as if they were this large


class _Maker:
    """Makes a tensor with the dtype of another, or None for None."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)

    def __call__(self, like: Tensor | None, *shape: int, scale: float = 1, mean: Any = 0) -> Any:
        if like is None:
            return None
        values = torch.randn(shape or like.shape, generator=self.generator)
        values = values > 0.7 if like.dtype == torch.bool else values * scale + mean
        return values.to(self.device, like.dtype)

    def lengths(self, like: Tensor | None, steps: int, batch: int) -> Tensor | None:
        return None if like is None else (steps - torch.arange(batch) % (steps + 1)).to(self.device)


def _recurrence(call: Recurrence, steps: int, batch: int, make: _Maker) -> Recurrence:
    lead: tuple[int, ...] = (batch,) if call.single_step else (steps, batch)
    states = (batch,) if call.single_step else (call.directions, batch)
    sizes, features = None, max(call.input_size, 8)
    if call.batch_sizes is not None:
        sizes = batch - torch.arange(steps) * batch // steps
        lead = (int(sizes.sum()),)
    # Rounding near the kink of a ReLU flips whole gradients, so each unit keeps to one side.
    kink = call.cell_name == "rnn_relu"
    rows, noise = call.cell.gates * call.hidden, 0.1 if kink else 1.0
    sides = (torch.arange(rows).unsqueeze(1) % 2 * -2 + 1) / features * kink
    weights = []
    for w in call.weights:
        weights += [
            make(w.w_ih, rows, features, scale=noise / features**0.5, mean=sides),
            make(w.w_hh, scale=0.7 * noise / call.width**0.5),
            *(make(bias, scale=0.3 * noise) for bias in (w.b_ih, w.b_hh)),
            make(w.w_hr, scale=call.hidden**-0.5),
            make(w.gain_ih, scale=0.1, mean=0.7),
            make(w.gain_hh, scale=0.1 * noise, mean=0.7 * noise),
            make(w.gain_c, scale=0.1, mean=0.7),
            make(w.bias_c, scale=0.3),
        ]
    return Recurrence(
        make(call.x, *lead, features, scale=noise, mean=float(kink)),
        make(call.x, *states, call.width),
        make(call.x if call.cell.cell_state else None, *states, call.hidden),
        make.lengths(call.lengths, steps, batch),
        sizes,
        make(call.resets, *lead),
        make(call.input_mask, call.directions, batch, call.width, scale=0.2, mean=1),
        make(
            call.zone_mask, call.directions, *lead, call.width + call.hidden * call.cell.cell_state
        ),
        call.cell_name,
        batch,
        call.zoneout,
        call.cell_states,
        *weights,
    )


def sample(call: Call, steps: int, batch: int, device: torch.device) -> Call:
    """Return a call of the same kind. The tensors of `call` need no values."""
    make = _Maker(device)
    if isinstance(call, Recurrence):
        return _recurrence(call, steps, batch, make)
    if isinstance(call, Pooling):
        return Pooling(
            make(call.x, batch, steps, call.dim),
            make.lengths(call.lengths, steps, batch),
            make(call.weight, scale=call.dim**-0.5),
            make(call.shift, batch, call.units),
            make(call.vector, scale=2 * call.units**-0.5),
        )
    x, y, weight, bias = arguments(call)
    shape = (batch, steps, len(weight)) if x.dim() == 3 else (batch, len(weight))
    pair = (make(t, *shape, scale=1 / steps) for t in (x, y))
    return type(call)(*pair, make(weight), make(bias))  # type: ignore[call-arg]


def _unset(tensors: Tensors) -> list[Tensor | None]:
    return [None if t is None else torch.full_like(t, float("nan")) for t in tensors]


def _both_passes(backend: Any, call: Call, seeds: Tensors) -> dict[str, Tensor | None]:
    constants = [getattr(call, "input_mask", None), getattr(call, "lengths", None)]
    d_inputs = _unset(
        [
            a if _is_float(a) and all(a is not other for other in constants) else None
            for a in arguments(call)
        ]
    )
    outputs = _unset(call.allocate(True))
    backend.forward(call, outputs)
    backend.backward(call, outputs[-1], seeds, d_inputs)
    results = {f"output {i}": output for i, output in enumerate(outputs[:-1])}
    inferred = _unset(call.allocate(False))
    backend.forward(call, inferred)
    results |= {f"output {i} in inference": output for i, output in enumerate(inferred[:-1])}
    return results | {f"the gradient of argument {i}": grad for i, grad in enumerate(d_inputs)}


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _exact(values: Any) -> list[Any]:
    return [value.double() if _is_float(value) else value for value in values]


def disagreement(design: Design, like: Call, device: torch.device) -> str | None:
    """Say how the design's values or gradients differ from the reference's, if they do."""
    call = sample(like, min(like.steps, MAX_STEPS), min(max(like.batch, 3), MAX_BATCH), device)
    if design.refuses(call) is not None:
        call = sample(like, like.steps, like.batch, device)
    others = (sample(like, min(like.steps, MAX_STEPS), batch, device) for batch in design.batches)
    calls = chain([call], (other for other in others if design.refuses(other) is None))
    return next(filter(None, (_compare(design, call, device) for call in calls)), None)


def _compare(design: Design, call: Call, device: torch.device) -> str | None:
    make = _Maker(device)
    make.generator.manual_seed(1)
    seeds = [make(output) for output in call.allocate(False)[:-1]]
    results = _both_passes(design, call, seeds)
    expected = _both_passes(fallback, type(call)(*_exact(arguments(call))), _exact(seeds))
    tolerance = TOLERANCE[call.x.dtype]
    if device.type == "cuda" and (rnn_tf32() if isinstance(call, Recurrence) else matmul_tf32()):
        tolerance = max(tolerance, TOLERANCE[torch.float16])
    for (name, result), truth in zip(results.items(), expected.values(), strict=True):
        if result is not None and truth is not None:
            error = (result - truth).abs().max().item()
            allowed = tolerance * max(truth.abs().max().item(), FLOOR)
            if not error <= allowed:
                return f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
    return None
