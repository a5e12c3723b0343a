# Triton has no lists, so tuples grow in loops.
# mypy: disable-error-code="assignment"
"""What one program of a scan owns, and its loads and stores. P is the Plan throughout."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fastrnn.backends.gpu.triton.arithmetic import clamp_length, read, when, zeros


class Shared(NamedTuple):
    """What both passes take, apart from the weights. A buffer that is not needed is None."""

    lengths: tensor
    offsets: tensor
    resets: tensor
    input_mask: tensor
    zone_mask: tensor
    counters: tensor  # int64 (tiles, directions), zero: arrivals at a group's barriers
    moments: tensor  # float32 (directions, batch, 2 * (groups + 1), slices): sums for layer norm
    carry: tensor  # float32 (directions, batch, width + c_size): the state between launches


class Tile(NamedTuple):
    d: tensor  # the direction
    group: tensor  # the programs of one batch tile and direction wait for each other
    part: tensor  # which slice of the units
    sequence: tensor  # int64 (sequences, 1)
    state: tensor  # int64 (sequences, 1): its row among (directions, batch)
    inside: tensor  # (sequences, 1): whether it is in the batch
    unit: tensor  # (1, units)
    length: tensor  # (sequences, 1)
    poison: tensor  # (sequences, 1): NaN for a length out of range, else 0
    longest: tensor


@triton.jit
def place(P: constexpr, shared: Shared, steps: tensor, batch: tensor, first: tensor) -> Tile:
    program = tl.program_id(0)
    group = first + program // P.slices
    part = program % P.slices
    d = group % P.directions
    sequence = (group // P.directions).to(tl.int64) * P.sequences
    sequence += tl.arange(0, P.sequences)[:, None]
    inside = sequence < batch
    if shared.lengths is None:
        given = tl.where(inside, steps, 0)
    else:
        given = tl.load(shared.lengths + sequence, inside, 0)
    length, poison = clamp_length(given, steps)
    unit = part * P.units + tl.arange(0, P.units)[None, :]
    state = d.to(tl.int64) * batch + sequence
    return Tile(d, group, part, sequence, state, inside, unit, length, poison, tl.max(length))


@triton.jit
def row_at(tile: Tile, shared: Shared, t: tensor, batch: tensor) -> tensor:
    if shared.offsets is None:
        start = tl.cast(t, tl.int64) * batch
    else:
        start = tl.load(shared.offsets + t, t < tile.longest, 0)
    return start + tile.sequence


@triton.jit
def present(tile: Tile, shared: Shared, live: tensor) -> tensor:
    """Which sequences have a row at this step: packed input has none for padding."""
    if shared.offsets is None:
        live = tile.inside
    return live


@triton.jit
def reset_at(tile: Tile, shared: Shared, t: tensor, batch: tensor) -> tensor:
    at = t + tile.d  # in reverse, the cut after step t is marked on step t + 1
    return tl.load(shared.resets + row_at(tile, shared, at, batch), at < tile.length, 0) != 0


@triton.jit
def load(tile: Tile, rows: tensor, mask: tensor, SIZE: constexpr, BLOCKS: constexpr) -> tl.tuple:
    """Read this program's units from each block of rows of (BLOCKS, SIZE)."""
    values = ()
    for i in tl.static_range(BLOCKS):
        values += (read(rows + i * SIZE + tile.unit, mask & (tile.unit < SIZE)),)
    return values


@triton.jit
def store(tile: Tile, rows: tensor, mask: tensor, SIZE: constexpr, values: tl.tuple) -> None:
    for i in tl.static_range(len(values)):
        tl.store(rows + i * SIZE + tile.unit, values[i], mask & (tile.unit < SIZE))


@triton.jit
def load_states(
    P: constexpr, tile: Tile, states: tensor, SIZE: constexpr, BLOCKS: constexpr
) -> tl.tuple:
    """Read from (directions, batch, BLOCKS, SIZE), or from None for zeros."""
    if states is None:
        values = repeated(zeros(P.sequences, P.units), BLOCKS)
    else:
        values = load(tile, states + tile.state * (BLOCKS * SIZE), tile.inside, SIZE, BLOCKS)
    return values


