// What Python passes to each kernel; fastrnn/backends/gpu/ gives the shapes. Every field is eight
// bytes wide. A void pointer is to values in the call's dtype, and null for an absent tensor.
#pragma once

#include "cells/cell.h"
#include "cuda/types.h"

namespace fastrnn::cuda {

struct Weights {
  const void *w_ih, *w_hh, *w_hr, *b_ih, *b_hh, *gain_ih, *gain_hh, *gain_c, *bias_c;
};

struct Layer {
  int64_t dtype, exact;                 // exact: float32 may not be rounded to TF32
  int64_t wide_matrices, wide_vectors;  // the matrices, and the biases and gains, are float32
  int64_t cell, gates, direct_gates, norm_split, keeps, cell_state;
  int64_t steps, batch, rows, directions, input, hidden, width;
  struct {
    int64_t h, u, x_hat, r_hat, u_hat, scales, size;
  } saved;
  alignas(8) float zoneout;  // passed as its bits
  const int64_t *lengths, *offsets;
  const uint8_t* resets;
  const void* input_mask;
  const uint8_t* zone_mask;
  Weights weights[2];
};

// A divisor, with 2^40 over it rounded up, so that no time loop divides.
struct Divisor {
  int64_t value, inverse;

  FASTRNN_INLINE uint32_t into(uint32_t n) const { return n * uint64_t(inverse) >> 40; }
};

// One product of weights with a batch tile's operand; fastrnn/backends/gpu/cuda/products.py
// explains it.
struct Product {
  int64_t tiles, chunks;                    // a slice's weights: 16 rows by 64 bytes each
  int64_t tile_share, chunk_share, pieces;  // a warp's piece, and how many there are
  Divisor groups, folds;                    // pieces side by side, and pieces that sum to a result
  int64_t fragments, operand;               // offsets in the workspace
  int64_t operand_chunks;
};

enum Algorithm : int64_t { kBlock, kLinked, kGrid, kStep, kPhased };

struct Plan {
  Algorithm algorithm;
  int64_t plain;   // whether a time loop for an LSTM or a GRU without options runs it
  int64_t vector;  // units that a thread owns
  int64_t tile_rows, batch_tiles;  // sequences that run together, and how many such tiles
  int64_t groups, slices;          // tiles of a direction that run at once, and blocks for each
  int64_t units, parts;            // hidden units of a slice; slices that share out a sum
  int64_t run;                     // units that neighbouring threads own
  Divisor pairs;                   // of words in a row of the operand
  int64_t resident;                // whether shared memory has the weights, or the phases' scratch
  int64_t shared_sums, shared_operand, shared_weights, shared_bytes;  // offsets, and the total
  int64_t zeroed, sums, state, state_size;  // workspace: zeroed bytes, offsets, floats a sequence
  int64_t arrivals, bias_sums;              // more offsets there
  Product main, second;
};

struct Scan {
  Queue queue;
  Layer layer;
  Plan plan;
  char* workspace;  // starts with the barriers' counters
  void* stacked;    // for the directions' W_ih, if that is wanted
};

struct ScanForward : Scan {
  const void *projected, *h0, *c0;
  void *out, *h_n, *c_n, *cells, *saved;
};

struct ScanBackward : Scan {
  const void *saved, *d_out, *d_h_n, *d_c_n, *d_cells;
  void *d_h0, *d_c0, *d_projected, *d_recurrent, *link, *d_new_h;
  float* d_vectors;
  void* d_biases[2][2];  // by direction; only the fused time loops fill them
};

struct DirectStep {
  Queue queue;
  Layer layer;
  const void *x, *h0, *c0;
  void *out, *h_n, *c_n, *saved;
};

struct Pooling {
  Queue queue;
  int64_t dtype, batch, steps, dim, units;
  float* scores;  // (batch, steps), scratch
  const void* x;
  const int64_t* lengths;
};

struct PoolingForward : Pooling {
  const float *shift, *vector;
  void *saved, *pooled, *weights;
};

struct PoolingBackward : Pooling {
  const float* vector;
  const void *saved, *d_pooled, *d_weights;
  void *d_x, *d_hidden;
  float* d_sums;
};

struct Manhattan {
  Queue queue;
  int64_t dtype, batch, steps, dim, wide_weight, wide_bias;
  const void *x, *y, *weight, *bias;
};

struct ManhattanForward : Manhattan {
  void* logits;
};

struct ManhattanBackward : Manhattan {
  const void* d_logits;
  void *d_x, *d_y, *d_weight, *d_bias;
  float* terms;  // (batch, dim), scratch for d_weight
};

Limits limits(const Queue& queue, int64_t most);
void prepare(const Scan& scan, bool backward);  // comes before each scan
void run(const DirectStep& job);
void run(const ScanForward& job);
void run(const ScanBackward& job);
void run(const PoolingForward& job);
void run(const PoolingBackward& job);
void run(const ManhattanForward& job);
void run(const ManhattanBackward& job);

}  // namespace fastrnn::cuda
