"""The Manhattan similarity head."""

import torch
from torch import Tensor, nn

from fastrnn import functional
from fastrnn.backends.reference import manhattan_formula


class ManhattanHead(nn.Module):
    """Scores a pair: weight . exp(-|p - q|) + bias, with one similarity for each feature."""

    def __init__(
        self,
        dim: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dim < 1:
            raise ValueError("dim must be greater than zero")
        self.dim = dim
        self.weight = nn.Parameter(torch.empty(dim, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty((), device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight afresh, as nn.Linear does, and zero the bias."""
        nn.init.uniform_(self.weight, -(self.dim**-0.5), self.dim**-0.5)
        nn.init.zeros_(self.bias)

    def forward(self, p: Tensor, q: Tensor) -> Tensor:
        """Return the logits (batch,) of pooled (batch, dim) or aligned (batch, steps, dim) pairs.

        In the aligned form, |p - q| is summed over the steps before the exponential.
        """
        if torch.jit.is_scripting():
            return manhattan_formula(p, q, self.weight, self.bias)
        else:
            return functional.manhattan_head(p, q, self.weight, self.bias)

    def all_pairs(self, p: Tensor, q: Tensor) -> Tensor:
        """Return the logits (n, m) of each row of p (n, dim) with each row of q (m, dim)."""
        return functional.manhattan_all_pairs(p, q, self.weight, self.bias)

    def extra_repr(self) -> str:
        return str(self.dim)
