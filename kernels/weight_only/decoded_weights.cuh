// The half of a loader that brings in a quantized weight, and decodes it in registers. The other half brings in x.
//
// The product is transposed: the weight's rows lie on wgmma's 64-row axis, whose operand may come from registers, and
// x's rows are the columns. If GATED, a warpgroup's second strip comes from the up projection.
#pragma once
#include "blocks.cuh"
#include "scales.cuh"
#include "tile.cuh"
#include "wgmma.cuh"
#include "wgmma_instruction.cuh"

constexpr int kStrips = kOutStrips * (1 + GATED);
constexpr bool kScaled = GROUP > 0 && !PROMOTED;  // the weights, before the tensor cores take them
constexpr bool kRanged = kScaled && !kBf16;
// Folded weights come out times 2^kShrink, which waits for the epilogue.
constexpr bool kFolded = kScaled && kBf16 && kInteger && !ZEROS && !kTwoPartScale;
constexpr int kLineBytes = TILE_K * BITS / 8;  // of one row's codes, in a stage

// Weights that are in flight when the loop turns hold their registers throughout the kernel, for each width's loop.
constexpr int kWidths[] = {WIDTHS};
constexpr bool kDrains = sizeof(kWidths) > sizeof(int);

using TileX = OperandTile<ELEMENT, TILE_COLS, TILE_K, true, CLUSTER_ROWS>;

// A stage holds x, and then the codes.
constexpr int kStageBytes = TileX::kBytes + (1 + GATED) * TILE_ROWS * kLineBytes;

struct DecodingParams {
  TensorMap codes, up_codes;
  Blocks blocks, up_blocks;
  BatchSteps code_steps;
  int warm_terms;    // so much of a block's first tile is fetched into L2 while the previous grid still runs
  int loaded_bytes;  // into each stage: less than it holds if x has fewer rows than its tile

  DEVICE void prefetch_maps() const {
    codes.prefetch_self();
    if (GATED) up_codes.prefetch_self();
  }
};

// Where a warp's 16 rows of a strip start within the codes of a stage.
DEVICE int staged_row(int warp, int strip) { return strip / kOutStrips * TILE_ROWS + row_in_tile(warp, strip % kOutStrips); }

// The scales and zero points of a thread's rows. Four lanes need the same ones, so each loads those of one span of K
// in four, a whole round ahead, and they trade by shuffle.
struct GroupFeed {
  static constexpr int kSpan = GROUP % TILE_K == 0 ? TILE_K : GROUP & -GROUP;

  Blocks blocks[1 + GATED];
  StoredGroup next[2 * kStrips];
  Group held[2 * kStrips], now[2 * kStrips];
  Range ranges[2 * kStrips];
  int row, turn;
  bool too_large;  // to fold: some scale of this round is

  DEVICE void aim(const DecodingParams& p, const Tile& tile, int warp) {
#pragma unroll
    for (int half = 0; half <= GATED; ++half) blocks[half] = (half ? p.up_blocks : p.blocks).of(tile.outer, tile.inner);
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

  // What this row's sums still lack.
  DEVICE float last_factor(int half_strip) const {
    return GROUP ? ranges[half_strip].up() : next[half_strip].ready().scale;
  }

  DEVICE void load(const Shape& shape, int k) {
    int term = min(k + lane_index() % 4 * kSpan, shape.k - 1);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) next[i] = blocks[i / 2 / kOutStrips].load(row_of(i, shape), term);
    turn = 0;
  }

  DEVICE void advance(const Shape& shape, int k) {
    if (GROUP == 0 || turn % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) held[i] = next[i].ready(ranges[i]);
      if constexpr (kFolded) {
        u32 all = 0;
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) all |= held[i].high = reinterpret_cast<u16&>(next[i].scale) * 0x10001u;
        too_large = __any_sync(~0u, all & 0x4000);
      }
      if (GROUP > 0) load(shape, k + 4 * kSpan);
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) now[i] = GROUP ? held[i].from_neighbour<kScaled>(turn) : held[i];
#pragma unroll
    for (int i = 0; kFolded && i < 2 * kStrips; ++i) now[i].high = too_large ? pair_of_powers(0) : now[i].high;
    ++turn;
  }

  // Where the scales could not be folded, the codes were decoded alone: the Terms before `end`.
  template <int Terms, int Count> DEVICE void scale_late(int (&weights)[kStrips][Count][4], int end) const {
    if (!kFolded || __builtin_expect(!too_large, 1)) return;
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      u32 scale = __shfl_sync(~0u, held[i].high, turn - 1, 4);
#pragma unroll
      for (int octet = 0; octet < Terms / 8; ++octet) {
        int& pair = weights[i / 2][(end - Terms) / 16 + octet / 2][octet % 2 * 2 + i % 2];
        pair = fma_pair(pair, scale);
      }
    }
  }
};

