"""Lays a scan out on a card: which block owns what, and where each buffer lies.

The batch is cut into tiles. One tile in one direction is run by a group of blocks, each of which
has a slice of the hidden units. The fields match `Plan` in csrc/cuda/jobs.h.
"""

from collections.abc import Iterator
from enum import IntEnum
from itertools import accumulate, product
from typing import NamedTuple

from fastrnn.backends.gpu.cuda.products import (
    FRAGMENT_BYTES,
    L2_BYTES_PER_CYCLE,
    L2_CYCLES,
    THREADS,
    WARPS,
    Product,
    barrier_cycles,
    count,
    cuts,
    divisor,
)
from fastrnn.cells.registry import Cell

_COUNTER_BYTES = 128
_HEADER_BYTES = 128  # of shared memory, before the biases
_HELD_ROWS = 8
_MOST_ROWS = 256


class Algorithm(IntEnum):
    """In order of preference. docs/cuda.md describes them."""

    BLOCK = 0
    LINKED = 1
    GRID = 2
    STEP = 3
    PHASED = 4

    def held(self, backward: bool) -> tuple[int, int]:
        """The tiles and chunks that a warp keeps in registers; see launches.h."""
        if self > Algorithm.LINKED:
            return 0, 0
        return (2, 6) if backward and self == Algorithm.LINKED else (3, 4)


class Limits(NamedTuple):
    blocks: int  # that can wait for each other
    shared_bytes: int  # for each


class Shape(NamedTuple):
    cell: Cell
    hidden: int
    width: int
    batch: int
    directions: int
    itemsize: int
    exact: bool
    projected: bool
    layer_norm: bool
    one_step: bool
    plain: bool = False  # an LSTM or a GRU without options

    def chunks(self, depth: int) -> int:
        return count(depth * self.itemsize, 64)

    @property
    def scratch(self) -> int:
        """The floats that the phased algorithm needs for a sequence."""
        return self.width + (2 + 2 * self.cell.gates + self.cell.keeps) * self.hidden


class Split(NamedTuple):
    """One way to share out the work."""

    cycles: float  # an estimate for one step, which only ranks the ways
    rows: int  # sequences in a tile
    groups: int  # tiles of one direction that have a group at once
    slices: int
    resident: bool  # whether shared memory has the weights, or the phases' scratch
    main: Product  # with W_hh
    units: int = 0  # in a slice
    vector: int = 1  # units of a thread
    parts: int = 1  # slices that share out the backward sum
    second: Product = Product()  # with the link's block of W_hh, or with W_hr


class Plan(NamedTuple):
    split: Split
    fields: tuple[int, ...]
    shared_bytes: int
    workspace: int  # bytes


def make_plan(algorithm: Algorithm, shape: Shape, card: Limits, backward: bool) -> Plan | str:
    """Return the plan that should be fastest, or why there is none."""
    cell = shape.cell
    if algorithm != Algorithm.PHASED and (
        shape.projected or shape.layer_norm or cell.direct_gates < cell.gates
    ):
        return "it has one phase a step, and a projection, a norm or Cho's GRU needs more"
    if algorithm <= Algorithm.LINKED and shape.exact:
        return "it has no registers to spare for float32 without TF32"
    if algorithm == Algorithm.LINKED and (not shape.plain or shape.hidden % 4):
        return "it takes an LSTM or a GRU without options, whose hidden size is a multiple of 4"
    best = min(splits(algorithm, shape, card, backward), default=None)
    if best is None:
        return (
            f"a hidden size of {shape.hidden} at batch {shape.batch} does not fit it on this card"
        )
    return lay_out(algorithm, shape, best, backward)


def splits(algorithm: Algorithm, shape: Shape, card: Limits, backward: bool) -> Iterator[Split]:
    """Yield every way to run the algorithm that fits the card."""
    if algorithm == Algorithm.BLOCK:
        ways = _block(shape, card, backward)
    elif algorithm == Algorithm.LINKED:
        ways = _linked(shape, card, backward)
    elif algorithm == Algorithm.PHASED:
        ways = _phased(shape, card, backward)
    else:
        ways = _grid(shape, card, backward, persistent=algorithm == Algorithm.GRID)
    return (w for w in ways if _shared(algorithm, shape, w, backward)[-1] <= card.shared_bytes)


def _fused_size(shape: Shape, units: int, parts: int, backward: bool) -> tuple[int, int]:
    """Return the tiles and chunks of a slice's weights."""
    gates = shape.cell.gates
    if backward:
        return count(parts * units, 16), count(shape.chunks(gates * shape.hidden), parts)
    return count(gates * units, 16), shape.chunks(shape.hidden)


