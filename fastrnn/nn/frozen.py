"""Recurrent layers for inference on the CPU, whose weights are packed once."""

import struct
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _torch_compat as compat
from fastrnn import functional
from fastrnn.backends.bytecode import handle
from fastrnn.backends.native import load
from fastrnn.calls import Weights, frozen
from fastrnn.cells.registry import CELLS
from fastrnn.nn.base import NORM_NAMES
from fastrnn.nn.convert import OURS
from fastrnn.nn.custom import Recurrent, RecurrentCell
from fastrnn.ops import arguments, direct, dispatch, log
from fastrnn.ops.arguments import Lengths

Model = TypeVar("Model", bound=nn.Module)

_OURS_FOR = {kind: ours for ours in OURS for kind in (ours, ours._stock)}
_OURS_FOR |= {Recurrent: Recurrent, RecurrentCell: RecurrentCell}
_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"


class FrozenCell(nn.Module):
    """What `freeze` makes of a cell. It takes the same calls, in float32 and without gradients."""

    words: Tensor
    _layout: frozen.Layout
    _form: tuple[int, int, float]  # layers (0 for a cell), directions and zoneout
    _description: bytes | None = None  # see DirectCall::Frozen in csrc/cpu/direct.h
    batch_first = False

    def forward(self, input: Tensor, hx: functional.State | None = None) -> Any:
        """Return the state after one step."""
        return self._call(input, hx, None, {})

    def _call(self, x: Any, hx: Any, lengths: Any, more: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() or compat.compiler_watching():
            return _uncompiled(self, x, hx, lengths, more)
        watched = compat.dispatch_modes() and not compat.modes_only_count_or_cache()
        if watched or compat.is_tracing() or compat.transforming():
            raise RuntimeError("a frozen layer cannot be traced or exported; do that unfrozen")
        if torch.is_grad_enabled():
            with torch.no_grad():
                result = self._call(x, hx, lengths, more)
            needing = [t for t in compat.tree_leaves((x, hx)) if getattr(t, "requires_grad", False)]
            return compat.tree_map_only(Tensor, lambda t: _refusing(t, needing), result)
        if not (more or compat.profiling()):
            words, threads = compat.buffers(self)["words"], torch.get_num_threads()
            description = self._description or self._describe()
            cell = CELLS[self._layout[0]]
            state = arguments.states(hx, cell) if cell.extra_states > 1 and hx is not None else hx
            result = load("cpu").infer_frozen(
                description, self.batch_first, threads, x, state, words, lengths
            )
            if result is not None:
                if log.open_records:
                    direct.note(dispatch.FROZEN, self._form[0])
                return (
                    direct.states_apart(result, cell, self._form[0])
                    if cell.extra_states > 1
                    else result
                )
        return self._checked_call(x, hx, lengths, more)

    def _checked_call(self, x: Any, hx: Any, lengths: Any, more: dict[str, Any]) -> Any:
        (layers, directions, zoneout), cell = self._form, self._layout.cell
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
        weights = frozen.stand_ins(self._layout, self.words, directions)
        with torch.autocast("cpu", enabled=False):
            if not layers:
                return functional.recurrent_step(cell, x, hx, weights[0][0])
            more = {"batch_first": self.batch_first, "zoneout": zoneout, "training": False, **more}
            return functional.recurrent(cell, x, hx, weights, lengths=lengths, **more)

    def _describe(self) -> bytes:
        layout: Any = self._layout
        (rows, inputs), width = layout.shapes[0], layout.shapes[1][1]
        sizes = inputs, rows // CELLS[layout.cell].gates, width, layout.size
        fields = (
            handle(layout.cell),
            *self._form[:2],
            *sizes,
            frozen.FORMATS[layout.dtype],
        )
        self._description = struct.pack(
            f"8qd{len(layout.offsets)}q", *fields, self._form[2], *layout.offsets
        )
        return self._description

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names no class but this one, and nothing of how the kernels were built."""
        return {**super().__getstate__(), "_layout": tuple(self._layout), "_description": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_layout": frozen.Layout(*state["_layout"])})
        self._require_own(self.words, "the pickle")

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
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
    return _NoGradient.apply(result, *needing) if needing and result.is_floating_point() else result


def freeze(model: Model, dtype: torch.dtype = torch.float32) -> Model:
    """Pack the weights of a model's recurrent layers and cells for inference, and return the model.

    It works in place, on torch.nn's and fastrnn's, and lets their Parameters go. `dtype` is
    `torch.float32`, `torch.bfloat16` or `torch.int8`. It raises, and changes nothing, if a layer
    cannot be frozen.
    """
    if dtype not in frozen.FORMATS:
        raise ValueError(f"dtype must be torch.float32, torch.bfloat16 or torch.int8, not {dtype}")
    packed: list[Any] = []
    for name, module in model.named_modules():
        try:
            if isinstance(module, FrozenCell) and module._layout.dtype != dtype:
                raise ValueError(f"it is frozen to {module._layout.dtype} already")
            if getattr(module, "original_name", "") in {ours.__name__ for ours in OURS}:
                raise ValueError("it is scripted")
            if isinstance(module, nn.RNNBase | nn.RNNCellBase | Recurrent | RecurrentCell):
                packed.append((module, *_pack(module, dtype)))
        except ValueError as error:
            raise ValueError(f"cannot freeze {name or 'the model'}: {error}") from None
    if not packed and not any(isinstance(module, FrozenCell) for module in model.modules()):
        raise ValueError("cannot freeze the model: it has no recurrent layer or cell")
    for module, form, layout, words in packed:
        compat.drop_parameters(module)
        vars(module).pop("_init", None)
        module.__class__ = FrozenLayer if form[0] else FrozenCell
        module._form, module._layout = form, layout
        module.register_buffer("words", words)
    return model


def _pack(module: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    ours: Any = _OURS_FOR.get(type(module))
    if ours is None:
        raise ValueError(
            f"{type(module).__name__} is a subclass, whose own code would be lost; "
            "remove any parametrization, or load its weights into a plain layer"
        )
    view = ours.__new__(ours)  # the module as ours, without changing it
    vars(view).update(vars(module))
    options, layer = view._options(), isinstance(module, nn.RNNBase | Recurrent)
    own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    if any(
        name.startswith((*_NAMES, "vectors")) or (callable(value) and name != "_init")
        for name, value in vars(module).items()
    ):
        raise ValueError("a hook or a method of its own computes for it; remove that first")
    names = _NAMES + NORM_NAMES * ("layer_norm" in options)
    suffixes = view._suffixes() if layer else [""]
    if isinstance(view, Recurrent | RecurrentCell):
        weights = view._weights(view._flat(), options)
    else:
        weights = [Weights(*(own.get(name + suffix) for name in names)) for suffix in suffixes]  # type: ignore[arg-type]
    for tensor in (t for direction in weights for t in direction if t is not None):
        if not tensor.is_cpu:
            raise ValueError(f"it is on {tensor.device}, and frozen layers run on the CPU")
        if tensor.dtype == torch.float64 or not tensor.is_floating_point():
            raise ValueError(f"it is in {tensor.dtype}, and frozen layers compute in float32")
        if dtype == torch.int8 and not tensor.isfinite().all():
            raise ValueError("int8 cannot hold weights that are not finite")
        if dtype == torch.int8 and max(tensor.shape[1:], default=0) > frozen.MOST_DEPTH:
            raise ValueError(f"int8 takes at most {frozen.MOST_DEPTH:,} inputs")
    directions = 1 + bool(layer and module.bidirectional)
    form = layer * len(suffixes) // directions, directions, float(options.get("zoneout", 0))
    return form, *frozen.pack(view._cell(options), weights, dtype)
