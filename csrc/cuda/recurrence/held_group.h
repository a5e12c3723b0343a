// A group for up to 8 sequences. Each warp holds Tiles x Chunks of the weights in registers, and
// what is left of its piece in shared memory, where the operand lies too.
//
// If it `Exchanges`, there is a block for each slice of the hidden units. Every word of the operand
// then passes through L2 beside the number of its round, in one 64-bit access. A reader that finds
// that number has the word, so there is no fence and no barrier, and a step takes one round trip.
// Two buffers take turns: nobody sends a round before having all of the last, from everybody.
#pragma once

#include "cuda/recurrence/seat.h"

namespace fastrnn::cuda {

template <class T, int Tiles, int Chunks, bool Exchanges>
struct HeldGroup : Seat<1> {
  static constexpr int kVector = 1, kPerWord = 4 / sizeof(T);
  static constexpr bool kHeld = true;  // it has one tile, and no barrier to hide loads behind

  Words held[Tiles][Chunks][2];
  // In shared memory: the lane's part of the operand, and its results.
  const Words* reads;
  float* results;
  int tiles, chunks, rows;  // of the warp's piece, and from the lane's first result

  FASTRNN_INLINE explicit HeldGroup(const Scan& of) : Seat<1>(of) {
    const Product& product = scan.plan.main;
    const Piece piece(product, thread() / 32);
    const Piece::Place place = piece.place(product, scan.plan.tile_rows);
    const int lane = thread() % 32, read_row = lesser<int>(lane / 4, scan.plan.tile_rows - 1);
    tiles = piece.row ? 0 : piece.tiles, chunks = piece.row ? 0 : piece.chunks, rows = place.rows;
    reads = in_register(operand() + read_row * row_words() + piece.chunk * 4 + lane % 4);
    results = in_register(sums() + place.offset);
    const Words* packed = fragments_at(scan, product, direction * scan.plan.slices + slice);
    const auto fragment = [&](int i) {
      const int m = i / 2 % Tiles, chunk = i / 2 / Tiles;
      const int at = ((piece.chunk + chunk) * int(product.tiles) + piece.tile + m) * 2 + i % 2;
      return m < tiles && chunk < chunks ? packed[at * 32 + lane] : Words{};
    };
#pragma unroll
    for (int i = 0; i < Tiles * Chunks * 2; ++i) {
      held[i / 2 % Tiles][i / 2 / Tiles][i % 2] = fragment(i);
    }
#pragma unroll 1
    for (int i = 0; i < (chunks - Chunks) * Tiles * 2; ++i) {
      spare()[i * 32] = fragment(Tiles * Chunks * 2 + i);
    }
#pragma unroll 1
    for (int i = thread(); i < scan.plan.tile_rows * row_words(); i += kThreads) operand()[i] = {};
  }

  // A row is an odd number of chunks, so that two of them cover all banks.
  FASTRNN_INLINE int row_words() const { return (int(scan.plan.main.chunks) | 1) * 4; }
  FASTRNN_INLINE Words* operand() const {
    return reinterpret_cast<Words*>(shared_memory() + scan.plan.shared_operand);
  }

  // (chunks past Chunks, Tiles, 2, 32 lanes)
  FASTRNN_INLINE Words* spare() const {
    const unsigned own = afresh(thread()), left = int(scan.plan.main.chunk_share) - Chunks;
    return reinterpret_cast<Words*>(shared_memory() + scan.plan.shared_weights) +
           (own / 32 * left * Tiles * kChunkFragments + own % 32);
  }

  // The operand of a round, without padding, and with each word followed by that round.
  FASTRNN_INLINE int pairs() const { return int(scan.plan.tile_rows) * int(scan.plan.pairs.value); }
  FASTRNN_INLINE Tagged* mail(int round) const {
    const int buffer = (afresh(tile) * int(scan.layer.directions) + direction) * 2 + (round & 1);
    return reinterpret_cast<Tagged*>(scan.workspace + scan.plan.main.operand) +
           2 * buffer * pairs();
  }