def _held_product(algorithm: Algorithm, shape: Shape, units: int, backward: bool) -> Product | None:
    """Give each warp one piece, if that can be done."""
    (tiles, chunks), held = _fused_size(shape, units, 1, backward), algorithm.held(backward)
    folds = min(WARPS // count(tiles, held[0]), count(chunks, held[1]))
    return Product.cut(tiles, chunks, held[0], folds) if folds else None


def _block(shape: Shape, card: Limits, backward: bool) -> Iterator[Split]:
    # The product takes as long for one sequence as for eight, and the cell does not.
    spread = count(shape.batch * shape.directions, card.blocks)
    rows = min(_HELD_ROWS, THREADS // shape.hidden, spread)
    if rows and (main := _held_product(Algorithm.BLOCK, shape, shape.hidden, backward)):
        yield Split(0, rows, count(shape.batch, rows), 1, False, main, units=shape.hidden)


def _linked(shape: Shape, card: Limits, backward: bool) -> Iterator[Split]:
    """Every block reads its tile's whole operand, so it pays to have few sequences in a tile."""
    for units in range(8, min(shape.hidden, THREADS + 1), 8):  # whole sectors
        slices = count(shape.hidden, units)
        at_once = card.blocks // (slices * shape.directions)
        rows = count(shape.batch, at_once or 1)
        main = _held_product(Algorithm.LINKED, shape, units, backward)
        if main and at_once and rows <= min(_HELD_ROWS, THREADS // units):
            spare = max(main.chunk_share - Algorithm.LINKED.held(backward)[1], 0)
            mail = main.chunks * rows * 128 / L2_BYTES_PER_CYCLE
            cycles = mail + main.tile_share * (30 * main.chunk_share + 70 * spare) + 10 * main.folds
            yield Split(cycles, rows, count(shape.batch, rows), slices, False, main, units)


def _run(shape: Shape, rows: int, units: int, vector: int) -> int:
    """Return the units in half a sector of a streamed operand, or 0 if threads cannot fill it."""
    run = 16 // shape.itemsize
    fits = count(rows, 2) * 2 * units <= THREADS * vector
    return run if fits and units % run == 0 and shape.hidden % run == 0 else 0


def _slicings(hidden: int, card: Limits) -> Iterator[tuple[int, int]]:
    """Yield the units of a slice and of a thread."""
    for vector in (1, 4) if hidden % 4 == 0 else (1,):
        sizes = {count(hidden, n * vector) * vector for n in range(1, card.blocks + 1)}
        sizes |= {min(hidden, count(size, 8) * 8) for size in (*sizes, 16, 32)}
        for units in sizes:
            if units <= THREADS * vector:
                yield units, vector


def _grid(shape: Shape, card: Limits, backward: bool, persistent: bool) -> Iterator[Split]:
    teams = (1, 2, 4) if backward and persistent else (1,)
    for (units, vector), parts in product(_slicings(shape.hidden, card), teams):
        slices = count(shape.hidden, units * parts) * parts
        blocks = slices * shape.directions
        if persistent and slices > 1 and blocks > card.blocks:
            continue
        at_once = max(card.blocks // blocks, 1)
        least = count(shape.batch, at_once * min(THREADS * vector // units, _MOST_ROWS))
        size = _fused_size(shape, units, parts, backward)
        # One more round over the batch can shrink the tile enough to let the weights in.
        for rows in {count(shape.batch, at_once * n) for n in (least, least + 1)}:
            tiles = count(shape.batch, rows)
            groups = min(at_once, tiles) if persistent else tiles
            rounds = count(tiles, at_once) * count(blocks, card.blocks)
            rest = barrier_cycles(slices) + barrier_cycles(parts) + rows * units + 100 * vector
            rest += 0 if _run(shape, rows, units, vector) else L2_CYCLES  # partial sectors
            fits = size[0] * size[1] * FRAGMENT_BYTES < card.shared_bytes
            for resident in {False, fits and persistent and not shape.one_step}:
                for main in cuts(*size, rows, WARPS, 6, shape.exact, resident):
                    cycles = rounds * (rest + main.cycles(rows, 1, resident, shape.exact))
                    yield Split(cycles, rows, groups, slices, resident, main, units, vector, parts)


def _phased(shape: Shape, card: Limits, backward: bool) -> Iterator[Split]:
    cell, hidden = shape.cell, shape.hidden
    matrices = [(cell.direct_gates * hidden, shape.width)]
    if shape.projected or cell.direct_gates < cell.gates:
        matrices.append((shape.width, hidden))
    if backward:
        matrices = [(columns, rows) for rows, columns in matrices]
    row_cycles = L2_CYCLES * (12 if shape.layer_norm else 6) * count(hidden, THREADS)
    most_tiles = max(card.blocks // shape.directions, 1)
    for rows in {min(count(shape.batch, n), _MOST_ROWS) for n in range(1, most_tiles + 1)}:
        tiles = count(shape.batch, rows)
        groups = tiles * shape.directions
        for slices in {1, max(card.blocks // groups, 1)}:
            cycles, chosen = 0.0, [Product(), Product()]
            for i, (outputs, depth) in enumerate(matrices):
                size = count(outputs, 16), shape.chunks(depth)
                ways = cuts(*size, rows, WARPS * slices, 4, shape.exact, False)
                cost, chosen[i] = min((w.cycles(rows, slices, False, shape.exact), w) for w in ways)
                cycles += cost + 2 * barrier_cycles(slices)
            for resident in (False, True):
                step = cycles + count(rows, slices) * row_cycles * (1 if resident else 2)
                total = step * count(groups, card.blocks)
                yield Split(total, rows, tiles, slices, resident, chosen[0], second=chosen[1])


def _offsets(*sizes: int) -> list[int]:
    """Return where each of these buffers ends, when they follow each other on 128-byte lines."""
    return list(accumulate(count(size, 128) * 128 for size in sizes))


def _shared(algorithm: Algorithm, shape: Shape, split: Split, backward: bool) -> list[int]:
    """Return where the sums, the operand and the weights start in shared memory, and its size."""
    main = split.main
    if algorithm == Algorithm.PHASED:
        scratch = count(split.rows, split.slices) * shape.scratch * 4
        return _offsets(_HEADER_BYTES, scratch * split.resident, 0, 0)
    operand, weights = 0, (main.weight_bytes + FRAGMENT_BYTES) * split.resident
    tiles, chunks = algorithm.held(backward)
    if tiles:
        operand = (main.chunks | 1) * split.rows * 64
        weights = WARPS * tiles * max(main.chunk_share - chunks, 0) * FRAGMENT_BYTES
    biases = 2 * shape.cell.gates * split.units * 4
    return _offsets(_HEADER_BYTES + biases, main.sum_bytes(split.rows), operand, weights)


def lay_out(algorithm: Algorithm, shape: Shape, split: Split, backward: bool) -> Plan:
    main, second, rows = split.main, split.second, split.rows
    tiles = count(shape.batch, rows)
    groups, operand_chunks = tiles * shape.directions, main.chunks * split.parts
    per_chunk = groups * count(rows, 16) * FRAGMENT_BYTES
    if algorithm == Algorithm.PHASED:
        counters, buffers, slices = groups, 1, 1
        sums = groups * max(main.sum_bytes(rows), second.sum_bytes(rows))
        state = shape.scratch
    else:
        counters, slices = groups * (split.slices + 1) * (algorithm == Algorithm.GRID), split.slices
        buffers = 0 if algorithm == Algorithm.BLOCK else 2
        per_chunk = groups * rows * 128 if algorithm == Algorithm.LINKED else per_chunk
        sums = groups * slices * split.parts * THREADS * split.vector * 4 * (split.parts > 1)
        state = 2 * shape.hidden * (algorithm == Algorithm.STEP)
    gate_rows, summing = shape.cell.gates * shape.hidden, backward and algorithm != Algorithm.PHASED
    arrivals, operand, second_operand, zeroed, second_fragments, *later, size = _offsets(
        counters * _COUNTER_BYTES,
        shape.directions * slices * 4 * summing,
        buffers * operand_chunks * per_chunk,
        second.chunks * per_chunk,
        shape.directions * slices * main.weight_bytes,
        shape.directions * second.weight_bytes + FRAGMENT_BYTES,  # tiles are read in pairs
        sums,
        shape.directions * shape.batch * state * 4 * (not split.resident),
        groups * (1 if shape.cell.additive else 2) * gate_rows * 4 * summing,
    )
    sums_at, state_at, bias_sums = later
    held = algorithm <= Algorithm.LINKED
    run = (not held and _run(shape, rows, split.units, split.vector)) or split.units
    depth = (gate_rows if backward else shape.hidden) * shape.itemsize
    shared = _shared(algorithm, shape, split, backward)
    fields = (
        *(
            int(algorithm),
            held and shape.plain,
            split.vector,
            rows,
            tiles,
            split.groups,
            split.slices,
        ),
        *(split.units, split.parts, run, *divisor(depth // 8), split.resident, *shared),
        *(zeroed, sums_at, state_at, state, arrivals, bias_sums),
        *(*main.fields(rows), zeroed, operand, operand_chunks),
        *(*second.fields(rows), second_fragments, second_operand, second.chunks),
    )
    return Plan(split, fields, shared[-1], size)
