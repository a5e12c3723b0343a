// sums = weights x operand, on tensor cores. The weights are the 16-row side of each instruction
// and the sequences the 8-row side, so that a small batch wastes little.
//
// The shared dimension comes in chunks of 16 words. Lane (g, t) takes words 4t to 4t + 3 of
// sequence g in one load, and spends two of them on each of the chunk's two instructions. That
// permutes the dimension, and the weights are packed in the same order.
//
//   fragments  Words (chunks, tiles, 2, 32 lanes), and room for one more tile to be read
//   operand    T     (chunks, rows, 64 bytes); rows is the batch tile, rounded up to 16
//   sums       float (folds, batch tile, sums_stride); the reader adds the folds
#pragma once

#include "cuda/jobs.h"
#include "cuda/values.h"

namespace fastrnn::cuda {

template <class T>
constexpr int kChunk = 64 / sizeof(T);
constexpr int kChunkFragments = 2 * 32;

FASTRNN_INLINE int operand_rows(const Plan& plan) { return (int(plan.tile_rows) + 15) & ~15; }

// The extra 4 spread a warp's stores over all banks.
FASTRNN_INLINE int sums_stride(const Product& product) { return int(product.tiles) * 16 + 4; }

template <class T>
FASTRNN_INLINE int operand_index(const Plan& plan, int row, unsigned k) {
  return (k / kChunk<T> * operand_rows(plan) + row) * kChunk<T> + k % kChunk<T>;
}

// The `index`th operand of a product in the workspace.
FASTRNN_INLINE Words* operand_at(const Scan& scan, const Product& product, int64_t index) {
  return reinterpret_cast<Words*>(scan.workspace + product.operand) +
         index * product.operand_chunks * operand_rows(scan.plan) * 4;
}

FASTRNN_INLINE Words* fragments_at(const Scan& scan, const Product& product, int64_t slice) {
  return reinterpret_cast<Words*>(scan.workspace + product.fragments) +
         slice * product.tiles * product.chunks * kChunkFragments;
}

// Exact float32 splits each factor into two TF32 values and takes the three products that matter.
// They are added to the sum outside the tensor core, whose own additions truncate.
template <class T, bool Exact>
FASTRNN_INLINE void accumulate(float (&sum)[4], Words a, uint32_t b0, uint32_t b1) {
  if constexpr (Exact) {
    const auto high = [](uint32_t x) { return x & 0xffffe000u; };
    const auto low = [&](uint32_t x) { return as_bits(as_float(x) - as_float(high(x))) + 0x1000; };
    const Words a_high = {{high(a.at[0]), high(a.at[1]), high(a.at[2]), high(a.at[3])}};
    const Words a_low = {{low(a.at[0]), low(a.at[1]), low(a.at[2]), low(a.at[3])}};
    float part[4] = {};
    mma(T{}, part, a_low, high(b0), high(b1));
    mma(T{}, part, a_high, low(b0), low(b1));
    mma(T{}, part, a_high, high(b0), high(b1));
#pragma unroll
    for (int i = 0; i < 4; ++i) sum[i] += part[i];
  } else {
    mma(T{}, sum, a, b0, b1);
  }
}

// Writes V values of a sequence's operand, from position k.
template <class T, int V>
FASTRNN_INLINE void publish(const Scan& scan, void* operand, int row, int k,
                            const float (&values)[V]) {
  const bool rounds = std::is_same_v<T, float> && !scan.layer.exact;
  float rounded[V];
#pragma unroll
  for (int v = 0; v < V; ++v) rounded[v] = rounds ? as_float(round_tf32(values[v])) : values[v];
  store<T>(operand, operand_index<T>(scan.plan, row, k), rounded);
}

// A warp's piece of a product: some tiles, over some chunks, for 16 sequences.
struct Piece {
  int tile, tiles, chunk, chunks, fold, row;

  static FASTRNN_INLINE int tile_groups(const Product& product) {
    return unsigned(product.tiles + product.tile_share - 1) / unsigned(product.tile_share);
  }

  // With an index past the last piece, `row` is past the batch tile.
  FASTRNN_INLINE Piece(const Product& product, unsigned index) {
    const unsigned groups = tile_groups(product), folds = product.folds;
    tile = index % groups * int(product.tile_share);
    fold = index / groups % folds;
    row = index / groups / folds * 16;
    chunk = fold * int(product.chunk_share);
    tiles = lesser<int>(product.tile_share, int(product.tiles) - tile);
    chunks = lesser<int>(product.chunk_share, int(product.chunks) - chunk);
  }

