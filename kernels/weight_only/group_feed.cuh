// Brings the scales and zero points of a thread's rows to a main loop that decodes them.
#pragma once
#include "blocks.cuh"
#include "tile.cuh"

constexpr int kStrips = kOutStrips * (1 + GATED);
constexpr bool kScaled = GROUP > 0 && !PROMOTED;  // the weights, before the tensor cores take them
constexpr bool kRanged = kScaled && Range::kNeeded, kFolded = kScaled && kFoldable;

// Four lanes need the same ones, so each loads those of one span of K in four, a whole round ahead, and they trade by
// shuffle.
struct GroupFeed {
  static constexpr int kLongest = kBytes ? 128 : TILE_K;  // so many terms of an FP8 sum keep enough bits
  static constexpr int kSpan = GROUP % kLongest == 0 ? kLongest : TWINS ? 2 * GROUP : GROUP & -GROUP;

  Blocks blocks[1 + GATED];
  StoredGroup next[2 * kStrips];
  Group held[2 * kStrips], now[2 * kStrips];
  u32 unfolded[2 * kStrips];
  Range ranges[2 * kStrips];
  float factors[2 * kStrips];
  int row, turn;
  bool too_large;  // to fold: some scale of this round is

  DEVICE void aim(const Blocks& of_weight, const Blocks& of_up, const Tile& tile, int warp) {
#pragma unroll
    for (int half = 0; half <= GATED; ++half) blocks[half] = (half ? of_up : of_weight).of(tile.outer, tile.inner);
    row = kept(tile.row + row_in_tile(warp, 0) + lane_index() / 4);
  }

  DEVICE int row_of(int half_strip, const Shape& shape) const {
    return min(row + row_in_tile(0, half_strip / 2 % kOutStrips) + half_strip % 2 * 8, shape.rows - 1);
  }

  DEVICE void warm(const Shape& shape, const Tile& tile) const {
    constexpr u64 kApart = Blocks::kWarmTerms;
#pragma unroll 1
    for (u64 term = tile.k_begin + lane_index() % 4 * kApart; term < min(tile.k_end, shape.k); term += 4 * kApart) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) blocks[i / 2 / kOutStrips].warm(row_of(i, shape), term);
    }
  }

  // Over all of K, so that the blocks of a cluster agree.
  DEVICE void find_ranges(const Shape& shape) {
    constexpr u64 kApart = GROUP, kAtOnce = 8;
    float peaks[2 * kStrips] = {};
#pragma unroll 1
    for (u64 start = 0; start < shape.k; start += 4 * kAtOnce * kApart) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips * kAtOnce; ++i) {
        int own = i % (2 * kStrips), group = i / (2 * kStrips) * 4 + lane_index() % 4;
        int term = min(start + group * kApart, u64(shape.k - 1));
        peaks[own] = fmaxf(peaks[own], blocks[own / 2 / kOutStrips].load(row_of(own, shape), term).size());
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) ranges[i] = peaks[i];
  }

  DEVICE void load_factors(const Shape& shape) {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) factors[i] = blocks[i / 2 / kOutStrips].factor(row_of(i, shape));
  }

  // What this row's sums still lack. A scale that does not change along K waits for the epilogue, so those are exact.
  DEVICE float last_factor(int half_strip) const {
    float own = kFolded ? kFoldedRegrow : GROUP ? ranges[half_strip].up() : next[half_strip].ready().scale;
    return own * factors[half_strip];
  }

  DEVICE void load(const Shape& shape, int k) {
    int term = min(k + lane_index() % 4 * kSpan, shape.k - 1);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) next[i] = blocks[i / 2 / kOutStrips].load(row_of(i, shape), term);
    turn = 0;
  }

  // To the span that starts at `term` of the stage at `k`.
  DEVICE void advance(const Shape& shape, int k, int term) {
    if (TILE_K % (4 * kSpan) == 0) turn = term / kSpan % 4;  // for the compiler
    if (GROUP == 0 || turn % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) held[i] = next[i].ready(ranges[i]);
      if constexpr (kFolded) {
        u32 all = 0;
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) all |= unfolded[i] = next[i].pair();
        too_large = is_too_large_to_fold(all);
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) held[i].fold(too_large ? pair_of_powers(0) : unfolded[i]);
      }
      if (GROUP > 0) load(shape, k + term + 4 * kSpan);
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) now[i] = GROUP ? held[i].from_neighbour<kScaled>(turn) : held[i];
    ++turn;
  }

  // Where the scales could not be folded, the batch that ends with this span was decoded without them.
  template <int Count> DEVICE void scale_late(int (&weights)[kStrips][Count][4], int start) const {
    if (!kFolded || __builtin_expect(!too_large, 1)) return;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
#pragma unroll
      for (u32 octet = 0, scale; octet < 2 * Count; ++octet) {
        if (8 * octet % kSpan == 0) {
          scale = __shfl_sync(~0u, unfolded[i], turn - ceil_div(16 * Count - 8 * octet, kSpan), 4);
          if (kSame<SCALE, e8m0>) scale = fma_pair(scale, 0, scale);  // its last code is NaN, and not infinity
        }
        int& pair = weights[i / 2][octet / 2][octet % 2 * 2 + i % 2];
        pair = fma_pair(pair, twin_at(scale, start / 8 + octet));
      }
    }
  }
};
