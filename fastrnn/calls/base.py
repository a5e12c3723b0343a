"""What all calls share."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]
Expected = Iterable[tuple[str, Tensor | None, tuple[int, ...], torch.dtype | None]]

HALF = (torch.float16, torch.bfloat16)
WEIGHT = None  # as an expected dtype: x's, or float32 beside 16-bit input, as under autocast


class Problem(NamedTuple):
    """A kind of call: all that bears on the choice of a kernel, but the batch and the steps."""

    op: str
    device: torch.device
    dtype: torch.dtype
    weight_dtype: torch.dtype
    tf32: bool  # whether torch's own operators would round its factors to TF32
    form: str  # "padded", "lengths", "device lengths", "packed", or "step" for no time axis
    input_size: int
    hidden: int = 0
    cell: str = ""
    width: int = 0
    directions: int = 1
    projected: bool = False
    bias: bool = True
    layers: int = 1
    options: tuple[str, ...] = ()  # those that torch's layers lack


class Call:
    """The arguments of one op. Making one reads their sizes, and `check` checks them."""

    name: ClassVar[str]
    schema: ClassVar[str]  # the arguments, as torch.library writes them
    results: ClassVar[int]  # outputs, not counting `saved`
    constants: ClassVar[tuple[int, int]] = 0, 0  # the range of arguments that are not tensors

    args: tuple[Any, ...]  # as in the schema
    x: Tensor  # decides the device and the dtype
    lengths: Tensor | None = None  # int64 (batch,), on the host or on x's device
    options: tuple[str, ...] = ()  # what it asks for that torch has no operator for
    is_layer = False  # whether torch would run it on cuDNN
    twins: tuple[tuple[int, int], ...] = ()  # arguments whose gradients one GEMM can make
    frozen = False  # whether its weights are FrozenWeights, which only the CPU's kernels read
    bfloat16 = False  # whether a float32 call stands for one in bfloat16, and may multiply so
    steps: int
    batch: int

    @classmethod
    def of(cls, *args: Any) -> Any:
        """Make the call from the schema's arguments."""
        return cls(*args)

    def read_narrow(self) -> set[int]:
        """The places of the 16-bit arguments that the CPU's forward kernel reads as they are."""
        return set()

    def allocate(self, save: bool) -> Tensors:
        """Return the outputs, unset, and then `saved`."""
        raise NotImplementedError

    def problem(self, stack: Any = None) -> tuple[Any, ...]:
        """The fields of its Problem, or of that of the stack which it is the first layer of."""
        raise NotImplementedError

    def check(self, values: bool = True) -> None:
        """With `values`, also the lengths on the host. On a GPU a bad one gives a row of NaN."""
        raise NotImplementedError

    def expect(self, expected: Expected) -> None:
        """Check each (name, tensor, shape, dtype) whose tensor is given. It is on x's device."""
        x = self.x
        own, on_cpu = x.dtype, x.is_cpu
        for name, tensor, shape, dtype in expected:
            if tensor is None:
                continue
            if tensor.shape != shape:
                raise RuntimeError(f"Expected {name} size {shape}, got {list(tensor.shape)}")
            if tensor.dtype != (dtype or own) and not (
                dtype is WEIGHT and tensor.dtype == torch.float32 and own in HALF
            ):
                raise RuntimeError(f"Expected {name} of dtype {dtype or own}, got {tensor.dtype}")
            if not (on_cpu and tensor.is_cpu) and tensor.device != x.device:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but the input is on "
                    f"{x.device} and {name} on {tensor.device}"
                )

    def check_lengths(self, lengths: Tensor, values: bool) -> None:
        if lengths.dtype != torch.int64 or lengths.shape != (self.batch,):
            raise ValueError(
                f"lengths must hold one integer for each of the {self.batch} sequences, "
                f"got {lengths.dtype} of size {list(lengths.shape)}"
            )
        if not lengths.is_cpu and lengths.device != self.x.device:
            raise RuntimeError(
                f"lengths must be on the host or on {self.x.device}, not on {lengths.device}"
            )
        if values and lengths.is_cpu and self.batch:
            listed = lengths.tolist()
            low, high = min(listed), max(listed)
            if low < 0 or high > self.steps:
                raise ValueError(
                    f"lengths must lie between 0 and the input's {self.steps} steps, "
                    f"got {low if low < 0 else high}"
                )
