"""Attention pooling."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._torch_compat import tf32_allowed
from fastrnn.calls.base import WEIGHT, Call, Tensors


class Pooling(Call):
    """weights = softmax(vector . tanh(weight x + shift)) over each row's real steps.

    x is (batch, steps, dim), weight (units, dim), shift (batch, units) or (units,), and vector
    (units,). The outputs are pooled (batch, dim), weights (batch, steps) and saved: the tanh, as
    (batch, steps, units), and then the weights again, in one flat buffer. A row of length 0 gives
    zeros. Nothing in x's padding reaches any result, and its gradient is zero.
    """

    name = "pooling"
    schema = "Tensor x, Tensor? lengths, Tensor weight, Tensor shift, Tensor vector"
    results = 2

    def __init__(
        self, x: Tensor, lengths: Tensor | None, weight: Tensor, shift: Tensor, vector: Tensor
    ) -> None:
        self.args = x, lengths, weight, shift, vector
        self.x, self.lengths, self.weight, self.shift, self.vector = self.args
        if x.dim() != 3 or weight.dim() != 2:
            raise ValueError(
                "attention pooling takes input of size (batch, steps, dim) and a 2-D weight, "
                f"got {list(x.shape)} and {list(weight.shape)}"
            )
        self.batch, self.steps, _ = x.shape
        self.units, self.dim = weight.shape

    def check(self, values: bool = True) -> None:
        batch, units = self.batch, self.units
        if self.steps == 0 or units == 0 or self.dim == 0:
            raise RuntimeError("attention pooling needs at least one step, feature and unit")
        self.expect(
            [
                ("input", self.x, (batch, self.steps, self.dim), self.x.dtype),
                ("weight", self.weight, (units, self.dim), WEIGHT),
                ("shift", self.shift, (batch, units)[self.shift.dim() == 1 :], WEIGHT),
                ("vector", self.vector, (units,), WEIGHT),
            ]
        )
        if self.lengths is not None:
            self.check_lengths(self.lengths, values)

    def problem(self, stack: Any = None) -> tuple[Any, ...]:
        x, lengths = self.x, self.lengths
        form = "padded" if lengths is None else "lengths" if lengths.is_cpu else "device lengths"
        tf32 = x.dtype == torch.float32 and tf32_allowed("matmul")
        return self.name, x.device, x.dtype, self.weight.dtype, tf32, form, self.dim, self.units

    def allocate(self, save: bool) -> Tensors:
        new = self.x.new_empty
        return (
            new(self.batch, self.dim),
            new(self.batch, self.steps),
            new(self.batch * self.steps * (self.units + 1)) if save else None,
        )
