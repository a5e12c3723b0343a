"""Recurrent layers for inference on the CPU, whose weights are packed once."""

import re
import struct
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _torch_compat as compat
from fastrnn import functional
from fastrnn.backends.bytecode import handle
from fastrnn.backends.native import load
from fastrnn.calls import frozen
from fastrnn.cells.registry import CELLS, Cell
from fastrnn.nn.convert import OURS
from fastrnn.nn.custom import Recurrent, RecurrentCell
from fastrnn.ops import arguments, direct, dispatch, log
from fastrnn.ops.arguments import Lengths

WEIGHT_NAME = re.compile(
    r"(weight_(ih|hh|hr)|bias_(ih|hh|c)|gain_(ih|hh|c)|vectors)(_l\d+(_reverse)?)?"
)
_NO_TRACE = "a frozen layer cannot be traced or exported; do that unfrozen"
_FIXED = (
    "layer_norm",
    "zoneout",
    "reset_after",
    "nonlinearity",
    "mode",
    "num_layers",
    "bidirectional",
)


class FrozenCell(nn.Module):
    """What `freeze` makes of a cell. It takes the same calls, in float32 and without gradients."""

    words: Tensor
    _layout: frozen.Layout
    _zoneout: float
    _description: tuple[bytes, Cell] | None = None  # see DirectCall::Frozen in csrc/cpu/direct.h
    batch_first = False

    def forward(self, input: Tensor, hx: functional.State | None = None) -> Any:
        """Return the state after one step."""
        return self._call(input, hx, None, {})

    def _call(self, x: Any, hx: Any, lengths: Any, more: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() or compat.compiler_watching():
            return _uncompiled(self, x, hx, lengths, more)
        watched = compat.dispatch_modes() and not compat.modes_only_count_or_cache()
        if watched or compat.is_tracing() or compat.transforming():
            raise RuntimeError(_NO_TRACE)
        result = None
        if not (more or compat.profiling()):
            description, cell = self._description or self._describe()
            joins, threads = cell.extra_states > 1, torch.get_num_threads()
            state = arguments.states(hx, cell) if joins and hx is not None else hx
            result = load("cpu").infer_frozen(
                description,
                self.batch_first,
                threads,
                x,
                state,
                compat.buffers(self)["words"],
                lengths,
            )
        if result is None:
            with torch.no_grad():
                result = self._checked_call(x, hx, lengths, more)
        else:
            if log.open_records:
                direct.note(dispatch.FROZEN, self._layout.layers)
            if joins:
                result = direct.states_apart(result, cell, self._layout.layers)
        if torch.is_grad_enabled():
            given = (
                x[0] if type(x) is PackedSequence else x,
                *(hx if isinstance(hx, tuple | list) else [hx]),
            )
            if needing := [t for t in given if t is not None and t.requires_grad]:
                return compat.tree_map_only(Tensor, lambda t: _refusing(t, needing), result)
        return result

    def _checked_call(self, x: Any, hx: Any, lengths: Any, more: dict[str, Any]) -> Any:
        layers, zoneout, cell = self._layout.layers, self._zoneout, self._layout.cell
        for tensor in compat.tree_leaves((x[0] if isinstance(x, PackedSequence) else x, hx)):
            if isinstance(tensor, Tensor) and not (
                tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)
            ):
                raise RuntimeError("a frozen layer takes plain tensors on the CPU")
        widen = torch.is_autocast_enabled("cpu")
        x, hx = compat.tree_map_only(
            Tensor,
            lambda t: (t.float() if widen and t.is_floating_point() else t).resolve_neg(),
            (x, hx),
        )
        data = x[0] if isinstance(x, PackedSequence) else x
        if isinstance(data, Tensor) and data.dtype != torch.float32:
            raise ValueError(f"a frozen layer takes input of dtype torch.float32, not {data.dtype}")
        weights = frozen.stand_ins(self._layout, self.words)
        with torch.autocast("cpu", enabled=False):
            if not layers:
                return functional.recurrent_step(cell, x, hx, weights[0][0])
            more = {"batch_first": self.batch_first, "zoneout": zoneout, "training": False, **more}
            return functional.recurrent(cell, x, hx, weights, lengths=lengths, **more)

    def _describe(self) -> tuple[bytes, Cell]:
        layout: Any = self._layout
        (rows, inputs), width = layout.shapes[0], layout.shapes[1][1]
        sizes = inputs, rows // CELLS[layout.cell].gates, width, layout.size
        fields = (
            handle(layout.cell),
            layout.layers,
            layout.directions,
            *sizes,
            frozen.FORMATS[layout.dtype],
        )
        packed = struct.pack(f"8qd{len(layout.offsets)}q", *fields, self._zoneout, *layout.offsets)
        self._description = packed, CELLS[layout.cell]
        return self._description

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names no class but this one, and nothing of how the kernels were built."""
        return {
            **nn.Module.__getstate__(self),
            "_layout": tuple(self._layout),
            "_description": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, {**state, "_layout": frozen.Layout(*state["_layout"])})
        self._require_own(self.words, "the pickle")

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if any(prefix + name in state for name in ("weight_ih", "weight_ih_l0")):
            raise RuntimeError(f"{self} is frozen; load a checkpoint before fastrnn.freeze")
        if prefix + "words" in state:
            self._require_own(state[prefix + "words"], prefix + "words")
        super()._load_from_state_dict(state, prefix, *rest)

    def _require_own(self, words: Tensor, name: str) -> None:
        if words.dtype == torch.int32 and words.dim() == 1 and words[:1].sum() > frozen.VERSION:
            raise RuntimeError(f"{name} was frozen by a later release; upgrade fastrnn")
        if words.dtype != torch.int32 or not words[: frozen.LINE].cpu().equal(
            self._layout.header()
        ):
            raise RuntimeError(
                f"{name} is of another layer or dtype than {self}; freeze both alike"
            )

    def __getattr__(self, name: str) -> Any:
        if name == "all_weights" or WEIGHT_NAME.fullmatch(name):
            raise AttributeError(f"fastrnn.freeze has packed this layer's {name}, and let it go")
        return nn.Module.__getattr__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED or WEIGHT_NAME.fullmatch(name):
            raise AttributeError(f"a frozen layer's {name} is fixed; set it before fastrnn.freeze")
        nn.Module.__setattr__(self, name, value)

    def reset_parameters(self) -> NoReturn:
        """Raise, since the parameters are gone."""
        raise RuntimeError("a frozen layer has no parameters to reset")

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(_NO_TRACE)

    _apply = nn.Module._apply

    def extra_repr(self) -> str:
        sizes = f"{self.input_size}, {self.hidden_size}"
        return f"{CELLS[self._layout.cell].name}, {sizes}, dtype={self._layout.dtype}"


class FrozenLayer(FrozenCell):
    """What `freeze` makes of a layer. It takes the same calls, in float32 and without gradients."""

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: functional.State | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | PackedSequence | None = None,
        cell_states: bool | None = None,
        mask: Tensor | PackedSequence | None = None,
    ) -> Any:
        """As `fastrnn.LSTM.forward`, in `eval()`."""
        if resets is mask is None and not cell_states:
            return self._call(input, hx, lengths, {})
        more = {"resets": resets, "cell_states": cell_states, "mask": mask}
        return self._call(input, hx, lengths, more)

    def flatten_parameters(self) -> None:
        """Do nothing. Models call this on their layers."""


@compat.not_compiled
def _uncompiled(module: FrozenCell, *call: Any) -> Any:
    return module._call(*call)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise RuntimeError("a frozen layer has no gradients; train the model before fastrnn.freeze")


def _refusing(result: Tensor, needing: list[Tensor]) -> Tensor:
    return _NoGradient.apply(result, *needing) if result.is_floating_point() else result


def _frozen(kind: type) -> type:
    """A class for each kind, since models ask whether their layer is an nn.LSTM."""
    base = FrozenLayer if issubclass(kind, nn.RNNBase | Recurrent) else FrozenCell
    name = f"Frozen{kind.__name__}"
    globals()[name] = type(name, (base, kind), {"__module__": __name__})  # where pickle looks
    return globals()[name]


FROZEN = {kind: _frozen(kind) for kind in (*OURS, Recurrent, RecurrentCell)}