  // Stores the result for the piece's tile m and its sequences from 8n.
  FASTRNN_INLINE void store(const Product& product, int rows, float* sums, int m, int n,
                            const float (&sum)[4]) const {
    const int lane = afresh(thread()) % 32, first = row + 8 * n + lane % 4 * 2;
    const int stride = sums_stride(product);
    float* to = sums + (fold * rows + first) * stride + (tile + m) * 16 + lane / 4;
    if (first < rows) to[0] = sum[0], to[8] = sum[2];
    if (first + 1 < rows) to[stride] = sum[1], to[stride + 8] = sum[3];
  }
};

// The operand goes from L2 straight to registers, several chunks ahead of its use.
template <class T, bool Exact>
FASTRNN_INLINE void multiply_piece(const Plan& plan, const Product& product, const Piece& piece,
                                   const Words* fragments, const Words* operand, float* sums) {
  // As many as registers allow: tiles in a piece, tiles loaded at once, and chunks in flight.
  constexpr int kPieceTiles = Exact ? 4 : 6, kTogether = Exact ? 1 : 2;
  constexpr int kAhead = sizeof(T) == 4 ? 2 : 3;
  const int lane = afresh(thread()) % 32, chunk_stride = operand_rows(plan) * 4;
  const int fragment_stride = int(product.tiles) * kChunkFragments;
  fragments += int64_t(piece.chunk) * fragment_stride + piece.tile * kChunkFragments + lane;
  operand += piece.chunk * chunk_stride + piece.row * 4 + lane;
  const int rows_left = int(plan.tile_rows) - piece.row - lane / 4;
  float sum[kPieceTiles][2][4] = {};
  Words b[kAhead][2] = {};
  const auto fetch = [&](Words(&to)[2], int chunk) {
    if (chunk >= piece.chunks) return;
    if (rows_left > 0) to[0] = load_past_l1(operand);
    if (rows_left > 8) to[1] = load_past_l1(operand + 32);
    operand += chunk_stride;
  };
#pragma unroll
  for (int i = 0; i < kAhead; ++i) fetch(b[i], i);
#pragma unroll 1
  for (int first = 0; first < piece.chunks; first += kAhead) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i >= piece.chunks) break;
#pragma unroll
      for (int m = 0; m < kPieceTiles; m += kTogether) {
        if (m >= piece.tiles) break;
        Words a[kTogether][2];
#pragma unroll
        for (int j = 0; j < 2 * kTogether; ++j) a[j / 2][j % 2] = fragments[(2 * m + j) * 32];
#pragma unroll
        for (int j = 0; j < 4 * kTogether; ++j) {
          const int half = j / 2 / kTogether, tile = j / 2 % kTogether, n = j % 2;
          accumulate<T, Exact>(sum[m + tile][n], a[tile][half], b[i][n].at[2 * half],
                               b[i][n].at[2 * half + 1]);
        }
      }
      fetch(b[i], first + i + kAhead);
      fragments += fragment_stride;
    }
  }
#pragma unroll
  for (int m = 0; m < kPieceTiles; ++m) {
    if (m >= piece.tiles) break;
    piece.store(product, plan.tile_rows, sums, m, 0, sum[m][0]);
    piece.store(product, plan.tile_rows, sums, m, 1, sum[m][1]);
  }
}

// Runs every `stride`th piece from `first`, except where live(row) says that 16 rows are padding.
template <class T, class Live>
FASTRNN_INLINE void multiply(const Scan& scan, const Product& product, const Words* fragments,
                             const Words* operand, float* sums, int first, int stride, Live live) {
  constexpr bool kWide = std::is_same_v<T, float>;
  const int pieces =
      Piece::tile_groups(product) * int(product.folds) * operand_rows(scan.plan) / 16;
  for (int index = first; index < pieces; index += stride) {
    const Piece piece(product, afresh(index));
    if (!live(piece.row)) continue;
    if (kWide && scan.layer.exact) {
      multiply_piece<T, kWide>(scan.plan, product, piece, fragments, operand, sums);
    } else {
      multiply_piece<T, false>(scan.plan, product, piece, fragments, operand, sums);
    }
  }
}

}  // namespace fastrnn::cuda
