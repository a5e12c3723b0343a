"""Autocast, and the dtypes that a call may mix."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


class Precision:
    """The dtype of one call's results, and the casts of its arguments."""

    def __init__(self, x: Tensor, weight: Tensor, layer: bool = False) -> None:
        self.result = dtype = weight.dtype
        device = x.device.type
        if (
            dtype in _CASTABLE
            and x.dtype in _CASTABLE
            and not x.is_meta
            and torch.is_autocast_enabled(device)
        ):
            self.result = torch.get_autocast_dtype(device)
            self._accepted: tuple[torch.dtype, ...] = _CASTABLE
        elif x.dtype == dtype:
            self._accepted = (dtype,)
        else:
            raise (ValueError if layer else RuntimeError)(  # as in torch.nn
                f"{'RNN ' * layer}input dtype ({x.dtype}) does not match weight dtype ({dtype}). "
                f"Convert input: input.to({dtype}), or convert model: model.to({x.dtype})"
            )

    def inputs(self, tensors: Iterable[Tensor | None]) -> list[Any]:
        """Cast activations. One of a dtype that torch would refuse is refused."""
        return [t if t is None else self._checked(t).to(self.result) for t in tensors]

    def weights(self, tensors: Iterable[Tensor | None]) -> list[Any]:
        """Cast parameters, except float32 ones: kernels take those, and give float32 gradients."""
        return [
            t if t is None or self._checked(t).dtype == torch.float32 else t.to(self.result)
            for t in tensors
        ]

    def _checked(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in self._accepted:
            raise RuntimeError(f"Expected all tensors to be {self.result}, got {tensor.dtype}")
        return tensor
