// The scales of quantized operands, laid onto the accumulator registers (addends.cuh has the layout).
#pragma once
#include "addends.cuh"

// One in all, one a row, one for 128 terms of a row, or one for 128 terms of 128 rows.
enum class Scaling { none, tensor, row, group, block };

// `Across`: the operand's rows are the accumulator's columns.
template <Scaling Kind, bool Across> struct Scales {
  static constexpr bool kAlongK = Kind == Scaling::group || Kind == Scaling::block;

  Matrices<const float> matrices;  // [row or block of rows, block of K]

  DEVICE const float* at(const Strip& strip, int offset, int k_block) const {
    int row = Across ? min(strip.col + offset, strip.cols - 1) : min(strip.row + offset, strip.rows - 1);
    if (Kind == Scaling::block) row = u32(row) / 128;
    return matrices.at(strip.outer, strip.inner, Kind == Scaling::tensor ? 0 : row, k_block);
  }

  // The factor that can wait for the epilogue.
  DEVICE float after(const Strip& strip, int offset) const {
    return kAlongK || Kind == Scaling::none ? 1.f : *at(strip, offset, 0);
  }

  template <int Count> DEVICE void prefetch(const Strip& strip) const {
    if constexpr (Kind == Scaling::tensor || Kind == Scaling::row)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(at(strip, min(lane_index() * 8, Count - 1), 0)));
  }
};

// What the rows of a warp's strips still lack, where a loader has that in registers. The later half are the up projection's.
template <int Strips> struct StripScales {
  struct Rows {
    float upper, lower;

    DEVICE float after(const Strip&, int row) const { return row < 8 ? upper : lower; }
  } rows[Strips];

  template <class OfHalfStrip> static DEVICE StripScales of(OfHalfStrip factor) {
    StripScales made;
#pragma unroll
    for (int i = 0; i < Strips; ++i) made.rows[i] = {factor(2 * i), factor(2 * i + 1)};
    return made;
  }

  DEVICE const Rows& of_rows(int half, int strip) const { return rows[half * Strips / 2 + strip]; }
  DEVICE Scales<Scaling::none, true> of_cols(int) const { return {}; }
};

// Feeds the main loop with the scales that change along K, for a thread's `Pairs` pairs of rows or columns.
//
// Loading them every step would stall on L2, and take shared memory's bandwidth from the tensor cores. Four lanes
// need the same scales, so each loads those of one step in four, a whole round ahead, and they trade by shuffle.
template <Scaling Kind, bool Across, int Pairs> struct ScaleFeed {
  static constexpr bool kActive = Scales<Kind, Across>::kAlongK;
  // In a block, a strip has one scale, and so have 16 pairs of columns.
  static constexpr int kShare = Kind == Scaling::group ? 1 : Across ? 32 : 2;
  static constexpr int kCount = ceil_div(2 * Pairs, kShare);

  float held[kCount], next[kCount], now[kCount];

  DEVICE void load(const Scales<Kind, Across>& scales, const Strip& corner, int k_block, int last_k_block) {
    if constexpr (kActive) {
      int lane = lane_index(), turn = Across ? lane / 4 % 4 : lane % 4;
#pragma unroll
      for (int i = 0; i < kCount * kShare; i += kShare) {
        int offset = Across ? i / 2 * 8 + lane % 4 * 2 + i % 2 : i / 2 * 64 + lane / 4 + i % 2 * 8;
        next[i / kShare] = *scales.at(corner, offset, min(k_block + turn, last_k_block));
      }
    }
  }

  // `step` is 0 to 3, in the round that starts at `k_block`. The first round is loaded before the loop.
  DEVICE void advance(const Scales<Kind, Across>& scales, const Strip& corner, u32 step, int k_block, int last_k_block) {
    if constexpr (kActive) {
      if (step == 0) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) held[i] = next[i];
        load(scales, corner, k_block + 4, last_k_block);
      }
      int holder = Across ? lane_index() % 4 + step * 4 : lane_index() / 4 * 4 + step;
#pragma unroll
      for (int i = 0; i < kCount; ++i) now[i] = __shfl_sync(~0u, held[i], holder);
    }
  }

  DEVICE float factor(int pair, int which) const { return kActive ? now[(2 * pair + which) / kShare] : 1.f; }
};
