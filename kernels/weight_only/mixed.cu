// x by a quantized weight on Hopper, decoded in registers. mixed.py explains the design and defines the macros.
//
// The product is transposed: the weight's rows lie on wgmma's 64-row axis, whose operand may come from registers, and
// x's rows are the columns. If GATED, a warpgroup's second strip comes from the up projection.
#include "activation.cuh"
#include "blocks.cuh"
#include "cluster_sum.cuh"
#include "pipeline.cuh"
#include "scales.cuh"
#include "scheduler.cuh"
#include "strip_writer.cuh"
#include "wgmma.cuh"
#include "wgmma_instruction.cuh"

constexpr int kClusterSize = SHARERS * CLUSTER_K;
constexpr int kConsumerWarps = 4 * CONSUMERS;
constexpr int kOutStrips = STRIPS / (1 + GATED), kOutRows = 64 * CONSUMERS * kOutStrips;
constexpr bool kScaled = GROUP > 0 && !PROMOTED;  // the weights, before the tensor cores take them
constexpr bool kRanged = kScaled && !kBf16;
constexpr int kLineBytes = TILE_K * BITS / 8;  // of one row's codes, in a stage
// The next grid may start when so much of K is left to load. Any sooner, and its prefetches would hold up our loads.
constexpr int kLastTerms = 1024;

using TileX = OperandTile<ELEMENT, TOKENS, TILE_K, true, SHARERS>;
using Ring = Pipeline<STAGES, SHARERS>;
using Sum = ClusterSum<float, CLUSTER_K, kConsumerWarps, STRIPS, TOKENS / 2>;
using Writer = StripWriter<OUT, CHUNK_COLS, CHUNK_SLOTS, OUT_TRANSPOSED, OUT_BY_TMA>;
using Sums = float[STRIPS][TOKENS / 2];

// Shared memory: the stages, then each warp's chunks of output, then the barriers.
constexpr int kStageBytes = TileX::kBytes + 64 * CONSUMERS * STRIPS * kLineBytes;
constexpr int kChunksAt = STAGES * kStageBytes;
constexpr int kBarriersAt = kChunksAt + kConsumerWarps * Writer::kWarpBytes;
static_assert(kBarriersAt + Ring::kBarrierBytes + 8 == SHARED_BYTES, "the host laid shared memory out otherwise");

struct SideInputs {
  Blocks blocks[2];  // of the weight and the up projection
  Addend<BIAS, Access::BIAS_ACCESS> bias;
  Addend<UP_BIAS, Access::UP_BIAS_ACCESS> up_bias;
  Addend<RESIDUAL, Access::RESIDUAL_ACCESS> residual;
  const float* out_scale;
};

struct Shape {
  int n, m, k;
  int loaded_bytes;  // into each stage: less than it holds if x has fewer rows than its tile
  int outer_step, inner_step, x_outer_step, x_inner_step;  // 0 along a broadcast batch axis, else 1
  int warm_terms;  // so much of a block's first tile is fetched into L2 while the previous grid still runs
};

// One block's share of a unit.
struct Tile {
  int row, col, inner, outer, k_begin, k_end;

  DEVICE Tile(const Schedule& schedule, int index, int rank) {
    Unit unit = schedule[index];
    row = (unit.row * SHARERS + rank % SHARERS) * kOutRows, col = unit.col * TOKENS;
    inner = unit.inner, outer = unit.outer;
    k_begin = schedule.first_k_tile(rank / SHARERS, CLUSTER_K) * TILE_K;
    k_end = schedule.first_k_tile(rank / SHARERS + 1, CLUSTER_K) * TILE_K;
  }

  DEVICE Corner codes_at(int k, const Shape& shape) const {
    return {k / 8 * BITS, row, inner * shape.inner_step, outer * shape.outer_step};
  }
};

DEVICE void produce(const TensorMap& map_x, const TensorMap& map_codes, const TensorMap& map_up, const Shape& shape,
                    const Schedule& schedule, Ring ring, u32 stages, int rank) {
  int first = blockIdx.x / kClusterSize, stride = gridDim.x / kClusterSize, sharer = rank % SHARERS;
  for (int index = first; index < schedule.units; index += stride) {
    Tile tile(schedule, index, rank);
    TileX x{{&map_x}, tile.col, tile.inner * shape.x_inner_step, tile.outer * shape.x_outer_step, sharer,
            u16((1 << SHARERS) - 1 << rank - sharer)};
    if (index == first) {
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end && k - tile.k_begin < shape.warm_terms; k += TILE_K) {
        map_codes.warm(tile.codes_at(k, shape));
        if (GATED) map_up.warm(tile.codes_at(k, shape));
        // The rows of tiles take turns with x.
        if (k / TILE_K % schedule.rows == tile.row / (SHARERS * kOutRows)) x.warm(k);
      }
      wait_for_previous_grid();
    }
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += TILE_K, ring.advance()) {
      if (index + stride >= schedule.units && tile.k_end - k <= kLastTerms) let_next_grid_start();
      Barrier landed = ring.acquire(shape.loaded_bytes);
      u32 stage = stages + ring.stage * kStageBytes;
      map_codes.load(tile.codes_at(k, shape), stage + TileX::kBytes, landed);
      if (GATED) map_up.load(tile.codes_at(k, shape), stage + TileX::kBytes + kOutRows * kLineBytes, landed);
      x.load(k, stage, landed);
    }
  }
}

