// What the two passes of the phased kernel share. It serves every option at every size: a step is
// a list of phases with a barrier after each. In a product, all warps of the group share out the
// weights, which stay in the caches. In a row phase a block takes whole sequences, so a layer norm
// is a sum within the block; unit i of any vector belongs to thread i % kThreads throughout.
#pragma once

#include "cuda/recurrence/barrier.h"
#include "cuda/recurrence/product.h"
#include "cuda/recurrence/sequence.h"

namespace fastrnn::cuda {

template <class Visit>
FASTRNN_INLINE void each_unit(int count, Visit visit) {
#pragma unroll 1
  for (int i = thread(); i < count; i += kThreads) visit(i);
}

// The same over gates [first, last) of a (gates, hidden) vector.
template <class Visit>
FASTRNN_INLINE void each_gate(int first, int last, int hidden, Visit visit) {
#pragma unroll 1
  for (int g = first; g < last; ++g) each_unit(hidden, [&](int i) { visit(g * hidden + i); });
}

// One sequence at one step.
struct Visitor : Sequence {
  int slot;  // its row in the tile
  // float32 scratch, in shared memory if it fits:
  // h (width), c (hidden), u (hidden), and x and r (gates, hidden), then `keep`
  float* h;

  FASTRNN_INLINE float* c() const { return h + layer.width; }
  FASTRNN_INLINE float* u() const { return c() + layer.hidden; }
  FASTRNN_INLINE float* x() const { return u() + layer.hidden; }
  FASTRNN_INLINE float* r() const { return x() + layer.gates * layer.hidden; }
  FASTRNN_INLINE float* keep() const { return r() + layer.gates * layer.hidden; }
  FASTRNN_INLINE const Weights& weights() const { return layer.weights[direction]; }

  template <class T>
  FASTRNN_INLINE float mask(int i) const {
    return layer.input_mask ? get<T>(layer.input_mask, state() * layer.width + i) : 1;
  }

  FASTRNN_INLINE float share(int at, int i) const {
    return old_share(layer, layer.zone_mask ? layer.zone_mask[zones(at) + i] : 0);
  }
};

template <class T>
struct Phases {
  const Scan& scan;
  int slice, group, direction, tile;
  uint32_t round = 0;

  FASTRNN_INLINE explicit Phases(const Scan& of)
      : scan(of),
        slice(block() % int(of.plan.slices)),
        group(block() / int(of.plan.slices)),
        direction(group % int(of.layer.directions)),
        tile(group / int(of.layer.directions)) {}

  FASTRNN_INLINE int rows() const {
    return lesser(scan.plan.tile_rows, scan.layer.batch - tile * scan.plan.tile_rows);
  }
  FASTRNN_INLINE Sequence sequence(int slot) const {
    return {scan.layer, direction, tile * int(scan.plan.tile_rows) + slot};
  }

  FASTRNN_INLINE int longest() const {
    int length = 0;
    for (int slot = 0; slot < rows(); ++slot) length = greater(length, sequence(slot).length);
    return length;
  }

  template <class Visit>
  FASTRNN_INLINE void each_sequence(Visit visit) const {
    const Plan& plan = scan.plan;
    float* on_chip = reinterpret_cast<float*>(shared_memory() + plan.shared_sums);
    float* off_chip = reinterpret_cast<float*>(scan.workspace + plan.state);
#pragma unroll 1
    for (int slot = slice; slot < rows(); slot += int(plan.slices), on_chip += plan.state_size) {
      const Sequence found = sequence(slot);
      visit(Visitor{found, slot,
                    plan.resident ? on_chip : off_chip + found.state() * plan.state_size});
    }
  }

  // The two products take turns in one buffer.
  FASTRNN_INLINE float* sums() const {
    const Plan& plan = scan.plan;
    const int64_t size = greater(plan.main.folds.value * sums_stride(plan.main),
                                 plan.second.folds.value * sums_stride(plan.second));
    return reinterpret_cast<float*>(scan.workspace + plan.sums) +
           afresh(group) * plan.tile_rows * size;
  }

  FASTRNN_INLINE void send(const Product& product, int slot, int k, float value) const {
    const float values[1] = {value};
    const int index = operand_index<T, Order::kByRow>(operand_rows(scan.plan), slot, k);
    publish<T>(scan, operand_at(scan, product, afresh(group)), index, values);
  }

  FASTRNN_INLINE void multiply(const Product& product) {
    const int slices = scan.plan.slices;
    const Barrier barrier(scan.workspace, afresh(group), slices);
    barrier.arrive();
    cuda::multiply<T, Order::kByRow>(
        scan, product, [&] { return fragments_at(scan, product, afresh(direction)); },
        operand_at(scan, product, afresh(group)), sums(), thread() / 32 * slices + slice,
        kWarps * slices, [](int) { return true; }, [&] { barrier.wait(++round); });
    barrier.meet(++round);
  }

  FASTRNN_INLINE float result(const Product& product, int slot, int m) const {
    const int stride = sums_stride(product), rows = scan.plan.tile_rows;
    const float* from = sums() + slot * stride + m;
    float total = 0;
#pragma unroll 2
    for (int fold = 0; fold < int(product.folds.value); ++fold) {
      total += load_past_l1(from + fold * rows * stride);
    }
    return total;
  }
};

// Layer norm treats gates [0, norm_split) and the rest apart. Calls visit(group, first, last) for
// what each group has in [first, last).
template <class Visit>
FASTRNN_INLINE void each_group(const Layer& layer, int first, int last, Visit visit) {
  const int split = layer.norm_split;
#pragma unroll 1
  while (first < last) {
    const int end = first < split ? lesser(split, last) : last;
    visit(int(first >= split), first, end);
    first = end;
  }
}

FASTRNN_INLINE int norm_groups(const Layer& layer) { return 1 + (layer.norm_split < layer.gates); }

}  // namespace fastrnn::cuda
