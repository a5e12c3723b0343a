"""Attention pooling."""

from torch import Tensor

from fastrnn.calls.base import Call, Tensors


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
        self.x, self.weight, self.shift, self.vector = x, weight, shift, vector
        if x.dim() != 3 or weight.dim() != 2:
            raise ValueError(
                "attention pooling takes input of size (batch, steps, dim) and a 2-D weight, "
                f"got {list(x.shape)} and {list(weight.shape)}"
            )
        self.batch, self.steps, _ = x.shape
        self.units, self.dim = weight.shape
        if self.steps == 0 or self.units == 0 or self.dim == 0:
            raise RuntimeError("attention pooling needs at least one step, feature and unit")
        self.expect("input", x, (self.batch, self.steps, self.dim))
        self.expect_weight("weight", weight, (self.units, self.dim))
        self.expect_weight("shift", shift, (self.batch, self.units)[shift.dim() == 1 :])
        self.expect_weight("vector", vector, (self.units,))
        if lengths is not None:
            self.expect_lengths(lengths)

    def allocate(self, save: bool) -> Tensors:
        new = self.x.new_empty
        return (
            new(self.batch, self.dim),
            new(self.batch, self.steps),
            new(self.batch * self.steps * (self.units + 1)) if save else None,
        )
