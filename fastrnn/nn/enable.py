"""Our kernels behind torch's own recurrent operators, for every layer in the process."""

import threading
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _torch_compat as compat
from fastrnn import functional
from fastrnn.backends import stock
from fastrnn.calls import Weights
from fastrnn.calls.stack import group_weights
from fastrnn.ops import direct, forcing, log

_OPERATORS = {
    attrgetter(name.format(cell))(torch.ops.aten): (cell, form)
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form, name in (("input", "{}.input"), ("data", "{}.data"), ("cell", "{}_cell.default"))
}
# Autograd's keys come first unless it is off altogether, as under inference_mode. BackendSelect
# stands in for CPU and CUDA, since a kernel for those would stop export from decomposing them.
_KEYS = "AutogradCPU", "AutogradCUDA", "BackendSelect"
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})

_lock = threading.RLock()
_users: list["Enabled"] = []
_libraries: list[torch.library.Library] = []


class Enabled:
    """What `enable` returns. As a context manager, it undoes that call at the end of its block."""

    def __enter__(self) -> None:
        with _lock:
            if not _libraries:
                library = torch.library.Library("aten", "IMPL")
                for (operator, (cell, form)), key in product(_OPERATORS.items(), _KEYS):
                    kernel = partial(_kernel, operator, cell, form, key)
                    library.impl(operator, kernel, key, with_keyset=True)
                _libraries.append(library)
            if self not in _users:
                _users.append(self)

    def __exit__(self, *error: object) -> None:
        with _lock:
            if self in _users:
                _users.remove(self)
            while _libraries and not _users:
                compat.unregister(_libraries.pop(), _OPERATORS)


def enable() -> Enabled:
    """Serve every torch.nn recurrent layer and cell in the process by fastrnn, until `disable`.

    No class changes, so this reaches subclasses, parametrized layers, TorchScript models and direct
    calls of `torch.lstm`. What we decline goes to torch's own kernel. Calls nest, and
    `with fastrnn.enable():` lasts for a block.
    """
    user = Enabled()
    user.__enter__()
    return user


def disable() -> None:
    """Undo the latest `enable` that still holds, if there is one."""
    with _lock:
        if _users:
            _users[-1].__exit__()


@compat.never_compiled
def _kernel(operator: Any, cell: str, form: str, key: str, keys: Any, *args: Any) -> Any:
    if not stock.thread.running:  # else it is fastrnn's own call of torch's layer
        x, hx = args[0], args[1 + (form == "data")]
        weights = list(args[2:]) if form == "cell" else args[2 + (form == "data")]
        hx = tuple(hx) if cell == "lstm" else hx
        if not _PLAIN.issuperset(map(type, (x, *weights, *(hx if cell == "lstm" else [hx])))):
            reason = "a tensor is of a subclass"
        elif not (x.is_cpu or x.is_cuda):
            reason = f"there are no kernels for {x.device.type} tensors"
        elif (
            (compat.dispatch_modes() and not compat.modes_only_count_or_cache())
            or compat.is_tracing()
            or compat.transforming()
            or compat.in_transform()
        ):
            reason = "a tracer, a mode or a transform is watching torch's operators"
        else:
            try:
                return _step(cell, x, hx, weights) if form == "cell" else _layers(cell, hx, *args)
            except (RuntimeError, ValueError) as error:  # torch decides what is an error
                if forcing.thread.name != forcing.AUTO:
                    raise
                reason = str(error)
        if log.open_records:
            log.decline(operator.__name__, reason)
    return compat.torchs_kernel(operator, key, keys, *args)


def _step(cell: str, x: Tensor, hx: Any, weights: list[Any]) -> Any:
    if x.dim() != 2:
        raise ValueError("the input of a cell's operator has no batch dimension")
    form = 0, 1, len(weights) > 2, False, False
    result = direct.run(None, cell, x, hx, weights, form)
    return functional.recurrent_step(cell, x, hx, Weights(*weights)) if result is None else result


def _layers(cell: str, hx: Any, x: Any, *args: Any) -> Any:
    packed = isinstance(args[2], list)
    flat, bias, layers, dropout, training, bidirectional = args[1 + packed :][:6]
    directions, batch_first = 1 + bidirectional, not packed and args[-1]
    projected = len(flat) == layers * directions * (3 + 2 * bias)
    if len(flat) != layers * directions * (2 + 2 * bias + projected) or x.dim() != 3 - packed:
        raise ValueError("the weights or the input do not fit the other arguments")
    result = None
    if not (packed or torch.is_grad_enabled() or (training and dropout)):
        form = layers, directions, bias, projected, batch_first
        result = direct.run(None, cell, x, hx, flat, form)
    out, state = result or functional.recurrent(
        cell,
        PackedSequence(x, args[0]) if packed else x,
        hx,
        group_weights(flat, layers, directions, bias, projected),
        batch_first=batch_first,
        training=training,
        dropout=dropout,
    )
    return out.data if packed else out, *(state if cell == "lstm" else [state])
