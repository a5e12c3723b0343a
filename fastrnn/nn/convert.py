"""Swapping a model's recurrent layers in place."""

import warnings
from typing import TypeVar

from torch import nn

from fastrnn.nn.base import DropIn
from fastrnn.nn.cells import GRUCell, LSTMCell, RNNCell
from fastrnn.nn.overrides import OVERRIDABLE
from fastrnn.nn.recurrent import GRU, LSTM, RNN

Model = TypeVar("Model", bound=nn.Module)

OURS: tuple[type[DropIn], ...] = (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
_NAMES = {ours.__name__ for ours in OURS}


def convert(model: Model) -> Model:
    """Turn torch.nn's recurrent layers and cells into fastrnn's, in place, and return the model.

    Only their class changes: Parameters, hooks, training mode and sharing all stay, so an optimizer
    built earlier goes on working. Subclasses are left alone, and a warning names them;
    `enable` serves those.
    """
    return _swap(model, {ours._stock: ours for ours in OURS}, "convert")


def revert(model: Model) -> Model:
    """Undo convert. Raises, and changes nothing, if a layer has an option that torch.nn's lacks."""
    for name, module in model.named_modules():
        if type(module) in OURS and (options := module._options()):
            raise ValueError(
                f"cannot revert {name or 'the model'}: "
                f"torch.nn.{module._stock.__name__} has no {', '.join(options)}"
            )
    return _swap(model, {ours: ours._stock for ours in OURS}, "revert")


def _swap(model: Model, classes: dict[type, type], verb: str) -> Model:
    left, converting = [], verb == "convert"
    for name, module in model.named_modules():
        if type(module) in classes:
            module.__class__ = classes[type(module)]
            own = vars(module)
            for option in () if converting else own.pop("_option_names", ()):
                own.pop(option, None)
            if not own.keys().isdisjoint(OVERRIDABLE):
                own["_customised"] = True
        elif converting and getattr(module, "original_name", "") in _NAMES:
            left.append(f"{name or 'the model'} (scripted)")
        elif isinstance(module, tuple(classes)) and isinstance(module, DropIn) != converting:
            left.append(f"{name or 'the model'} ({type(module).__name__})")
    message = f"fastrnn.{verb} left these layers alone: {', '.join(left)}" if left else ""
    if converting and not left and not any(isinstance(m, DropIn) for m in model.modules()):
        message = "fastrnn.convert changed nothing: the model has no torch.nn recurrent layer"
    if message:
        advice = ". fastrnn.enable() serves subclasses, scripted models and direct calls too"
        warnings.warn(message + advice * converting, stacklevel=3)
    return model
