"""Weights that are packed once, in a form that every processor's kernels read as it is.

A layer is one int32 tensor: a line with a header, and then each layer's and direction's `Weights`
in order, each starting on a line. Vectors are float32. csrc/cpu/formats.h describes the matrices.
In int8, the lines before each W_ih hold a factor for each input.
"""

import struct
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastrnn.calls.stack import SLOTS, Weights
from fastrnn.cells.registry import CELLS

VERSION = 1
LINE = 16  # words, and columns in a panel
# As WeightFormat in csrc/cpu/jobs.h.
NARROW = {torch.float16: 1, torch.bfloat16: 2}
FORMATS = {torch.float32: 3, torch.bfloat16: 4, torch.int8: 5}
MOST_DEPTH = 65_536  # past which an int8 sum could outgrow 32 bits
# A row's scale is whichever of these shares of its largest weight's loses least.
_SCALES = (0.85, 0.92, 0.96, 0.98, *(0.992 + 0.002 * i for i in range(12)))


class Layout(NamedTuple):
    cell: str
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...] | None, ...]  # of all the Weights, one after another
    offsets: tuple[int, ...]  # in words; -1 for what is absent
    size: int
    layers: int  # 0 for a cell
    directions: int

    def header(self) -> Tensor:
        """What a stored tensor must start with to be this layer's."""
        first = [n for shape in self.shapes[:2] for n in shape or ()]
        fields = [VERSION, FORMATS[self.dtype], self.layers, self.directions, *first]
        key = self.cell.encode()  # a user's cell is known by its program's digest
        name = struct.unpack(
            "<4i", key.ljust(16, b"\0") if len(key) <= 16 else sha256(key).digest()[:16]
        )
        return F.pad(torch.tensor([*fields, *name], dtype=torch.int32), (0, LINE - len(fields) - 4))


class FrozenWeights(Weights):
    """Stands for a direction's weights in a call. Its tensors have only the right shapes."""

    words: Tensor
    addresses: list[int]
    format: int


def pack(
    cell: str, weights: Iterable[Weights], dtype: torch.dtype, layers: int, directions: int
) -> tuple[Layout, Tensor]:
    shapes, offsets, size = list[tuple[int, ...] | None](), list[int](), LINE
    parts, blocks = [], {"w_ih": CELLS[cell].gates, "w_hh": CELLS[cell].recurrent_gates}
    for own in weights:
        for slot, tensor in zip(Weights._fields, own, strict=True):
            shapes.append(None if tensor is None else tuple(tensor.shape))
            offsets.append(size if tensor is not None and len(tensor) else -1)
            if tensor is not None and len(tensor):
                values = tensor.detach().float().resolve_neg()
                if slot == "w_ih" and dtype == torch.int8:
                    factors = _input_factors(values)
                    parts.append(F.pad(factors.view(torch.int32), (0, -len(factors) % LINE)))
                    offsets[-1] = size = size + len(parts[-1])
                    values = values / factors
                if values.dim() == 2:
                    values = _panels(values, blocks.get(slot, 1), dtype)
                parts.append(F.pad(values.contiguous().view(torch.int32), (0, -len(values) % LINE)))
                size += len(parts[-1])
    layout = Layout(cell, dtype, tuple(shapes), tuple(offsets), size, layers, directions)
    return layout, torch.cat([layout.header(), *parts])


def stand_ins(layout: Layout, words: Tensor) -> Sequence[Sequence[Weights]]:
    """Return a stack's weights, by layer and then by direction."""
    if (words.dtype, words.shape, words.is_cpu) != (torch.int32, (layout.size,), True):
        raise RuntimeError("a frozen layer runs on the CPU alone, on the tensor that it was given")
    nothing, words, found = torch.tensor(torch.nan, dtype=torch.float32), words.contiguous(), []
    for i in range(0, len(layout.shapes), SLOTS):
        shapes, offsets = layout.shapes[i : i + SLOTS], layout.offsets[i : i + SLOTS]
        own = FrozenWeights(*(shape and nothing.expand(shape) for shape in shapes))  # type: ignore[arg-type]
        own.words, own.format = words, FORMATS[layout.dtype]
        own.addresses = [0 if offset < 0 else words.data_ptr() + 4 * offset for offset in offsets]
        found.append(own)
    directions = layout.directions
    return [found[i : i + directions] for i in range(0, len(found), directions)]


def _input_factors(w_ih: Tensor) -> Tensor:
    """All features of a step share a range, and a trained column tells its feature's size.

    So one whose weights are far from the usual is scaled towards the others.
    """
    sizes = w_ih.double().norm(dim=0)
    ratios = (sizes / sizes[sizes > 0].median()).nan_to_num(1).clamp(1e-12, 1e12)
    return (ratios / ratios.clamp(0.5, 2)).float()


def _panels(matrix: Tensor, gates: int, dtype: torch.dtype) -> Tensor:
    rows = matrix.unflatten(0, (gates, -1))
    rows = F.pad(rows, (0, -rows.shape[2] % (4 // dtype.itemsize), 0, -rows.shape[1] % LINE))
    rows = rows.flatten(0, 1).contiguous()
    if dtype == torch.int8:
        words = torch.cat([_quantised(part) for part in rows.split(max(2**17 // rows.shape[1], 1))])
    else:
        words = rows.to(dtype).view(torch.int32)
    return words.unflatten(0, (-1, LINE)).mT.flatten()


def _quantised(rows: Tensor) -> Tensor:
    """Return each row's words, then its scale and the sum of its integers."""
    largest = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127

    def rounded(scale: Tensor) -> Tensor:
        return (rows / scale).round_().clamp_(-127, 127)

    errors = [
        (rounded(largest * s).mul_(largest * s).sub_(rows) / largest).norm(dim=1) for s in _SCALES
    ]
    scale = largest * rows.new_tensor(_SCALES)[torch.stack(errors).argmin(0)].unsqueeze(1)
    integers = rounded(scale)
    parts = integers.to(torch.int8), scale, integers.sum(1, keepdim=True)
    return torch.cat([part.view(torch.int32) for part in parts], 1)
