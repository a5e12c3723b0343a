"""Checks of what users pass, with the exception types and the key words of torch.nn's."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Lengths = Tensor | Sequence[int]


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(value).__name__}")
    return value


def rate(name: str, value: Any) -> float:
    number = isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    if isinstance(value, bool) or not number or not 0 <= value <= 1:
        raise ValueError(f"{name} should be a number in range [0, 1], got {value!r}")
    return float(value)


def private(*tensors: Tensor | None) -> list[Any]:
    """Copies for backward to read, so that the caller may refill its own buffers before then."""
    return [t if t is None else t.clone(memory_format=torch.contiguous_format) for t in tensors]


def lengths(value: Lengths) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.tensor(value, device="cpu")
    if value.numel() and (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    ):
        raise TypeError(f"lengths must be integers, not {value.dtype}")
    return value.long()


def resets(value: Tensor | PackedSequence, like: Tensor | PackedSequence) -> Tensor:
    """Return the flags as a tensor, laid out like the input's own data."""
    if isinstance(value, PackedSequence):
        if not isinstance(like, PackedSequence) or not all(
            a is b or (a is not None and b is not None and torch.equal(a, b))
            for a, b in zip(value[1:3], like[1:3], strict=True)
        ):
            raise ValueError("packed resets must be packed as the input is")
        value = value.data
    shape = (like.data if isinstance(like, PackedSequence) else like).shape[:-1]
    if tensor("resets", value).dtype != torch.bool:
        raise TypeError(f"resets must be a bool tensor, not {value.dtype}")
    if value.shape != shape:
        raise RuntimeError(f"Expected resets size {tuple(shape)}, got {list(value.shape)}")
    return value


def states(hx: Any, cell_state: bool) -> tuple[Tensor, Tensor | None]:
    """Split `hx` into h and c."""
    if not cell_state:
        return tensor("hx", hx), None
    if isinstance(hx, Tensor) or len(hx) != 2:
        raise RuntimeError("an LSTM expects two hidden states, as a pair (h, c)")
    return tensor("hx[0]", hx[0]), tensor("hx[1]", hx[1])


def layer_state(name: str, state: Tensor, shape: tuple[int, ...] | None, batched: bool) -> Tensor:
    """Check a layer's state, and give it a batch dimension if it has none."""
    if state.dim() != 2 + batched:
        kind = "batched 3-D" if batched else "unbatched 2-D"
        raise RuntimeError(
            f"For {kind} input, hx should also be {2 + batched}-D but got {state.dim()}-D tensor"
        )
    if not batched:
        state = state.unsqueeze(1)
    if shape is not None and state.shape != shape:
        raise RuntimeError(f"Expected {name} size {shape}, got {list(state.shape)}")
    return state


def step_state(index: int, state: Tensor, cell_state: bool, x: Tensor, hidden: int) -> Tensor:
    """Check a cell's state against its input `x`, and give it a batch dimension if it has none."""
    if state.dim() not in (1, 2):
        name = f"hx[{index}]" if cell_state else "hidden"
        raise ValueError(f"Expected {name} to be 1D or 2D, got {state.dim()}D instead")
    if state.dim() != x.dim():
        raise RuntimeError(f"hidden{index} is {state.dim()}D, but the input is {x.dim()}D")
    if x.dim() == 1:
        state = state.unsqueeze(0)
    elif state.shape[0] != x.shape[0]:
        raise RuntimeError(
            f"Input batch size {x.shape[0]} doesn't match hidden{index} batch size {state.shape[0]}"
        )
    if state.shape[1] != hidden:
        raise RuntimeError(
            f"hidden{index} has inconsistent hidden_size: got {state.shape[1]}, expected {hidden}"
        )
    return state