  template <int N>
  FASTRNN_INLINE void publish(int, int round, int count, const float (&values)[N][1],
                              bool runs) const {
    const int hidden = scan.layer.hidden;
    if constexpr (Exchanges) {
      const bool sends = row < int(scan.plan.tile_rows) && unit < hidden && unit % kPerWord == 0;
      Tagged* to = mail(round) + (row * 2 * int(scan.plan.pairs.value) + unit / kPerWord);
#pragma unroll
      for (int g = 0; g < N && g < count; ++g, to += hidden / kPerWord) {
        const float value = runs ? values[g][0] : 0;  // the others wait for finished sequences too
        uint32_t word;
        if constexpr (kPerWord == 1) {
          word = round_tf32(value);
        } else {
          T own, next;
          convert(value, own), convert(shuffle_xor(value, 1), next);
          word = own.bits | uint32_t(next.bits) << 16;
        }
        if (sends) send(to, {word, uint32_t(round)});
      }
    } else if (runs) {
      Words* own = operand() + afresh(row) * row_words();
#pragma unroll
      for (int g = 0; g < N && g < count; ++g) {
        cuda::publish<T>(scan, own, g * hidden + unit, values[g]);
      }
    }
  }

  FASTRNN_INLINE void arrive() const {}

  // Copies the round's operand into shared memory, two words at a time.
  FASTRNN_INLINE void receive(int round) const {
    constexpr int kAtOnce = Tiles == 2 && kPerWord == 2 ? 3 : 4;  // as registers allow
    const int end = pairs(), padding = 2 * row_words() - int(scan.plan.pairs.value);
    const Tagged* from = mail(round);
#pragma unroll 1
    for (int start = thread(); start < end; start += kAtOnce * kThreads) {
      Pack<Tagged, 2> found[kAtOnce] = {};
#pragma unroll 1
      for (uint32_t looks = 0;; ++looks) {
        bool complete = true;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (start + i * kThreads < end) found[i] = look(from + 2 * (start + i * kThreads));
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const uint32_t stale = (found[i].at[0].tag ^ round) | (found[i].at[1].tag ^ round);
          complete &= start + i * kThreads >= end || !stale;
        }
        if (complete) break;
        give_way(looks);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int pair = start + i * kThreads, place = pair + scan.plan.pairs.into(pair) * padding;
        auto* to = reinterpret_cast<Pack<uint32_t, 2>*>(operand()) + place;
        if (pair < end) *to = {{found[i].at[0].word, found[i].at[1].word}};
      }
    }
  }

  FASTRNN_INLINE void multiply(int, int round) {
    if (Exchanges) receive(round);
    sync_block();
    float sum[Tiles][4] = {};
    const auto add = [&](int chunk, auto fragment) {
      const Words b = reads[4 * chunk];
#pragma unroll
      for (int i = 0; i < 2 * Tiles; ++i) {
        const int half = i / Tiles, m = i % Tiles;
        mma(T{}, sum[m], fragment(m, half), b.at[2 * half], b.at[2 * half + 1]);
      }
    };
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      if (chunk >= chunks) break;
      add(chunk, [&](int m, int half) { return held[m][chunk][half]; });
    }
    if (chunks > Chunks) {
      const Words* rest = spare();
#pragma unroll 1
      for (int chunk = Chunks; chunk < chunks; ++chunk, rest += Tiles * kChunkFragments) {
        add(chunk, [&](int m, int half) { return rest[(m * 2 + half) * 32]; });
      }
    }
#pragma unroll
    for (int m = 0; m < Tiles; ++m) {
      const Piece::Place place = {0, m < tiles ? rows : 0};
      place.store(results, sums_stride(scan.plan.main), m, 0, sum[m]);
    }
    sync_block();
  }

  template <int N>
  FASTRNN_INLINE void gather(Pack<float, 1>* totals) const {
    add_folds<N>(own_sums(), totals);
  }

  FASTRNN_INLINE void collect(int, bool wanted, Pack<float, 1>& total) {
    if (wanted) gather<1>(&total);
  }
};

}  // namespace fastrnn::cuda
