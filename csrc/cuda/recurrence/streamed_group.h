// A block for each slice of the hidden units, with its weights in shared memory or L2. The operand
// passes through L2, in two buffers that take turns, and the blocks meet at a barrier. In the step
// kernel, the end of the launch stands in for that.
#pragma once

#include "cuda/recurrence/barrier.h"
#include "cuda/recurrence/seat.h"

namespace fastrnn::cuda {

template <class T, int V>
struct StreamedGroup : Seat<V> {
  static constexpr int kVector = V;
  static constexpr bool kHeld = false;
  static constexpr Order kOrder = Order::kByQuarter;
  using Seat<V>::scan, Seat<V>::slice, Seat<V>::direction, Seat<V>::row;

  FASTRNN_INLINE explicit StreamedGroup(const Scan& of) : Seat<V>(of) {
    if (!scan.plan.resident) return;
    const Words* packed = fragments();
    Words* copy = reinterpret_cast<Words*>(shared_memory() + scan.plan.shared_weights);
    const int count = scan.plan.main.tiles * scan.plan.main.chunks * kChunkFragments;
#pragma unroll 8
    for (int i = thread(); i < count; i += kThreads) copy[i] = packed[i];
  }

  FASTRNN_INLINE const Words* fragments() const {
    return fragments_at(scan, scan.plan.main, direction * int(scan.plan.slices) + afresh(slice));
  }

  // Its place in its team, whose size is a power of two.
  FASTRNN_INLINE int part() const { return afresh(slice) & (int(scan.plan.parts) - 1); }

  // Its index among all tiles and directions.
  FASTRNN_INLINE int group() const {
    return afresh(this->tile) * int(scan.layer.directions) + direction;
  }

  // Barrier 0 is the whole group's, and a team's is 1 + its first slice.
  FASTRNN_INLINE Barrier barrier(int index, int members) const {
    return {scan.workspace, group() * (int(scan.plan.slices) + 1) + index,
            scan.plan.algorithm == kGrid ? members : 1};
  }

  FASTRNN_INLINE void arrive() const { barrier(0, scan.plan.slices).arrive(); }
  FASTRNN_INLINE Words* operand(int s) const {
    return operand_at(scan, scan.plan.main, 2 * group() + (s & 1));
  }

  template <int N>
  FASTRNN_INLINE void publish(int s, int, int count, const float (&values)[N][V], bool runs) const {
    if (!runs) return;
#pragma unroll
    for (int g = 0; g < N && g < count; ++g) {
      const int k = g * int(scan.layer.hidden) + afresh(this->unit);
      const int index = operand_index<T, kOrder>(operand_rows(scan.plan), afresh(row), k);
      cuda::publish<T>(scan, operand(s), index, values[g]);
    }
  }

  template <int N>
  FASTRNN_INLINE void gather(Pack<float, V>* totals, int first = 0) const {
    this->template add_folds<N>(this->own_sums() + first * int(scan.plan.units), totals);
  }

  FASTRNN_INLINE void multiply(int s, int round) {
    const Product& product = scan.plan.main;
    const Words* from = operand(s) + part() * int(product.chunks) * operand_rows(scan.plan) * 4;
    cuda::multiply<T, kOrder>(
        scan, product, [&] { return fragments(); }, from, this->sums(), thread() / 32, kWarps,
        [&](int first) { return s < this->longest()[first / 16]; },
        [&] { barrier(0, scan.plan.slices).wait(round); });
    sync_block();
  }

  // Backward, a team of slices shares out the sum over the gates' gradients, so that each reads
  // only a part of them. Each then hands its partial sums to the slices that own those units.
  FASTRNN_INLINE void collect(int round, bool wanted, Pack<float, V>& total) {
    const int parts = scan.plan.parts;
    if (parts == 1) {
      if (wanted) gather<1>(&total);
      return;
    }
    // (groups, receiving slice, sending part, threads, V)
    float* mail = reinterpret_cast<float*>(scan.workspace + scan.plan.sums) +
                  group() * scan.plan.slices * parts * (kThreads * V) + afresh(thread()) * V;
    const int part = this->part();
    // A slice past the last unit wants nothing, but still sends.
    for (int to = 0; to < parts && row < scan.plan.tile_rows; ++to) {
      Pack<float, V> partial = {};
      gather<1>(&partial, to);
      store<float>(mail, ((slice - part + to) * parts + part) * (kThreads * V), partial.at);
    }
    barrier(1 + slice - part, parts).meet(round);
#pragma unroll 4
    for (int from = 0; from < (wanted ? parts : 0); ++from) {
      const float* letter = mail + (slice * parts + from) * (kThreads * V);
      if constexpr (V == 4) {
        const Words words = load_past_l1(reinterpret_cast<const Words*>(letter));
#pragma unroll
        for (int v = 0; v < V; ++v) total.at[v] += as_float(words.at[v]);
      } else {
        total.at[0] += load_past_l1(letter);
      }
    }
  }
};

}  // namespace fastrnn::cuda
