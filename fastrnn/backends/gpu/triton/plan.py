"""What a scan is compiled for: the layer's sizes and the tiling, but not the steps or the batch."""

import hashlib
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from fastrnn.backends.gpu.recurrence import vector_sizes
from fastrnn.backends.gpu.triton.cells import arithmetic
from fastrnn.backends.gpu.triton.launch import block, cdiv
from fastrnn.calls import Problem
from fastrnn.calls.recurrence import SavedLayout, saved_layout
from fastrnn.cells.registry import CELLS


class Tiling(NamedTuple):
    """A program owns `units` hidden units of `sequences` sequences, in one direction."""

    sequences: int
    units: int
    warps: int
    chunk: int  # how much of a product's inner dimension one dot takes, if the units are split
    hold: bool  # whether the weights are loaded once, before the time loop
    stepwise: bool  # whether the end of a launch stands in for each barrier


@dataclass(frozen=True)
class Matrix:
    """A weight as the right side of a product: (depth, outs, columns), cut into chunks of depth."""

    first: int  # the offset of its first element
    depth: int
    depth_stride: int
    outs: int
    columns: int
    column_stride: int
    pitch: int  # the depth of one chunk
    chunks: int


@dataclass(frozen=True)
class Sums:
    """Where each starts in a row of d_vectors."""

    b_ih: int
    b_hh: int
    gain_ih: int
    gain_hh: int
    gain_c: int
    bias_c: int
    size: int


def units_stand_alone(layer: Problem) -> bool:
    return not (
        CELLS[layer.cell].recurrent_gates or layer.projected or "layer_norm" in layer.options
    )


class Plan:
    """The kernels' one compile-time argument."""

    spins = 1 << 24  # reads of a barrier's counter before giving up: several seconds

    def __init__(self, layer: Problem, tiling: Tiling, backward: bool) -> None:
        cell, hidden, width = CELLS[layer.cell], layer.hidden, layer.width
        self.hidden, self.width, self.directions = hidden, width, layer.directions
        self.projected, self.layer_norm = layer.projected, "layer_norm" in layer.options
        self.zoneout = any(option.startswith("zoneout") for option in layer.options)
        self.saved = SavedLayout(*saved_layout(cell, hidden, width, self.layer_norm))
        self.precision = "tf32" if layer.tf32 else "ieee"  # of a float32 dot
        self.sequences, self.units, self.warps, self.chunk, self.hold, self.stepwise = tiling
        self.cell, self.arithmetic = cell, arithmetic(layer.cell)
        self.gate_rows, self.direct_rows = cell.gates * hidden, cell.direct_gates * hidden
        self.recurrent_rows = cell.recurrent_gates * hidden
        self.sums = Sums(0, *accumulate(vector_sizes(cell, hidden, self.layer_norm)))
        self.link_gemm = cell.direct_gates < cell.recurrent_gates
        self.link_norm = self.layer_norm and (self.link_gemm or cell.norms_state)
        self.link_hat = self.saved.r_hat + self.direct_rows if self.link_gemm else self.saved.u_hat
        self.slices = cdiv(max(hidden, width), tiling.units)
        self.slice_block = block(self.slices, 1)
        # Whether no values pass through memory.
        self.whole = (self.slices == 1 and tiling.hold) or units_stand_alone(layer)
        self.cooperative = not self.whole and not tiling.stepwise
        if self.whole:
            self.chunk = tiling.units
        # Only a whole program reads nothing that was written in the loop, and so may read ahead.
        self.stages = 2 if self.whole else 1
        # Norms in a step: x's groups and those of r's direct gates, and then the link's.
        self.groups = sum((n > 0) + (n > cell.norm_split) for n in (cell.gates, cell.direct_gates))
        exchanges = self.layer_norm + self.link_gemm + self.link_norm + layer.projected
        self.passes = 1 + exchanges + backward

        def matrix(first: int, blocks: int, rows: int, columns: int) -> Matrix:
            """For a row-major weight of (blocks * rows, columns)."""
            pitch = (rows if backward else columns) if self.whole else self.chunk
            if backward:
                depth = blocks * rows
                return Matrix(first, depth, columns, 1, columns, 1, pitch, cdiv(depth, pitch))
            return Matrix(first, columns, 1, blocks, rows, columns, pitch, cdiv(columns, pitch))

        self.direct = matrix(0, cell.direct_gates, hidden, width)
        self.link = matrix(self.direct_rows * width, 1, hidden, width)
        self.projection = matrix(0, 1, width, hidden)
        # Triton's disk cache knows a plan by its repr, which must change with the cell's source.
        sources = [getattr(function, "cache_key", "") for function in self.arithmetic]
        facts = [value for name, value in vars(self).items() if name not in ("cell", "arithmetic")]
        text = repr((facts, cell[2:], sources, self.spins))
        self._name = f"plan_{hashlib.sha256(text.encode()).hexdigest()[:24]}"

    def __repr__(self) -> str:
        return self._name