// Where a warp's 16 rows of a strip start within the tile's outputs, and within the codes of a stage.
DEVICE int output_row(int warp, int strip) { return (warp / 4 * kOutStrips + strip % kOutStrips) * 64 + warp % 4 * 16; }
DEVICE int staged_row(int warp, int strip) { return strip / kOutStrips * kOutRows + output_row(warp, strip); }

// The scales and zero points of a thread's rows. Four lanes need the same ones, so each loads those of one span of K
// in four, a whole round ahead, and they trade by shuffle.
struct GroupFeed {
  static constexpr int kSpan = GROUP % TILE_K == 0 ? TILE_K : GROUP & -GROUP;

  Blocks blocks[1 + GATED];
  StoredGroup next[2 * STRIPS];
  Group held[2 * STRIPS], now[2 * STRIPS];
  Range ranges[2 * STRIPS];
  int row, turn;

  DEVICE void aim(const SideInputs& side, const Tile& tile, int warp) {
#pragma unroll
    for (int half = 0; half <= GATED; ++half) blocks[half] = side.blocks[half].of(tile.outer, tile.inner);
    row = kept(tile.row + output_row(warp, 0) + lane_index() / 4);
  }

  DEVICE int row_of(int half_strip, const Shape& shape) const {
    return min(row + output_row(0, half_strip / 2) + half_strip % 2 * 8, shape.n - 1);
  }

  DEVICE void warm(const Shape& shape, const Tile& tile) const {
    constexpr u64 kApart = Blocks::kWarmTerms;
#pragma unroll 1
    for (u64 term = tile.k_begin + lane_index() % 4 * kApart; term < min(tile.k_end, shape.k); term += 4 * kApart) {
#pragma unroll
      for (int i = 0; i < 2 * STRIPS; ++i) blocks[i / 2 / kOutStrips].warm(row_of(i, shape), term);
    }
  }

  // Over all of K, so that the blocks of a cluster agree.
  DEVICE void find_ranges(const Shape& shape) {
    constexpr u64 kApart = GROUP, kAtOnce = 8;
    float peaks[2 * STRIPS] = {};
#pragma unroll 1
    for (u64 start = 0; start < shape.k; start += 4 * kAtOnce * kApart) {
#pragma unroll
      for (int i = 0; i < 2 * STRIPS * kAtOnce; ++i) {
        int own = i % (2 * STRIPS), group = i / (2 * STRIPS) * 4 + lane_index() % 4;
        int term = min(start + group * kApart, u64(shape.k - 1));
        peaks[own] = fmaxf(peaks[own], blocks[own / 2 / kOutStrips].load(row_of(own, shape), term).size());
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) ranges[i] = peaks[i];
  }

  // What this row's sums still lack.
  DEVICE float last_factor(int half_strip) const {
    return GROUP ? ranges[half_strip].up() : next[half_strip].ready().scale;
  }

  DEVICE void load(const Shape& shape, int k) {
    int term = min(k + lane_index() % 4 * kSpan, shape.k - 1);
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) next[i] = blocks[i / 2 / kOutStrips].load(row_of(i, shape), term);
    turn = 0;
  }

  DEVICE void advance(const Shape& shape, int k) {
    if (GROUP == 0 || turn % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 2 * STRIPS; ++i) held[i] = next[i].ready(ranges[i]);
      if (GROUP > 0) load(shape, k + 4 * kSpan);
    }
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) now[i] = GROUP ? held[i].from_neighbour<kScaled>(turn) : held[i];
    ++turn;
  }
};

// Four lanes read the same 32 codes, and each decodes its own pairs of them.
struct CodeReader {
  Pair pair{lane_index() % 4};
  u32 first_row;  // its offset in a stage

  DEVICE CodeReader(int warp) {
    u32 offset = (staged_row(warp, 0) + lane_index() / 4) * kLineBytes;
    first_row = kept(TileX::kBytes + (BITS == 3 ? offset : swizzled<kLineBytes>(offset)));
    pair.selector = kept(pair.selector);
#pragma unroll
    for (int odd = 0; odd < (BITS < 4 ? 2 : BITS == 4); ++odd)
      pair.masks[odd] = kept(pair.masks[odd]), pair.factors[odd] = kept(pair.factors[odd]);
  }

