"""What the subclasses of torch.nn's recurrent modules share."""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor, nn

from fastrnn.backends.cells import CELLS

NORM_NAMES = ("gain_ih", "gain_hh", "gain_c", "bias_c")
_OPTIONS = ("layer_norm", "reset_after", "recurrent_dropout", "weight_dropout", "zoneout")


class Twin(nn.Module):
    """A module whose state is that of its torch.nn twin, unless one of fastrnn's options is on.

    The options' defaults are class attributes, so that changing a module's class converts it.
    """

    stock: ClassVar[type[nn.Module]]
    hidden_size: int
    bias: bool

    layer_norm = False
    reset_after = True
    recurrent_dropout = 0.0
    weight_dropout = 0.0
    zoneout = 0.0

    @property
    def cell(self) -> str:
        """The name of the cell, as fastrnn.functional takes it."""
        raise NotImplementedError

    def options(self) -> dict[str, object]:
        """The options that are on, and that the torch.nn twin lacks."""
        return {k: getattr(self, k) for k in _OPTIONS if getattr(self, k) != getattr(Twin, k)}

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *(f"{k}={v}" for k, v in self.options().items())])

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if self.layer_norm:
            self._reset_norms()

    def _add_norms(self, like: Tensor, suffixes: Iterable[str]) -> None:
        if self.hidden_size == 1:
            raise ValueError("layer_norm of one unit is always zero; hidden_size must be 2 or more")
        cell = CELLS[self.cell]
        sizes = [cell.gates, cell.gates, cell.memory, cell.memory and self.bias]
        for suffix in suffixes:
            for name, size in zip(NORM_NAMES, sizes, strict=True):
                value = nn.Parameter(like.new_empty(size * self.hidden_size)) if size else None
                self.register_parameter(name + suffix, value)
        self.layer_norm = True
        self._reset_norms()

    def _reset_norms(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if name.startswith(NORM_NAMES):
                nn.init.constant_(parameter, 1.0 if name.startswith("gain") else 0.0)

    def __prepare_scriptable__(self) -> nn.Module:
        """Give torch.jit.script the torch.nn twin, on the same Parameters."""
        kind = type(self)
        if self.options():
            raise RuntimeError(f"TorchScript would lose {', '.join(self.options())} of {self}")
        if "stock" not in vars(kind):
            raise RuntimeError(
                f"TorchScript cannot compile {kind.__name__}, a subclass of a fastrnn layer; "
                f"derive it from torch.nn.{self.stock.__name__}, or use torch.export"
            )
        twin = torch.nn.Module.__new__(self.stock)
        twin.__dict__.update(self.__dict__)
        return twin
