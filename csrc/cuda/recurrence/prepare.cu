// The launch before each scan: it zeroes counters and operands, packs weights as fragments, and
// stacks the directions' W_ih for one GEMM.

#include <algorithm>

#include "cuda/recurrence/product.h"

namespace fastrnn::cuda {

// A matrix of (spans * extent, depth), cut into slices. `parts` slices in a row share out the depth
// of `units` rows from each span.
struct Matrix {
  const void* values[2];  // by direction
  int64_t start, row_stride, depth_stride;
  int extent, depth, spans, units, parts, slices;
};

// W is the matrices' format: T, or float32 under autocast.
template <class T, class W>
struct Prepare {
  Scan scan;
  Matrix main, second;

  FASTRNN_INLINE void run() const {
    const int64_t first = int64_t(block()) * kThreads + thread();
    const int64_t stride = int64_t(blocks()) * kThreads;
    for (int64_t i = first; i < scan.plan.zeroed / 16; i += stride) {
      reinterpret_cast<Words*>(scan.workspace)[i] = {};
    }
    const int64_t size = scan.stacked ? scan.layer.gates * scan.layer.hidden * scan.layer.input : 0;
    for (int d = 0; d < scan.layer.directions; ++d) {
      const W* from = static_cast<const W*>(scan.layer.weights[d].w_ih);
#pragma unroll 8
      for (int64_t i = first; i < size; i += stride) {
        static_cast<T*>(scan.stacked)[d * size + i] = narrow(from[i]);
      }
    }
    pack(main, scan.plan.main);
    pack(second, scan.plan.second);
  }

  static FASTRNN_INLINE T narrow(W value) {
    T result;
    if constexpr (std::is_same_v<T, W>) {
      result = value;
    } else {
      convert(value, result);
    }
    return result;
  }

  // A warp packs one chunk of one tile at a time.
  FASTRNN_INLINE void pack(const Matrix& matrix, const Product& product) const {
    constexpr int kPerWord = 4 / sizeof(T);
    const unsigned tiles = product.tiles, chunks = product.chunks, lane = thread() % 32;
    const unsigned count = unsigned(scan.layer.directions) * matrix.slices * tiles * chunks;
    auto* packed = reinterpret_cast<Pack<T, 4 * kPerWord>*>(fragments_at(scan, product, 0));
    for (unsigned i = block() * kWarps + thread() / 32; i < count; i += blocks() * kWarps) {
      const int tile = i % tiles, chunk = i / tiles % chunks, owner = i / chunks / tiles;
      const int slice = owner % matrix.slices;
      const W* values = static_cast<const W*>(matrix.values[owner / matrix.slices]) + matrix.start;
      const int k = (slice % matrix.parts * chunks + chunk) * kChunk<T> + lane % 4 * 4 * kPerWord;
      Pack<T, 4 * kPerWord> halves[2] = {};
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const int m = tile * 16 + lower * 8 + lane / 4, span = m / matrix.units;
        const int unit = slice / matrix.parts * matrix.units + m % matrix.units;
        if (span >= matrix.spans || unit >= matrix.extent) continue;
        const W* row = values + (span * matrix.extent + unit) * matrix.row_stride;
#pragma unroll
        for (int e = 0; e < 4 * kPerWord; ++e) {
          if (k + e >= matrix.depth) continue;
          T value = narrow(row[(k + e) * matrix.depth_stride]);
          if constexpr (std::is_same_v<T, float>) {
            if (!scan.layer.exact) value = as_float(round_tf32(value));
          }
          const int word = e / kPerWord;
          halves[word / 2].at[(word % 2 * 2 + lower) * kPerWord + e % kPerWord] = value;
        }
      }
      packed[int64_t(i) * kChunkFragments + lane] = halves[0];
      packed[int64_t(i) * kChunkFragments + 32 + lane] = halves[1];
    }
  }
};

// Rows [first, first + rows) of a row-major weight, or their transpose, as a single slice.
inline Matrix whole(const Layer& layer, const void* Weights::* weight, int64_t first, int rows,
                    int columns, bool transposed) {
  const void *ahead = layer.weights[0].*weight, *reverse = layer.weights[1].*weight;
  return transposed
             ? Matrix{{ahead, reverse},
                      first * columns,
                      1,
                      columns,
                      columns,
                      rows,
                      1,
                      columns,
                      1,
                      1}
             : Matrix{{ahead, reverse}, first * columns, columns, 1, rows, columns, 1, rows, 1, 1};
}

void prepare(const Scan& scan, bool backward) {
  const Layer& layer = scan.layer;
  const Plan& plan = scan.plan;
  const int hidden = layer.hidden, direct = layer.direct_gates * hidden;
  Matrix main = whole(layer, &Weights::w_hh, 0, direct, layer.width, backward);
  if (plan.algorithm != kPhased) {
    main.extent = hidden, main.spans = backward ? 1 : layer.gates;
    main.units = plan.units * plan.parts, main.parts = plan.parts, main.slices = plan.slices;
  }
  const Matrix second = layer.weights[0].w_hr
                            ? whole(layer, &Weights::w_hr, 0, layer.width, hidden, backward)
                            : whole(layer, &Weights::w_hh, direct, hidden, hidden, backward);
  const int64_t warps = layer.directions * main.slices * plan.main.tiles * plan.main.chunks;
  const int64_t copied = scan.stacked ? layer.gates * layer.hidden * layer.input : 0;
  const int64_t wanted = std::max(warps / kWarps, std::max(plan.zeroed / 8, copied) / 8 / kThreads);
  const Launch shape = {std::min<int64_t>(wanted + 1, 4096)};
  with_format(layer.dtype, [&](auto format) {
    using T = decltype(format);
    // Between equal formats it only moves the bits.
    layer.wide_matrices ? launch(scan.queue, shape, Prepare<T, float>{scan, main, second})
                        : launch(scan.queue, shape, Prepare<Half, Half>{scan, main, second});
  });
}

struct Idle {
  FASTRNN_INLINE void run() const {}
};

Limits limits(const Queue& queue, int64_t most) { return limits_of<Idle>(queue, most); }

}  // namespace fastrnn::cuda