  // Of the upper or lower half of a strip. Rows that are 8 apart are swizzled alike.
  DEVICE Codes read(const u8* stage, int half_strip, int term) const {
    const u8* row = stage + (staged_row(0, half_strip / 2) + half_strip % 2 * 8) * kLineBytes;
    return Codes::read(row, BITS == 3 ? first_row + term * BITS / 8 : first_row ^ term * BITS / 8);
  }
};

// sums += the exact sums of one span of K, times their scales.
DEVICE void promote(Sums& sums, Sums& part, const float (&scales)[2 * STRIPS]) {
  pin(part);
#pragma unroll
  for (int i = 0; i < STRIPS * TOKENS / 2; ++i) {
    int strip = i / (TOKENS / 2), place = i % (TOKENS / 2);
    sums[strip][place] += part[strip][place] * scales[2 * strip + place / 2 % 2];
  }
}

// While the tensor cores work on one BATCH of terms, the next is decoded into other registers. If PROMOTED, which
// pays when a thread has fewer sums than weights, the sums are scaled instead of the weights.
DEVICE void multiply(Sums& sums, GroupFeed& feed, const CodeReader& reader, const Shape& shape, const Tile& tile,
                     Ring& ring, const u8* shared) {
  Sums part = {};
  Sums& target = PROMOTED ? part : sums;
  float part_scales[2 * STRIPS] = {};
  pin(target);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += TILE_K, ring.advance()) {
    const u8* stage = shared + ring.stage * kStageBytes;
    u64 x_tile = TileX::descriptor(__cvta_generic_to_shared(stage), 0, 0);
    Codes codes[2 * STRIPS];
    auto read = [&](int term) {
#pragma unroll
      for (int i = 0; i < 2 * STRIPS; ++i) codes[i] = reader.read(stage, i, term);
    };
    ring.wait_until_full();
    read(0);
#pragma unroll
    for (int start = 0; start < TILE_K; start += BATCH) {
      int weights[STRIPS][BATCH / 16][4];
#pragma unroll
      for (int term = 0; term < BATCH; term += 32) {
        if ((start + term) % GroupFeed::kSpan == 0) feed.advance(shape, k + start + term);
#pragma unroll
        for (int i = 0; i < 2 * STRIPS; ++i) {
#pragma unroll
          for (int octet = 0; octet < 4; ++octet)
            weights[i / 2][term / 16 + octet / 2][octet % 2 * 2 + i % 2] =
                decode<kScaled>(codes[i], octet, reader.pair, feed.now[i]);
        }
        if (start + term + 32 < TILE_K) read(start + term + 32);
      }
      pin(weights);
      bool afresh = PROMOTED && start % GroupFeed::kSpan == 0;
      if (afresh) {
        wgmma_wait<0>();
        promote(sums, part, part_scales);
#pragma unroll
        for (int i = 0; i < 2 * STRIPS; ++i) part_scales[i] = feed.now[i].scale;
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < BATCH / 16 * STRIPS; ++i) {
        u64 x_terms = x_tile + (TileX::descriptor(0, 0, start + i / STRIPS * 16) - TileX::descriptor(0, 0, 0));
        if (afresh && i < STRIPS) wgmma<false>(target[i], weights[i][0], x_terms);
        else wgmma<true>(target[i % STRIPS], weights[i % STRIPS][i / STRIPS], x_terms);
      }
      wgmma_commit();
      if (!afresh) wgmma_wait<1>();
      if (start == 0 && k > tile.k_begin) ring.release(ring.previous());
    }
  }
  wgmma_wait<0>();
  if constexpr (PROMOTED) promote(sums, part, part_scales);
  else pin(sums);
  if (tile.k_end > tile.k_begin) ring.release(ring.previous());
}

// A scale that does not change along K waits for the epilogue, so those sums are exact.
struct RowScales {
  float upper, lower;

  DEVICE float after(const Strip&, int row) const { return GROUP && !kRanged ? 1.f : row < 8 ? upper : lower; }
};

