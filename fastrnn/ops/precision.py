"""Autocast, and the dtypes that a call may mix."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


class Precision:
    """The dtype that one call computes in, and the casts of its arguments.

    Under autocast that is autocast's dtype, unless `exact` has a tensor of another. torch rounds
    only the factors of matrix products, so what it adds or subtracts keeps its precision.
    """

    def __init__(
        self, x: Tensor, weight: Tensor, exact: Iterable[Tensor] = (), layer: bool = False
    ) -> None:
        self.dtype = self.autocast = dtype = weight.dtype  # `autocast` is that of a product
        device = x.device.type
        castable = dtype in CASTABLE and x.dtype in CASTABLE and not x.is_meta
        if castable and torch.is_autocast_enabled(device):
            self.dtype = self.autocast = torch.get_autocast_dtype(device)
            self._accepted: tuple[torch.dtype, ...] = CASTABLE
            if any(tensor.dtype != self.autocast for tensor in exact):
                self.dtype = torch.float32
        elif x.dtype == dtype:
            self._accepted = (dtype,)
        else:
            raise (ValueError if layer else RuntimeError)(  # as in torch.nn
                f"{'RNN ' * layer}input dtype ({x.dtype}) does not match weight dtype ({dtype}). "
                f"Convert input: input.to({dtype}), or convert model: model.to({x.dtype})"
            )

    def inputs(self, tensors: Iterable[Tensor | None]) -> list[Any]:
        """Cast activations. One of a dtype that torch would refuse is refused.

        Where torch's cast makes a copy for backward, so does this.
        """
        saves = torch.is_grad_enabled() and not torch.jit.is_tracing()
        return [
            t
            if t is None
            else self._checked(t).to(self.dtype, copy=saves and t.dtype != self.autocast)
            for t in tensors
        ]

    def weights(self, tensors: Iterable[Tensor | None]) -> list[Any]:
        """Cast parameters, except float32 ones: kernels take those, and give float32 gradients."""
        return [
            t if t is None or self._checked(t).dtype == torch.float32 else t.to(self.dtype)
            for t in tensors
        ]

    def _checked(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in self._accepted:
            raise RuntimeError(f"Expected all tensors to be {self.dtype}, got {tensor.dtype}")
        return tensor


def carried(cell: str, x: Tensor, h: Tensor | None, c: Tensor | None) -> list[Tensor]:
    """Return the state that torch carries from step to step without a product, if there is one.

    On a GPU there is none, since autocast rounds every argument of torch's recurrent kernels.
    """
    if cell.startswith("rnn") or not x.is_cpu:
        return []
    return [x if h is None else h if c is None else c]  # a default state has x's dtype