// Four lanes read the same 32 codes, and each decodes its own pairs of them.
struct SharedReader {
  Pair pair{lane_index() % 4};
  u32 first_row;  // its offset in a stage

  DEVICE SharedReader(int warp) {
    u32 offset = (staged_row(warp, 0) + lane_index() / 4) * kLineBytes;
    first_row = kept(TileX::kBytes + (BITS == 3 ? offset : swizzled<kLineBytes>(offset)));
    pair.selector = kept(pair.selector);
#pragma unroll
    for (int odd = 0; odd < (BITS < 4 ? 2 : BITS == 4); ++odd)
      pair.masks[odd] = kept(pair.masks[odd]), pair.factors[odd] = kept(pair.factors[odd]);
  }

  // Of the upper and lower half of each strip. Rows that are 8 apart are swizzled alike.
  DEVICE void read(Codes (&codes)[2 * kStrips], const u8* stage, int term) const {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const u8* row = stage + (staged_row(0, i / 2) + i % 2 * 8) * kLineBytes;
      codes[i] = Codes::read(row, BITS == 3 ? first_row + term * BITS / 8 : first_row ^ term * BITS / 8);
    }
  }

  DEVICE u32 decoded(const Codes& codes, int octet, const Group& group) const {
    return decode<kScaled, kFolded>(codes, octet, pair, group);
  }
};

// For two strips of 4-bit codes, where x's terms were INTERLEAVED to match: each lane reads one word of the four, and
// decodes all of it. That takes a quarter of the loads and of the permutes.
struct WordReader {
  u32 own_row;  // that this lane names to ldmatrix

  DEVICE WordReader(int warp)
      : own_row(kept(TileX::kBytes + swizzled<kLineBytes>((staged_row(warp, lane_index() / 16) + lane_index() % 16) * kLineBytes))) {}

  DEVICE void read(Codes* codes, const u8* stage, int term) const {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(codes[0].words[0]), "=r"(codes[1].words[0]), "=r"(codes[2].words[0]), "=r"(codes[3].words[0])
                 : "r"(u32(__cvta_generic_to_shared(stage)) + (own_row ^ term / 2)) : "memory");
  }

  DEVICE u32 decoded(const Codes& codes, int octet, const Group& group) const {
    return decode<kScaled, kFolded>(codes, 0, {octet, true}, group);
  }
};

#if INTERLEAVED
using CodeReader = WordReader;
#else
using CodeReader = SharedReader;
#endif

// sums += the exact sums of one span of K, times their scales.
template <int Count>
DEVICE void promote(float (&sums)[kStrips][Count], float (&part)[kStrips][Count], const float (&scales)[2 * kStrips]) {
  pin(part);
#pragma unroll
  for (int i = 0; i < kStrips * Count; ++i) {
    int strip = i / Count, place = i % Count;
    sums[strip][place] += part[strip][place] * scales[2 * strip + place / 2 % 2];
  }
}

