"""How warps share out a product of weights and operand; csrc/cuda/recurrence/product.h runs it.

Weights come in tiles of 16 rows, the shared dimension in chunks of 64 bytes, and sequences in bands
of 16. A warp's piece is some tiles by some chunks by one band. Pieces that differ only in their
chunks are folds of one sum.
"""

from typing import NamedTuple

WARPS = 12
THREADS = 32 * WARPS
FRAGMENT_BYTES = 1024  # one chunk of one tile; also one chunk of one band

# Rough figures for one multiprocessor of an H100. None was measured; they only rank the plans.
SHARED_BYTES_PER_CYCLE = 128
L2_BYTES_PER_CYCLE = 40
L2_CYCLES = 500


def count(total: int, each: int) -> int:
    return -(-total // each)


def divisor(value: int) -> tuple[int, int]:
    """The fields of a `Divisor` in csrc/cuda/jobs.h."""
    return value, count(1 << 40, value or 1)


class Product(NamedTuple):
    tiles: int = 0
    chunks: int = 0
    tile_share: int = 0
    chunk_share: int = 0
    folds: int = 0

    @classmethod
    def cut(cls, tiles: int, chunks: int, tile_share: int, folds: int) -> "Product":
        """Cut the chunks into at most that many folds, none of them empty."""
        chunk_share = count(chunks, max(folds, 1))
        return cls(tiles, chunks, tile_share, chunk_share, count(chunks, chunk_share))

    @property
    def weight_bytes(self) -> int:
        return self.tiles * self.chunks * FRAGMENT_BYTES

    def fields(self, rows: int) -> tuple[int, ...]:
        """The start of `Product` in csrc/cuda/jobs.h."""
        groups, folds = count(self.tiles, self.tile_share or 1), self.folds
        return *self[:4], groups * folds * count(rows, 16), *divisor(groups), *divisor(folds)

    def sum_bytes(self, rows: int) -> int:
        return self.folds * rows * (self.tiles * 16 + 4) * 4

    def cycles(self, rows: int, blocks: int, resident: bool, exact: bool) -> float:
        """Estimate the time from that of shared memory, L2 and a warp, which mostly overlap."""
        bands, groups = count(rows, 16), count(self.tiles, self.tile_share)
        tiles = count(self.tiles, 2) * 2 if resident else self.tiles
        weights = tiles * self.chunks * FRAGMENT_BYTES * bands / blocks
        operand = groups * self.chunks * rows * 64 / blocks
        passes = 3 if exact else 1
        per_chunk = max(L2_CYCLES / (1 + resident), self.tile_share * passes * 64)
        rounds = count(groups * self.folds * bands, WARPS * blocks)
        times = (
            (weights * passes + operand) / SHARED_BYTES_PER_CYCLE,
            (operand + weights * (not resident)) / L2_BYTES_PER_CYCLE,
            rounds * (L2_CYCLES + self.chunk_share * per_chunk),
        )
        folding = 2 * self.sum_bytes(rows) / blocks / SHARED_BYTES_PER_CYCLE + 40 * self.folds
        return 0.75 * max(times) + 0.25 * sum(times) + folding


def barrier_cycles(blocks: int) -> int:
    """Estimate a barrier: a fence and two trips to L2, where the blocks' additions take turns."""
    return 0 if blocks == 1 else 4 * L2_CYCLES + 8 * blocks


def cuts(
    tiles: int, chunks: int, rows: int, warps: int, most_folds: int, exact: bool, resident: bool
) -> set[Product]:
    """Return the ways worth comparing: one fold, or enough of them to fill the warps."""
    return {
        Product.cut(tiles, chunks, share, min(folds, most_folds))
        for share in ((2, 4, 6) if resident else (2, 3))[: 3 - exact - (not resident)]
        if share < tiles + 2
        for folds in (1, warps // (count(tiles, share) * count(rows, 16)))
    }
