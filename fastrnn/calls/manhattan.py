"""The Manhattan similarity head."""

from typing import Any

import torch
from torch import Tensor

from fastrnn.calls.base import WEIGHT, Call, Tensors


class Manhattan(Call):
    """logits = weight . exp(-sum over steps of |x - y|) + bias.

    x and y are (batch, steps, dim), or (batch, dim) for one step, and y is zero if absent; weight
    is (dim,) and bias a scalar. The output is (batch,), and nothing is saved. Where x equals y,
    |x - y| has gradient 0.
    """

    name = "manhattan"
    schema = "Tensor x, Tensor? y, Tensor weight, Tensor bias"
    results = 1

    def __init__(self, x: Tensor, y: Tensor | None, weight: Tensor, bias: Tensor) -> None:
        self.args = self.x, self.y, self.weight, self.bias = x, y, weight, bias
        shape = tuple(x.shape)
        if len(shape) not in (2, 3) or weight.dim() != 1:
            raise ValueError(
                "the Manhattan head takes input of size (batch, dim) or (batch, steps, dim) and a "
                f"1-D weight, got {list(shape)} and {list(weight.shape)}"
            )
        self.batch, self.dim = shape[0], weight.shape[0]
        self.steps = shape[1] if len(shape) == 3 else 1

    def check(self, values: bool = True) -> None:
        if self.steps == 0 or self.dim == 0:
            raise RuntimeError("the Manhattan head needs at least one step and one feature")
        x = self.x
        self.expect(
            [
                ("p", x, (*x.shape[:-1], self.dim), x.dtype),
                ("q", self.y, tuple(x.shape), x.dtype),
                ("weight", self.weight, (self.dim,), WEIGHT),
                ("bias", self.bias, (), WEIGHT),
            ]
        )

    def problem(self, stack: Any = None) -> tuple[Any, ...]:
        x, weight_dtype = self.x, torch.promote_types(self.weight.dtype, self.bias.dtype)
        form = "padded" if x.dim() == 3 else "step"
        return self.name, x.device, x.dtype, weight_dtype, False, form, self.dim

    def allocate(self, save: bool) -> Tensors:
        return self.x.new_empty(self.batch), None


class AllPairs(Call):
    """The same logit for each row of x (batch, dim) with each of y (steps, dim): (batch, steps)."""

    name = "all_pairs"
    schema = "Tensor x, Tensor y, Tensor weight, Tensor bias"
    results = 1

    def __init__(self, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor) -> None:
        self.args = self.x, self.y, self.weight, self.bias = x, y, weight, bias
        if (x.dim(), y.dim(), weight.dim()) != (2, 2, 1):
            raise ValueError(
                "all_pairs takes two inputs of size (rows, dim) and a 1-D weight, "
                f"got {list(x.shape)}, {list(y.shape)} and {list(weight.shape)}"
            )
        self.batch, self.steps, self.dim = x.shape[0], y.shape[0], weight.shape[0]

    def check(self, values: bool = True) -> None:
        if self.steps == 0 or self.dim == 0:
            raise RuntimeError("all_pairs needs at least one row of q and one feature")
        self.expect(
            [
                ("p", self.x, (self.batch, self.dim), self.x.dtype),
                ("q", self.y, (self.steps, self.dim), self.x.dtype),
                ("weight", self.weight, (self.dim,), WEIGHT),
                ("bias", self.bias, (), WEIGHT),
            ]
        )

    def problem(self, stack: Any = None) -> tuple[Any, ...]:
        return self.name, self.x.device, self.x.dtype, self.weight.dtype, False, "padded", self.dim

    def allocate(self, save: bool) -> Tensors:
        return self.x.new_empty(self.batch, self.steps), None
