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

  // Prefetches do not merge as loads do: if every warp of the grid asks for one line, a launch loses up to 3 µs.
  template <int Count> DEVICE void prefetch(const Strip& strip) const {
    int first = 8 * (Across ? threadIdx.x : lane_index());  // the warps share their columns
    if (Kind == Scaling::row && first < Count) asm volatile("prefetch.global.L1 [%0];" ::"l"(at(strip, first, 0)));
  }
};

// A tensor's one scale is loaded before the main loop. The epilogue would wait for it again in each chunk.
template <Scaling Kind, bool Across> struct ScalesAtHand {
  Scales<Kind, Across> scales;
  float only;

  DEVICE ScalesAtHand(const Scales<Kind, Across>& scales, const Strip& strip)
      : scales(scales), only(Kind == Scaling::tensor ? scales.after(strip, 0) : 1.f) {}

  DEVICE float after(const Strip& strip, int offset) const { return Kind == Scaling::tensor ? only : scales.after(strip, offset); }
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

// The scales of a tile's columns. Each lane loads those of one column in 32, and they trade by shuffle.
template <int Cols> struct ColumnScales {
  float own[ceil_div(Cols, 32)];

  template <class OfColumn> DEVICE void load(OfColumn address) {
#pragma unroll
    for (int i = 0; i < ceil_div(Cols, 32); ++i) own[i] = *address(32 * i + lane_index());
  }

  // Of the two that this lane has among the eight from `col` on.
  DEVICE float2 of_pair(int col) const {
    int first = col % 32 + lane_index() % 4 * 2;
    return {__shfl_sync(~0u, own[col / 32], first), __shfl_sync(~0u, own[col / 32], first + 1)};
  }

  template <class Sum, int Strips>
  DEVICE void apply(float (&sums)[Strips][Cols / 2], const Sum (&unscaled)[Strips][Cols / 2]) const {
#pragma unroll
    for (int col = 0; col < Cols; col += 8) {
      float2 pair = of_pair(col);
#pragma unroll
      for (int i = 0; i < 4 * Strips; ++i)
        sums[i / 4][col / 2 + i % 4] = unscaled[i / 4][col / 2 + i % 4] * (i % 2 ? pair.y : pair.x);
    }
  }
};

// Feeds the main loop with the scales that change along K, for a thread's `Pairs` pairs of rows or columns.
//
// Loading them every step would stall on L2, and take shared memory's bandwidth from the tensor cores. Four lanes
// need the same scales, so each loads those of one step in four, a whole round ahead, and they trade by shuffle.
template <Scaling Kind, bool Across, int Pairs> struct ScaleFeed {
  static constexpr bool kActive = Scales<Kind, Across>::kAlongK;
  // In blocks, a strip has one scale. So has each run of columns that no block's edge can cut, wherever the tile starts.
  static constexpr int kRun = Pairs & -Pairs;
  static constexpr int kShare = Kind == Scaling::group ? 1 : Across ? 2 * (kRun < 16 ? kRun : 16) : 2;
  static constexpr int kCount = ceil_div(2 * Pairs, kShare);
  // A thread's columns have scales of their own, so it is the lanes of other rows that need the same ones.
  static constexpr bool kByColumn = Across && Kind == Scaling::group;

  float held[kCount], next[kCount], now[kCount];
  const float* first[kCount];
  i64 stride;

  DEVICE void aim(const Scales<Kind, Across>& scales, const Strip& corner) {
    int lane = lane_index();
    stride = scales.matrices.col_stride;
#pragma unroll
    for (int i = 0; kActive && i < kCount * kShare; i += kShare) {
      int offset = Across ? i / 2 * 8 + kByColumn * (lane % 4 * 2 + i % 2) : i / 2 * 64 + lane / 4 + i % 2 * 8;
      first[i / kShare] = scales.at(corner, offset, 0);
      if (!kByColumn) asm("" : "+l"(first[i / kShare]));  // so that each load's address is one addition
    }
  }

  DEVICE void load(int k_block, int last_k_block) {
    if constexpr (kActive) {
      int lane = lane_index(), turn = kByColumn ? lane / 4 % 4 : lane % 4;
      i64 along = min(k_block + turn, last_k_block) * stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i) next[i] = __ldca(first[i] + along);
    }
  }

  // What was loaded last serves from here on.
  DEVICE void begin_round() {
#pragma unroll
    for (int i = 0; kActive && i < kCount; ++i) held[i] = next[i];
  }

  // This lane's, for its own step of the round.
  DEVICE float own(int index) const { return kActive ? held[index / kShare] : 1.f; }

  // `value` as the lane has it whose step this is, from 0 to 3.
  static DEVICE float of_step(float value, u32 step) {
    return kByColumn ? __shfl_sync(~0u, value, lane_index() % 4 + step * 4) : __shfl_sync(~0u, value, step, 4);
  }

  DEVICE void trade(u32 step) {
#pragma unroll
    for (int i = 0; kActive && i < kCount; ++i) now[i] = of_step(held[i], step);
  }

  // All of that, for a step of the round that starts at `k_block`. The first round is loaded before the loop.
  DEVICE void advance(u32 step, int k_block, int last_k_block) {
    if (step == 0) begin_round(), load(k_block + 4, last_k_block);
    trade(step);
  }

  DEVICE float factor(int pair, int which) const { return kActive ? now[(2 * pair + which) / kShare] : 1.f; }
};
