"""Attention pooling."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastrnn import functional
from fastrnn.backends.reference import pooling_formula


class AttentionPooling(nn.Module):
    """Sums a sequence with weights softmax(vector . tanh(weight x + query_weight query + bias)).

    `attention_dim` is the width of the tanh, `dim` by default. With `query_dim`, a call may pass a
    query for each sequence.
    """

    query_weight: Tensor | None

    def __init__(
        self,
        dim: int,
        attention_dim: int | None = None,
        query_dim: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        units = dim if attention_dim is None else attention_dim
        if min(dim, units, 1 if query_dim is None else query_dim) < 1:
            raise ValueError("dim, attention_dim and query_dim must be greater than zero")
        self.dim, self.attention_dim, self.query_dim = dim, units, query_dim

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(units, dim)
        self.bias = parameter(units)
        self.vector = parameter(units)
        self.register_parameter("query_weight", parameter(units, query_dim) if query_dim else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights afresh, as nn.Linear does, and zero the bias."""
        for weight in (self.weight, self.vector, self.query_weight):
            if weight is not None:
                nn.init.uniform_(weight, -(weight.shape[-1] ** -0.5), weight.shape[-1] ** -0.5)
        nn.init.zeros_(self.bias)

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, query: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Take x (batch, steps, dim); return the sum (batch, dim) and the weights (batch, steps).

        Nothing past a sequence's length reaches an output or a gradient. A length of 0 gives zeros.
        """
        if torch.jit.is_scripting():
            shift: Tensor = self.bias
            query_weight = self.query_weight
            if query is not None:
                assert query_weight is not None, "a query needs a query_dim"
                shift = shift + F.linear(query, query_weight)
            return pooling_formula(x, lengths, self.weight, shift, self.vector)
        else:
            return functional.attention_pooling(
                x, self.weight, self.bias, self.vector, lengths, query, self.query_weight
            )

    def extra_repr(self) -> str:
        return f"{self.dim}, attention_dim={self.attention_dim}, query_dim={self.query_dim}"
