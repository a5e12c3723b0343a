"""Checks of what users pass, with the exception types and the key words of torch.nn's."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastrnn.cells.registry import Cell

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


def flags(name: str, value: Tensor | PackedSequence, like: Tensor | PackedSequence) -> Tensor:
    """Return the flags as a tensor, laid out like the input's own data."""
    if isinstance(value, PackedSequence):
        if not isinstance(like, PackedSequence) or not all(
            a is b or (a is not None and b is not None and torch.equal(a, b))
            for a, b in zip(value[1:3], like[1:3], strict=True)
        ):
            raise ValueError(f"packed {name} must be packed as the input is")
        value = value.data
    shape = (like.data if isinstance(like, PackedSequence) else like).shape[:-1]
    if tensor(name, value).dtype != torch.bool:
        raise TypeError(f"{name} must be a bool tensor, not {value.dtype}")
    if value.shape != shape:
        raise RuntimeError(f"Expected {name} size {tuple(shape)}, got {list(value.shape)}")
    return value


def states(hx: Any, cell: Cell) -> tuple[Tensor, Tensor | None]:
    """Split `hx` into h and c, which holds the other states side by side."""
    count = 1 + cell.extra_states
    if count == 1:
        return tensor("hx", hx), None
    if isinstance(hx, Tensor) or len(hx) != count:
        if cell.traced:
            raise RuntimeError(f"the cell {cell.name} expects a tuple of {count} states")
        raise RuntimeError("an LSTM expects two hidden states, as a pair (h, c)")
    if count == 2:
        return tensor("hx[0]", hx[0]), tensor("hx[1]", hx[1])
    h, *others = (tensor(f"hx[{i}]", state) for i, state in enumerate(hx))
    if any(s.shape != others[0].shape or s.dtype != others[0].dtype for s in others):
        got = ", ".join(f"{list(s.shape)} {s.dtype}" for s in others)
        raise RuntimeError(f"Expected the states after h to be of one size and dtype, got {got}")
    return h, torch.cat(others, -1)


def apart(c: Tensor, count: int, directions: int = 1) -> tuple[Tensor, ...]:
    """Undo that. These are copies, since a view cannot be detached in place."""
    parts = c.unflatten(-1, (directions, count, -1)).unbind(-2)
    return tuple(part.flatten(-2).clone() for part in parts)


def layer_state(
    name: str, state: Tensor, shape: tuple[int, ...] | None, batched: bool, count: int = 1
) -> Tensor:
    """Check `count` of a layer's states, side by side, and give them a batch dimension."""
    if state.dim() != 2 + batched:
        kind = "batched 3-D" if batched else "unbatched 2-D"
        raise RuntimeError(
            f"For {kind} input, hx should also be {2 + batched}-D but got {state.dim()}-D tensor"
        )
    if not batched:
        state = state.unsqueeze(1)
    if shape is not None and (own := (*state.shape[:2], state.shape[2] // count)) != shape:
        raise RuntimeError(f"Expected {name} size {shape}, got {list(own)}")
    return state


def step_state(index: int, state: Tensor, several: int, x: Tensor, hidden: int) -> Tensor:
    """Check a cell's state against its input `x`, and give it a batch dimension if it has none."""
    if state.dim() not in (1, 2):
        name = f"hx[{index}]" if several else "hidden"
        raise ValueError(f"Expected {name} to be 1D or 2D, got {state.dim()}D instead")
    if state.dim() != x.dim():
        raise RuntimeError(f"hidden{index} is {state.dim()}D, but the input is {x.dim()}D")
    if x.dim() == 1:
        state = state.unsqueeze(0)
    elif state.shape[0] != x.shape[0]:
        raise RuntimeError(
            f"Input batch size {x.shape[0]} doesn't match hidden{index} batch size {state.shape[0]}"
        )
    size = state.shape[1] // several if index else state.shape[1]
    if size != hidden:
        raise RuntimeError(
            f"hidden{index} has inconsistent hidden_size: got {size}, expected {hidden}"
        )
    return state
