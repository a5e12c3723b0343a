"""Turning a model's recurrent layers into frozen ones."""

from typing import Any, TypeVar

import torch
from torch import nn

from fastrnn import _torch_compat as compat
from fastrnn.calls import Weights, frozen
from fastrnn.nn.base import NORM_NAMES, WEIGHT_NAMES
from fastrnn.nn.convert import OURS
from fastrnn.nn.custom import Recurrent, RecurrentCell
from fastrnn.nn.frozen import FROZEN, WEIGHT_NAME, FrozenCell

Model = TypeVar("Model", bound=nn.Module)

_OURS_FOR = {ours._stock: ours for ours in OURS} | {ours: ours for ours in FROZEN}


def freeze(model: Model, dtype: torch.dtype = torch.float32) -> Model:
    """Pack the weights of a model's recurrent layers and cells for inference, and return the model.

    It works in place, on torch.nn's and fastrnn's, and lets their Parameters go. `dtype` is
    `torch.float32`, `torch.bfloat16` or `torch.int8`. It raises, and changes nothing, if a layer
    cannot be frozen.
    """
    if dtype not in frozen.FORMATS:
        raise ValueError(f"freeze takes torch.float32, torch.bfloat16 or torch.int8, not {dtype!r}")
    packed: list[Any] = []
    for name, module in model.named_modules():
        try:
            if getattr(module, "original_name", "") in {ours.__name__ for ours in OURS}:
                raise ValueError("it is scripted")
            if isinstance(module, FrozenCell):
                if module._layout.dtype != dtype:
                    raise ValueError(f"it is frozen to {module._layout.dtype} already")
            elif isinstance(module, nn.RNNBase | nn.RNNCellBase | Recurrent | RecurrentCell):
                packed.append((module, *_pack(module, dtype)))
        except ValueError as error:
            raise ValueError(f"cannot freeze {name or 'the model'}: {error}") from None
    if not packed and not any(isinstance(module, FrozenCell) for module in model.modules()):
        raise ValueError("cannot freeze the model: it has no recurrent layer or cell")
    for module, zoneout, layout, words in packed:
        compat.drop_parameters(module, WEIGHT_NAME.fullmatch)
        vars(module).pop("_init", None)
        module.__class__ = FROZEN[_OURS_FOR[type(module)]]
        module._zoneout, module._layout = zoneout, layout
        module.register_buffer("words", words)
        # Models ask their first parameter for a device and a dtype.
        module.placeholder = nn.Parameter(words.new_empty(0, dtype=torch.float32), False)
    return model


def _pack(module: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    ours: Any = _OURS_FOR.get(type(module))
    if ours is None:
        raise ValueError(
            f"{type(module).__name__} is a subclass, whose own code would be lost; "
            "remove any parametrization, or load its weights into a plain layer"
        )
    for name, value in vars(module).items():
        if WEIGHT_NAME.fullmatch(name):
            raise ValueError(f"a hook computes its {name}; remove that first")
        if callable(value) and name != "_init":
            raise ValueError(f"it was given a {name} of its own; freeze it before that")
    view = ours.__new__(ours)  # the module as ours, without changing it
    vars(view).update(vars(module))
    options, layer = view._options(), isinstance(module, nn.RNNBase | Recurrent)
    if isinstance(view, Recurrent | RecurrentCell):
        weights = view._weights(view._listed_weights(), options)
    else:
        own: Any = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        names = WEIGHT_NAMES + NORM_NAMES * ("layer_norm" in options)
        suffixes = view._suffixes() if layer else [""]
        weights = [Weights(*(own.get(name + suffix) for name in names)) for suffix in suffixes]
    for tensor in (t for direction in weights for t in direction if t is not None):
        if not tensor.is_cpu:
            raise ValueError(f"it is on {tensor.device}, and frozen layers run on the CPU")
        if tensor.dtype == torch.float64 or not tensor.is_floating_point():
            raise ValueError(f"it is in {tensor.dtype}, and frozen layers compute in float32")
        if dtype == torch.int8 and not tensor.isfinite().all():
            raise ValueError("int8 cannot hold weights that are not finite")
        if dtype == torch.int8 and max(tensor.shape[1:], default=0) > frozen.MOST_DEPTH:
            raise ValueError(f"int8 takes at most {frozen.MOST_DEPTH:,} inputs")
    form = (module.num_layers, 1 + bool(module.bidirectional)) if layer else (0, 1)
    return float(options.get("zoneout", 0)), *frozen.pack(
        view._cell(options), weights, dtype, *form
    )
