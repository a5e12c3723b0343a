"""What all calls share."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]

HALF = (torch.float16, torch.bfloat16)


class Call:
    """The arguments of one op. Making one checks all that needs no look at a tensor's values."""

    name: ClassVar[str]
    schema: ClassVar[str]  # the arguments, as torch.library writes them
    results: ClassVar[int]  # outputs, not counting `saved`
    constants: ClassVar[tuple[int, int]] = 0, 0  # the range of arguments that are not tensors

    x: Tensor  # decides the device and the dtype
    lengths: Tensor | None = None  # int64 (batch,), on the host or on x's device
    bfloat16 = False  # whether a float32 call stands for one in bfloat16, and may multiply so
    steps: int
    batch: int

    def allocate(self, save: bool) -> Tensors:
        """Return the outputs, unset, and then `saved`."""
        raise NotImplementedError

    def check_values(self) -> None:
        """Check the lengths on the host. On a GPU, one out of range gives a row of NaN."""
        if self.lengths is not None and self.lengths.is_cpu and self.batch:
            lengths = self.lengths.tolist()
            low, high = min(lengths), max(lengths)
            if low < 0 or high > self.steps:
                raise ValueError(
                    f"lengths must lie between 0 and the input's {self.steps} steps, "
                    f"got {low if low < 0 else high}"
                )

    def expect(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> None:
        """Check a tensor that has x's device, and x's dtype unless another is given."""
        x = self.x
        if tensor.shape != shape:
            raise RuntimeError(f"Expected {name} size {shape}, got {list(tensor.shape)}")
        if tensor.dtype != (dtype or x.dtype):
            raise RuntimeError(f"Expected {name} of dtype {dtype or x.dtype}, got {tensor.dtype}")
        if not (tensor.is_cpu and x.is_cpu) and tensor.device != x.device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but the input is on {x.device} "
                f"and {name} on {tensor.device}"
            )

    def expect_weight(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        """Like expect, but beside 16-bit input a weight may be float32, as under autocast."""
        x = self.x
        if tensor.shape == shape and tensor.dtype is x.dtype and tensor.is_cpu and x.is_cpu:
            return
        master = tensor.dtype == torch.float32 and x.dtype in HALF
        self.expect(name, tensor, shape, torch.float32 if master else None)

    def expect_lengths(self, lengths: Tensor) -> None:
        if lengths.dtype != torch.int64 or lengths.shape != (self.batch,):
            raise ValueError(
                f"lengths must hold one integer for each of the {self.batch} sequences, "
                f"got {lengths.dtype} of size {list(lengths.shape)}"
            )
        if not lengths.is_cpu and lengths.device != self.x.device:
            raise RuntimeError(
                f"lengths must be on the host or on {self.x.device}, not on {lengths.device}"
            )
        self.lengths = lengths
