// The boundary of the CPU kernels. fastrnn/calls gives each buffer's shape and meaning.
// Every field is eight bytes wide (see binding.h). A null pointer is absent, zero or not wanted.
// No buffer that is written overlaps another.
#pragma once

#include <cstdint>

namespace fastrnn::cpu {

using Index = int64_t;

struct Header {
  Index value_bytes;   // 4 or 8: what every void pointer points to
  Index bfloat16;      // whether the factors of a matrix product may be rounded to it
  Index dot_products;  // whether the processor has them for int8; the module fills this in
  Index threads, steps, batch;
};

// How the matrices and the biases lie. The frozen forms are in formats.h, and have float32 biases.
enum WeightFormat : Index { kAsValues, kHalf, kBfloat, kFrozenFloat, kFrozenBfloat, kFrozenInt8 };

// Rows of dense features; strides count values.
struct Strided {
  const void* data;
  Index outer, inner;
};

// A user's cell has its vectors in gain_c.
struct Weights {
  void *w_ih, *w_hh, *b_ih, *b_hh, *w_hr, *gain_ih, *gain_hh, *gain_c, *bias_c;
};

struct SavedLayout {
  Index h, u, x_hat, r_hat, u_hat, scales, size;
};

struct Recurrence : Header {
  Index cell;  // see program.h
  Index rows, input, hidden, width, directions;
  double zoneout;
  SavedLayout layout;  // all zero if nothing is saved
  Strided x;
  const Index *lengths, *batch_sizes;
  const uint8_t* resets;
  const void* input_mask;
  const uint8_t* zone_mask;
  Weights weights[2];
};

struct RecurrenceForward : Recurrence {
  const void *h0, *c0;
  void *out, *h_n, *c_n, *cells, *saved;
  WeightFormat format;
};

struct RecurrenceBackward : Recurrence {
  Strided d_out;
  const void *saved, *d_h_n, *d_c_n, *d_cells;
  void *d_x, *d_h0, *d_c0;
  Weights d_weights[2];
};

struct Pooling : Header {
  Index dim, units;
  Strided x;
  Index shift_stride;  // 0 if all sequences share one shift
  const Index* lengths;
  const void *weight, *shift, *vector;
};

struct PoolingForward : Pooling {
  void *pooled, *weights, *saved;
};

struct PoolingBackward : Pooling {
  const void *saved, *d_pooled, *d_weights;
  void *d_x, *d_weight, *d_shift, *d_vector;
};

struct Manhattan : Header {
  Index dim, aligned;
  Strided x, y;
  const void *weight, *bias;
};

struct ManhattanForward : Manhattan {
  void* logits;
};

struct ManhattanBackward : Manhattan {
  const void* d_logits;
  void *d_x, *d_y, *d_weight, *d_bias;
};

// `batch` counts the rows of x, and `steps` those of y.
struct AllPairsForward : ManhattanForward {};
struct AllPairsBackward : ManhattanBackward {};

// One instruction set's kernels. They throw std::bad_alloc, and nothing else.
struct Kernels {
  void (*recurrence_forward)(const RecurrenceForward&);
  void (*recurrence_backward)(const RecurrenceBackward&);
  void (*pooling_forward)(const PoolingForward&);
  void (*pooling_backward)(const PoolingBackward&);
  void (*manhattan_forward)(const ManhattanForward&);
  void (*manhattan_backward)(const ManhattanBackward&);
  void (*all_pairs_forward)(const AllPairsForward&);
  void (*all_pairs_backward)(const AllPairsBackward&);
  double (*multiply_adds)(Index threads, Index rounds);  // see peak.h
};

extern const Kernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace fastrnn::cpu