// While the tensor cores work on one BATCH of terms, the next is decoded into other registers. If PROMOTED, which
// pays when a thread has fewer sums than weights, the sums are scaled instead of the weights.
template <class Sums>
DEVICE void decode_and_sum(Sums& sums, GroupFeed& feed, const CodeReader& reader, const Shape& shape, const Tile& tile,
                           Ring& ring, const u8* shared) {
  Sums part = {};
  Sums& target = PROMOTED ? part : sums;
  float part_scales[2 * kStrips] = {};
  pin(target);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += TILE_K, ring.advance()) {
    const u8* stage = shared + ring.stage * kStageBytes;
    u64 x_tile = TileX::descriptor(__cvta_generic_to_shared(stage), 0, 0);
    Codes codes[2 * kStrips];
    ring.wait_until_full();
    reader.read(codes, stage, 0);
#pragma unroll
    for (int start = 0; start < TILE_K; start += BATCH) {
      int weights[kStrips][BATCH / 16][4];
#pragma unroll
      for (int term = 0; term < BATCH; term += 32) {
        if ((start + term) % GroupFeed::kSpan == 0) feed.advance(shape, k + start + term);
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
#pragma unroll
          for (int octet = 0; octet < 4; ++octet)
            weights[i / 2][term / 16 + octet / 2][octet % 2 * 2 + i % 2] = reader.decoded(codes[i], octet, feed.now[i]);
        }
        if (start + term + 32 < TILE_K) reader.read(codes, stage, start + term + 32);
        constexpr int kAlike = BATCH < GroupFeed::kSpan ? BATCH : GroupFeed::kSpan;
        if ((term + 32) % kAlike == 0) feed.scale_late<kAlike>(weights, term + 32);
      }
      pin(weights);
      bool afresh = PROMOTED && start % GroupFeed::kSpan == 0;
      if (afresh) {
        wgmma_wait<0>();
        promote(sums, part, part_scales);
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) part_scales[i] = feed.now[i].scale;
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < BATCH / 16 * kStrips; ++i) {
        u64 x_terms = x_tile + (TileX::descriptor(0, 0, start + i / kStrips * 16) - TileX::descriptor(0, 0, 0));
        if (afresh && i < kStrips) wgmma<false>(target[i], weights[i][0], x_terms);
        else wgmma<true>(target[i % kStrips], weights[i % kStrips][i / kStrips], x_terms);
      }
      wgmma_commit();
      if (kDrains && start + BATCH == TILE_K) wgmma_wait<0>(), ring.release(ring.stage);
      else if (!afresh) wgmma_wait<1>();
      if (!kDrains && start == 0 && k > tile.k_begin) ring.release(ring.previous());
    }
  }
  wgmma_wait<0>();
  if constexpr (PROMOTED) promote(sums, part, part_scales);
  else pin(sums);
  if (!kDrains && tile.k_end > tile.k_begin) ring.release(ring.previous());
}

// A scale that does not change along K waits for the epilogue, so those sums are exact.
struct RowScales {
  float upper, lower;

  DEVICE float after(const Strip&, int row) const {
    return kFolded ? kRegrow : GROUP && !kRanged ? 1.f : row < 8 ? upper : lower;
  }
};

struct DecodedWeights {
  using Params = DecodingParams;
  using Sum = float;
  static constexpr int kStrips = ::kStrips, kSumCols = TILE_COLS, kStageBytes = ::kStageBytes;
  // The next grid may start when so much of K is left to load. Any sooner, and its prefetches would hold up our loads.
  static constexpr int kLastTerms = 1024;
  static constexpr bool kLooksAhead = true;  // the next tile's scales load during the epilogue

  struct Producer {
    const Params& p;
    int row, inner, outer;

    DEVICE Producer(const Params& p, const Tile& tile)
        : p(p), row(tile.row), inner(tile.inner * p.code_steps.inner), outer(tile.outer * p.code_steps.outer) {}

    DEVICE Corner codes_at(int k) const { return {k / 8 * BITS, row, inner, outer}; }

    DEVICE void warm(int k) const {
      p.codes.warm(codes_at(k));
      if (GATED) p.up_codes.warm(codes_at(k));
    }

    DEVICE void load(int k, u32 stage, Barrier landed) const {
      p.codes.load<READ_ONCE>(codes_at(k), stage + TileX::kBytes, landed);
      if (GATED) p.up_codes.load<READ_ONCE>(codes_at(k), stage + TileX::kBytes + TILE_ROWS * kLineBytes, landed);
    }
  };

  struct LastScales {
    RowScales rows[kStrips];

    DEVICE const RowScales& of_rows(int half, int strip) const { return rows[half * kOutStrips + strip]; }
    DEVICE Scales<Scaling::none, true> of_cols(int) const { return {}; }
  };

  struct Consumer {
    const Params& p;
    const Shape shape;
    int warp;
    CodeReader reader;
    GroupFeed feed;

    DEVICE Consumer(const Params& p, const Shape& shape, const Tile& tile, int warp)
        : p(p), shape(shape), warp(warp), reader(warp) {
      feed.aim(p, tile, warp), feed.warm(shape, tile);
    }

    DEVICE void start(const Tile& tile) { feed.load(shape, tile.k_begin); }
    DEVICE void look_ahead(const Tile& tile) { feed.aim(p, tile, warp), start(tile); }

    template <class Sums> DEVICE LastScales multiply(Sums& sums, const Tile& tile, Ring& ring, const u8* shared) {
      if constexpr (kRanged) feed.find_ranges(shape);
      decode_and_sum(sums, feed, reader, shape, tile, ring, shared);
      LastScales scales;
#pragma unroll
      for (int i = 0; i < kStrips; ++i) scales.rows[i] = {feed.last_factor(2 * i), feed.last_factor(2 * i + 1)};
      return scales;
    }
  };
};
