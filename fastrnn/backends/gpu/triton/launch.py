"""The one place where Triton kernels are launched, on a card or in the interpreter."""

from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from fastrnn import _torch_compat as compat
from fastrnn.backends.gpu import catalog
from fastrnn.backends.gpu.catalog import KernelError
from fastrnn.calls import Problem

INTERPRETED = bool(triton.knobs.runtime.interpret)

# The interpreter has no limits, and is fastest on few, large programs.
INTERPRETER = catalog.Card("Triton's interpreter", (9, 0), 132, 1 << 30)

_compiled: dict[tuple[Any, ...], Any] = {}


def target(device: torch.device) -> catalog.Card | str:
    """Return the card that the kernels are planned for, or why there is none."""
    if INTERPRETED:
        return INTERPRETER
    refusal = "Triton takes CPU tensors only in its interpreter (TRITON_INTERPRET=1)"
    return catalog.card(device) or refusal


def one_binary(problem: Problem, batch: int, steps: int) -> list[str] | str:
    found = target(problem.device)
    return found if isinstance(found, str) else [problem.op]


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def block(size: int, low: int = 16, high: int = 1 << 30) -> int:
    """The power of two that covers `size`, within bounds."""
    return min(max(1 << (size - 1).bit_length(), low), high)


def launch(kernel: Any, programs: int, index: int, *args: Any, **options: Any) -> None:
    """Run on the current stream of device `index`.

    Triton's own launcher costs more than a small kernel, so it only serves a binary's first call.
    That needs every run-time number to be `do_not_specialize`, and under 2**31.
    """
    if INTERPRETED:
        with np.errstate(all="ignore"):  # masked lanes may overflow, as they do on a card
            kernel[(programs,)](*args, **options)
        return
    key = [kernel.fn, index, *options.values(), *map(args.__getitem__, kernel.constexprs)]
    for arg in args:
        for value in arg if isinstance(arg, tuple) else (arg,):
            if value is None or isinstance(value, Tensor):
                key += (None,) if value is None else (value.dtype, value.data_ptr() % 16 == 0)
    binary = _compiled.get(tuple(key))
    try:
        if binary is None:
            # The default of enable_fp_fusion changes in Triton 3.10.
            binary = kernel[(programs,)](*args, enable_fp_fusion=True, **options)
            _compiled[tuple(key)] = binary.run, binary.function, binary.packed_metadata
        else:
            run, *handles = binary
            run(programs, 1, 1, compat.raw_stream(index), *handles, None, None, None, *args)
    except Exception as error:
        raise KernelError(f"{type(error).__name__}: {error}") from error
