// The half of a loader that brings in a quantized weight, and decodes it in registers. The other half brings in x.
//
// The product is transposed: the weight's rows lie on wgmma's 64-row axis, whose operand may come from registers, and
// x's rows are the columns. If GATED, a warpgroup's second strip comes from the up projection.
#pragma once
#include "code_readers.cuh"
#include "pipeline.cuh"
#include "scales.cuh"
#include "wgmma.cuh"
#include "wgmma_instruction.cuh"

// Weights that are in flight when the loop turns hold their registers throughout the kernel, for each width's loop.
constexpr int kWidths[] = {WIDTHS};
constexpr bool kDrains = sizeof(kWidths) > sizeof(int);

using TileX = OperandTile<ELEMENT, TILE_COLS, TILE_K, true, CLUSTER_ROWS>;
constexpr int kStageBytes = TileX::kBytes + (1 + GATED) * TILE_ROWS * kLineBytes;

struct DecodingParams {
  TensorMap codes, up_codes;
  Blocks blocks, up_blocks;
  Scales<Scaling::row, true> of_x;  // if it has 8 bits
  BatchSteps code_steps;
  int warm_terms;    // so much of a block's first tile is fetched into L2 while the previous grid still runs
  int loaded_bytes;  // into each stage: less than it holds if x has fewer rows than its tile

  DEVICE void prefetch_maps() const {
    codes.prefetch_self();
    if (GATED) up_codes.prefetch_self();
  }
};

// sums += the exact sums of one span of K, times their scales.
template <int Count>
DEVICE void promote(float (&sums)[kStrips][Count], SUM (&part)[kStrips][Count], const float (&scales)[2 * kStrips]) {
  pin(part);
#pragma unroll
  for (int i = 0; i < kStrips * Count; ++i) {
    int strip = i / Count, place = i % Count;
    sums[strip][place] += part[strip][place] * scales[2 * strip + place / 2 % 2];
  }
}

// While the tensor cores work on one BATCH of terms, the next is decoded into other registers. If PROMOTED, which
// pays when a thread has fewer sums than weights, and which 8 bits need, the sums are scaled instead of the weights.
template <int Count>
DEVICE void decode_and_sum(float (&sums)[kStrips][Count], GroupFeed& feed, const READER& reader, const Shape& shape,
                           const Tile& tile, Ring& ring, const u8* shared) {
  SUM part[kStrips][Count] = {};
  auto& target = PROMOTED ? part : reinterpret_cast<decltype(part)&>(sums);  // integer sums are always promoted
  float part_scales[2 * kStrips] = {};
  const u32 stages = operand_address(shared);
  pin(target);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += TILE_K, ring.advance()) {
    const u8* stage = shared + ring.stage * kStageBytes;
    u64 x_tile = TileX::descriptor(stages + ring.stage * kStageBytes, 0, 0);
    Codes codes[2 * kStrips];
    ring.wait_until_full();
    reader.read(codes, stage, 0);
#pragma unroll
    for (int start = 0; start < TILE_K; start += BATCH) {
      int weights[kStrips][BATCH / kStepTerms][4];
      decode_batch(weights, codes, feed, reader, shape, stage, k, start);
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
      for (int i = 0; i < BATCH / kStepTerms * kStrips; ++i) {
        u64 x_terms = x_tile + (TileX::descriptor(0, 0, start + i / kStrips * kStepTerms) - TileX::descriptor(0, 0, 0));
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

  struct Consumer {
    const Params& p;
    const Shape shape;
    int warp;
    READER reader;
    GroupFeed feed;

    DEVICE Consumer(const Params& p, const Shape& shape, const Tile& tile, int warp)
        : p(p), shape(shape), warp(warp), reader(warp) {
      feed.aim(p.blocks, p.up_blocks, tile, warp), feed.warm(shape, tile);
    }

    DEVICE void start(const Tile& tile) { feed.load(shape, tile.k_begin); }
    DEVICE void look_ahead(const Tile& tile) { feed.aim(p.blocks, p.up_blocks, tile, warp), start(tile); }

    template <class Sums> DEVICE StripScales<kStrips> multiply(Sums& sums, const Tile& tile, Ring& ring, const u8* shared) {
      if constexpr (kRanged) feed.find_ranges(shape);
      if constexpr (kBytes) p.of_x.prefetch<TILE_COLS>(tile.strip(shape, warp, 0));
      feed.load_factors(shape);
      decode_and_sum(sums, feed, reader, shape, tile, ring, shared);
      if constexpr (kBytes) {  // all at once: the epilogue would wait for those of each chunk in turn
        ColumnScales<sizeof(sums[0]) / 2> of_x;
        of_x.load([&](int col) { return p.of_x.at(tile.strip(shape, warp, 0), col, 0); });
        of_x.apply(sums, sums);
      }
      return StripScales<kStrips>::of([&](int i) { return feed.last_factor(i); });
    }
  };
};
