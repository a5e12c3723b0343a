"""What the subclasses of torch.nn's recurrent modules share."""

import re
import sys
import warnings
from collections.abc import Iterable
from traceback import walk_stack
from typing import Any, ClassVar

import torch
from torch import Tensor, fx, nn

from fastrnn._torch_compat import has_forward_hooks, script_as
from fastrnn.cells.registry import CELLS
from fastrnn.functional import RATES
from fastrnn.ops import arguments

Device = torch.device | str | int | None

WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
NORM_NAMES = ("gain_ih", "gain_hh", "gain_c", "bias_c")
UNSET = float("0")  # a rate's default, which is told by its identity from a zero that was passed
_DEFAULTS = {"layer_norm": False, "reset_after": True, **dict.fromkeys(RATES, UNSET)}


class DropIn(nn.Module):
    """A module whose state is that of its torch.nn namesake, unless one of fastrnn's options is on.

    Changing a torch.nn module's class to one of these converts it. Such a module, or a user's
    subclass, may have a `layer_norm` or a `zoneout` of its own, so an attribute is one of our
    options only if `_option_names` lists it.
    """

    _stock: ClassVar[type[nn.Module]]
    _family: ClassVar[str]  # "lstm", "gru" or "rnn"
    _offered: tuple[str, ...]  # the options that the class has
    _option_names: tuple[str, ...] = ()
    hidden_size: int
    bias: bool

    def _cell(self, options: dict[str, Any]) -> str:
        """The name of the cell, as fastrnn.functional takes it."""
        if self._family == "gru" and "reset_after" in options:
            return "cho_gru"
        if self._family != "rnn":
            return self._family
        cell = self.mode.lower() if isinstance(self, nn.RNNBase) else f"rnn_{self.nonlinearity}"
        if cell not in ("rnn_tanh", "rnn_relu"):
            raise RuntimeError(f"Unknown nonlinearity: {cell[4:]}")
        return cell

    def _add_options(self, like: Tensor, suffixes: Iterable[str], **options: Any) -> None:
        for name, value in options.items():
            if value is not _DEFAULTS[name] or "_stock" in vars(type(self)):
                self._option_names += (name,)
                vars(self)[name] = arguments.rate(name, value) if name in RATES else bool(value)
        if options["layer_norm"]:
            self._add_norms(like, suffixes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._offered and (name in self._option_names or self._adopts(name, value)):
            if name == "layer_norm" and bool(value) != vars(self).get(name, False):
                raise ValueError("layer_norm has parameters, so it can only be given to __init__")
            value = arguments.rate(name, value) if name in RATES else bool(value)
            if name not in self._option_names:
                self._option_names += (name,)
        super().__setattr__(name, value)

    def _adopts(self, name: str, value: Any) -> bool:
        """Whether an assignment sets our option, and not an attribute of a subclass's own."""
        if callable(value):
            return False
        constructing = any(
            frame.f_code.co_name == "__init__"
            and frame.f_locals.get(frame.f_code.co_varnames[0]) is self
            for frame, _ in walk_stack(sys._getframe())
        )
        if not (constructing or hasattr(self, name)):
            return True
        if name in RATES and isinstance(value, int | float) and value:
            warnings.warn(
                f"{type(self).__name__} has a {name} of its own, which fastrnn does not apply; "
                f"for fastrnn's, pass {name}= to its __init__",
                stacklevel=1,
            )
        return False

    def _options(self) -> dict[str, Any]:
        """The options that are on."""
        options, own = {}, vars(self)
        for name in self._option_names:
            if name in own and own[name] != _DEFAULTS[name]:
                options[name] = own[name]
        return options

    def _fx_node(self, input: fx.Proxy, *args: Any, **keywords: Any) -> fx.Proxy | None:
        """Appear in a torch.fx graph as one module, unless that would run some code twice."""
        tracer: Any = input.tracer
        if "_stock" not in vars(type(self)) or has_forward_hooks(self) or tracer.root is self:
            return None
        given = {name: value for name, value in keywords.items() if value is not None}
        return tracer.create_proxy(
            "call_module", tracer.path_of_module(self), (input, *args), given
        )

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{k}={v}" for k, v in self._options().items())])

    def reset_parameters(self) -> None:
        """Draw the weights afresh, as torch.nn does, and restore the norms' gains and biases."""
        super().reset_parameters()  # type: ignore[misc]
        if "layer_norm" in self._options():
            self._reset_norms()

    def _add_norms(self, like: Tensor, suffixes: Iterable[str]) -> None:
        if self.hidden_size == 1:
            raise ValueError("layer_norm of one unit is always zero; hidden_size must be 2 or more")
        cell = CELLS[self._cell({})]
        sizes = [cell.gates, cell.recurrent_gates, cell.norms_state, cell.norms_state and self.bias]
        for suffix in suffixes:
            for name, size in zip(NORM_NAMES, sizes, strict=True):
                value = nn.Parameter(like.new_empty(size * self.hidden_size)) if size else None
                self.register_parameter(name + suffix, value)
        self._reset_norms()

    def _reset_norms(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if re.sub(r"_l\d+(_reverse)?$", "", name) in NORM_NAMES:
                nn.init.constant_(parameter, 1.0 if name.startswith("gain") else 0.0)

    def __prepare_scriptable__(self) -> nn.Module:
        """Have torch.jit.script compile the torch.nn module, on the same Parameters."""
        kind = type(self)
        if self._options():
            raise RuntimeError(f"TorchScript would lose {', '.join(self._options())} of {self}")
        if "_stock" not in vars(kind):
            raise RuntimeError(
                f"TorchScript cannot compile {kind.__name__}, a subclass of a fastrnn layer; "
                f"derive it from torch.nn.{self._stock.__name__}, and use fastrnn.enable()"
            )
        script_as(self, self._stock)
        return self