@triton.jit
def store_states(tile: Tile, states: tensor, SIZE: constexpr, values: tl.tuple) -> None:
    if states is not None:
        store(tile, states + tile.state * (len(values) * SIZE), tile.inside, SIZE, values)


@triton.jit
def store_step(
    P: constexpr,
    tile: Tile,
    buffer: tensor,
    row: tensor,
    mask: tensor,
    SIZE: constexpr,
    values: tl.tuple,
) -> None:
    """Write to (rows, directions, len(values), SIZE), unless that is None."""
    if buffer is not None:
        rows = buffer + (row * P.directions + tile.d) * (len(values) * SIZE)
        store(tile, rows, mask, SIZE, values)


@triton.jit
def resume(P: constexpr, tile: Tile, shared: Shared, h: tensor, c: tl.tuple, i: tensor) -> tl.tuple:
    """Replace the first state by the one that the previous step's launch left."""
    if shared.carry is not None:
        rows, mask = (
            shared.carry + tile.state * (P.width + P.hidden * len(c)),
            when(i > 0, tile.inside),
        )
        h = tl.where(mask, load(tile, rows, mask, P.width, 1)[0], h)
        c = select(mask, load(tile, rows + P.width, mask, P.hidden, len(c)), c)
    return h, c


@triton.jit
def suspend(
    P: constexpr, tile: Tile, shared: Shared, h: tensor, c: tl.tuple, final: tensor
) -> None:
    if shared.carry is not None:
        tl.debug_barrier()  # every thread has read the old state
        rows = shared.carry + tile.state * (P.width + P.hidden * len(c))
        store(tile, rows, when(final, tile.inside), P.width, (h,))
        store(tile, rows + P.width, when(final, tile.inside), P.hidden, c)


@triton.jit
def pick(tile: Tile, ahead: tensor, reverse: tensor) -> tensor:
    return tl.where(tile.d == 0, ahead, reverse)


@triton.jit
def vector(P: constexpr, tile: Tile, ahead: tensor, reverse: tensor, BLOCKS: constexpr) -> tl.tuple:
    """Read this direction's bias or gain as tiles of (1, units); zeros if there is none."""
    values = ()
    for i in tl.static_range(BLOCKS):
        if ahead is None:
            value = zeros(1, P.units)
        else:
            pointers = pick(tile, ahead, reverse) + i * P.hidden + tile.unit
            value = read(pointers, tile.unit < P.hidden)
        values += (value,)
    return values


@triton.jit
def old_shares(
    P: constexpr,
    tile: Tile,
    shared: Shared,
    row: tensor,
    live: tensor,
    zoneout: tensor,
) -> tl.tuple:
    """Return the shares of h and c that keep their old value. `row` counts both directions."""
    of_h, of_c = zoneout, repeated(zoneout, P.cell.extra_states)
    if shared.zone_mask is not None:
        rows = shared.zone_mask + row * (P.width + P.hidden * P.cell.extra_states)
        of_h = load(tile, rows, live, P.width, 1)[0]
        of_c = load(tile, rows + P.width, live, P.hidden, P.cell.extra_states)
    return of_h, of_c


@triton.jit
def where(mask: tensor, values: tl.tuple) -> tl.tuple:
    kept = ()
    for i in tl.static_range(len(values)):
        kept += (tl.where(mask, values[i], 0.0),)
    return kept


@triton.jit
def select(mask: tensor, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    chosen = ()
    for i in tl.static_range(len(a)):
        chosen += (tl.where(mask, a[i], b[i]),)
    return chosen


@triton.jit
def repeated(value: tensor, COUNT: constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def mix(shares: tl.tuple, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Take those shares of a, and the rest of b."""
    mixed = ()
    for i in tl.static_range(len(a)):
        mixed += (shares[i] * a[i] + (1 - shares[i]) * b[i],)
    return mixed


@triton.jit
def add(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Add the first len(a) pairs."""
    sums = ()
    for i in tl.static_range(len(a)):
        sums += (a[i] + b[i],)
    return sums


@triton.jit
def multiply(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    products = ()
    for i in tl.static_range(len(a)):
        products += (a[i] * b[i],)
    return products