// One chunk of a strip, from its sums to the values that are stored.
DEVICE void finish(float* values, const Sums& sums, int strip, int col, const Strip& place, const RowScales* scales,
                   const SideInputs& side, float alpha, float beta) {
  Scales<Scaling::none, true> unscaled{};
  float up[CHUNK_COLS / 2];
  scale_and_add<CHUNK_COLS>(values, &sums[strip][col / 2], place, alpha, scales[strip], unscaled, side.bias,
                            beta, side.residual);
  if constexpr (GATED)
    scale_and_add<CHUNK_COLS>(up, &sums[GATED][col / 2], place, alpha, scales[GATED], unscaled, side.up_bias,
                              0.f, side.residual);
#pragma unroll
  for (int i = 0; i < CHUNK_COLS / 2; ++i)
    values[i] = for_output<OUT>(activate<Activation::ACTIVATION>(values[i]) * (GATED ? up[i] : 1.f), side.out_scale);
}

extern "C" __global__ void __launch_bounds__(THREADS, PER_SM)
#if SHARERS * CLUSTER_K > 1
__cluster_dims__(kClusterSize, 1, 1)
#endif
mixed_gemm(const __grid_constant__ TensorMap map_x, const __grid_constant__ TensorMap map_codes,
           const __grid_constant__ TensorMap map_up, const __grid_constant__ TensorMap map_out, const Matrices<OUT> out,
           const __grid_constant__ SideInputs side, const Shape shape, const Schedule schedule,
           float alpha, float beta) {
  extern __shared__ __align__(1024) u8 shared[];
  u32 stages = __cvta_generic_to_shared(shared);
  int warp = warp_index(), rank = blockIdx.x % kClusterSize;
  Ring ring{stages + kBarriersAt, u32(rank - rank % SHARERS)};
  Sum cluster_sum{{ring.barriers + Ring::kBarrierBytes}, stages, rank / SHARERS, rank, SHARERS};

  if (warp == 0) {
    ring.init(kConsumerWarps);
    if (CLUSTER_K > 1 && lane_index() == 0) cluster_sum.init();
    fence_barrier_init();
    fence_async_proxy();
  } else if (threadIdx.x == 32 * kConsumerWarps) {
    map_codes.prefetch_self(), map_x.prefetch_self();
    if (GATED) map_up.prefetch_self();
    if (OUT_BY_TMA) map_out.prefetch_self();
  }
  __syncthreads();
  if (CLUSTER_K > 1 && threadIdx.x == 0) cluster_sum.expect();
  if constexpr (SHARERS > 1) cluster_sync();

  if (warp >= kConsumerWarps) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == 32 * kConsumerWarps) produce(map_x, map_codes, map_up, shape, schedule, ring, stages, rank);
    if constexpr (kClusterSize > 1) cluster_sync();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    Writer writer{map_out, out, stages + kChunksAt + warp * Writer::kWarpBytes};
    int index = blockIdx.x / kClusterSize;
    Tile tile(schedule, index, rank);
    CodeReader reader(warp);
    GroupFeed feed;
    feed.aim(side, tile, warp), feed.warm(shape, tile);
    wait_for_previous_grid();
    feed.load(shape, tile.k_begin);

    for (bool more = true; more;) {
      auto strip_at = [&, done = tile](int strip, int col) {
        return Strip{done.row + output_row(warp, strip), done.col + col, done.inner, done.outer, shape.n, shape.m};
      };
      for (int strip = 0; strip < kOutStrips; ++strip) {
        side.bias.prefetch<TOKENS>(strip_at(strip, 0));
        side.up_bias.prefetch<TOKENS>(strip_at(strip, 0));
        side.residual.prefetch<TOKENS>(strip_at(strip, 0));
      }
      if constexpr (kRanged) feed.find_ranges(shape);
      Sums sums = {};
      multiply(sums, feed, reader, shape, tile, ring, shared);
      RowScales scales[STRIPS];
#pragma unroll
      for (int i = 0; i < STRIPS; ++i) scales[i] = {feed.last_factor(2 * i), feed.last_factor(2 * i + 1)};

      // A cluster that splits K has one unit only. Otherwise the next tile's scales load during the epilogue.
      index += gridDim.x / kClusterSize;
      more = CLUSTER_K == 1 && index < schedule.units;
      if (more) tile = Tile(schedule, index, rank), feed.aim(side, tile, warp), feed.load(shape, tile.k_begin);
      if constexpr (CLUSTER_K > 1) {
        cluster_sync();  // every block is now done with its stages
        if (!cluster_sum.reduce(sums, warp)) break;
      }
#pragma unroll
      for (int strip = 0; strip < kOutStrips; ++strip) {
#pragma unroll
        for (int col = 0; col < TOKENS; col += CHUNK_COLS) {
          float values[CHUNK_COLS / 2];
          finish(values, sums, strip, col, strip_at(strip, col), scales, side, alpha, beta);
          writer.write(values, strip_at(strip, col));
        }
      }
    }
    writer.finish();
    // No block may leave while another can still arrive on its barriers.
    if constexpr (SHARERS > 1 && CLUSTER_K == 1) cluster_sync();
  }
}
