"""What the subclasses of torch.nn's recurrent modules share."""

from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor, nn

from fastrnn.cells import CELLS

NORM_NAMES = ("gain_ih", "gain_hh", "gain_c", "bias_c")
_DEFAULTS = {
    "layer_norm": False,
    "reset_after": True,
    "recurrent_dropout": 0.0,
    "weight_dropout": 0.0,
    "zoneout": 0.0,
}


class DropIn(nn.Module):
    """A module whose state is that of its torch.nn namesake, unless one of fastrnn's options is on.

    Changing a torch.nn module's class to one of these converts it. Such a module, or a user's
    subclass, may have a `layer_norm` or a `zoneout` of its own, so an attribute is one of our
    options only if `_option_names` lists it.
    """

    _stock: ClassVar[type[nn.Module]]
    _option_names: tuple[str, ...] = ()
    hidden_size: int
    bias: bool

    def _cell(self, options: dict[str, Any]) -> str:
        """The name of the cell, as fastrnn.functional takes it."""
        raise NotImplementedError

    def _add_options(self, **options: Any) -> None:
        for name, value in options.items():
            if value != _DEFAULTS[name] or "_stock" in vars(type(self)):
                setattr(self, name, value)
                self._option_names += (name,)

    def _options(self) -> dict[str, Any]:
        """The options that are on."""
        options = {}
        for name in self._option_names:
            value = getattr(self, name)
            if value != _DEFAULTS[name]:
                options[name] = value
        return options

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{k}={v}" for k, v in self._options().items())])

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if "layer_norm" in self._options():
            self._reset_norms()

    def _add_norms(self, like: Tensor, suffixes: Iterable[str]) -> None:
        if self.hidden_size == 1:
            raise ValueError("layer_norm of one unit is always zero; hidden_size must be 2 or more")
        cell = CELLS[self._cell({})]
        sizes = [cell.gates, cell.gates, cell.cell_state, cell.cell_state and self.bias]
        for suffix in suffixes:
            for name, size in zip(NORM_NAMES, sizes, strict=True):
                value = nn.Parameter(like.new_empty(size * self.hidden_size)) if size else None
                self.register_parameter(name + suffix, value)
        self._reset_norms()

    def _reset_norms(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if name.startswith(NORM_NAMES):
                nn.init.constant_(parameter, 1.0 if name.startswith("gain") else 0.0)

    def __prepare_scriptable__(self) -> nn.Module:
        """Give torch.jit.script the torch.nn module, on the same Parameters."""
        kind = type(self)
        if self._options():
            raise RuntimeError(f"TorchScript would lose {', '.join(self._options())} of {self}")
        if "_stock" not in vars(kind):
            raise RuntimeError(
                f"TorchScript cannot compile {kind.__name__}, a subclass of a fastrnn layer; "
                f"derive it from torch.nn.{self._stock.__name__}, or use torch.export"
            )
        stock = nn.Module.__new__(self._stock)
        stock.__dict__.update(self.__dict__)
        return stock


class LstmBase(DropIn):
    def _cell(self, options: dict[str, Any]) -> str:
        return "lstm"


class GruBase(DropIn):
    def __init__(self, *args: Any, reset_after: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_options(reset_after=bool(reset_after))

    def _cell(self, options: dict[str, Any]) -> str:
        return "cho_gru" if "reset_after" in options else "gru"


class RnnBase(DropIn):
    nonlinearity: str

    def _cell(self, options: dict[str, Any]) -> str:
        if self.nonlinearity not in ("tanh", "relu"):
            raise RuntimeError(f"Unknown nonlinearity: {self.nonlinearity}")
        return f"rnn_{self.nonlinearity}"
