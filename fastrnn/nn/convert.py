"""Swapping a model's recurrent layers in place."""

import warnings
from typing import TypeVar

from torch import nn

from fastrnn.nn.base import DropIn
from fastrnn.nn.cells import GRUCell, LSTMCell, RNNCell
from fastrnn.nn.recurrent import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)

_OURS: tuple[type[DropIn], ...] = (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)


def convert(model: Model) -> Model:
    """Turn torch.nn's recurrent layers and cells into fastrnn's, in place, and return the model.

    Only their class changes: Parameters, hooks, training mode and sharing all stay, so an optimizer
    built earlier goes on working. Subclasses are left alone, and a warning names them.
    """
    return _swap(model, {ours._stock: ours for ours in _OURS}, "convert")


def revert(model: Model) -> Model:
    """Undo convert. Raises, and changes nothing, if a layer has an option that torch.nn's lacks."""
    for name, module in model.named_modules():
        if type(module) in _OURS and (options := module._options()):
            raise ValueError(
                f"cannot revert {name or 'the model'}: "
                f"torch.nn.{module._stock.__name__} has no {', '.join(options)}"
            )
    return _swap(model, {ours: ours._stock for ours in _OURS}, "revert")


def _swap(model: Model, classes: dict[type, type], verb: str) -> Model:
    left = []
    for name, module in model.named_modules():
        if type(module) in classes:
            module.__class__ = classes[type(module)]
        elif isinstance(module, tuple(classes)) and isinstance(module, DropIn) == (
            verb == "revert"
        ):
            left.append(f"{name or 'the model'} ({type(module).__name__})")
    if left:
        warnings.warn(
            f"fastrnn.{verb} left these subclasses alone: {', '.join(left)}", stacklevel=3
        )
    return model
