// out = epilogue(A * B^T) on Hopper. hopper.py explains the design and defines the macros.
//
// A's rows lie on wgmma's 64-row axis and B's on its free axis. Which of x and the weight is A is
// the host's business: here there are only rows and columns. If GATED, the later half of B's tile comes
// from the up projection, so each thread holds both factors of its outputs.
#include "activation.cuh"
#include "cluster_sum.cuh"
#include "pipeline.cuh"
#include "scales.cuh"
#include "scheduler.cuh"
#include "strip_writer.cuh"
#include "wgmma.cuh"
#include "wgmma_instruction.cuh"

constexpr int kSharers = CLUSTER_ROWS * CLUSTER_COLS;
constexpr int kClusterSize = kSharers * CLUSTER_K;
constexpr int kConsumerWarps = 4 * CONSUMERS;
constexpr int kStrips = TILE_ROWS / 64 / CONSUMERS;
constexpr int kOutCols = TILE_COLS / (1 + GATED);
constexpr int kTerms = 32 / sizeof(ELEMENT);  // of K, in one wgmma

using TileA = OperandTile<ELEMENT, TILE_ROWS, TILE_K, A_K_MAJOR, CLUSTER_COLS>;
using TileB = OperandTile<ELEMENT, TILE_COLS, TILE_K, B_K_MAJOR, CLUSTER_ROWS, 1 + GATED>;
using Ring = Pipeline<STAGES, kSharers>;
using Sum = ClusterSum<SUM, CLUSTER_K, kConsumerWarps, kStrips, TILE_COLS / 2>;
using Writer = StripWriter<OUT, CHUNK_COLS, CHUNK_SLOTS, OUT_TRANSPOSED, OUT_BY_TMA>;
using Sums = SUM[kStrips][TILE_COLS / 2];
using ScalesA = Scales<Scaling::A_SCALING, false>;
using ScalesB = Scales<Scaling::B_SCALING, true>;
using Bias = Addend<BIAS, Access::BIAS_ACCESS>;
using UpBias = Addend<UP_BIAS, Access::UP_BIAS_ACCESS>;
using Residual = Addend<RESIDUAL, Access::RESIDUAL_ACCESS>;

// Shared memory: the stages, then each warp's chunks of output, then the barriers.
constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;
constexpr int kChunksAt = STAGES * kStageBytes;
constexpr int kBarriersAt = kChunksAt + kConsumerWarps * Writer::kWarpBytes;
static_assert(kBarriersAt + Ring::kBarrierBytes + 8 == SHARED_BYTES, "the host laid shared memory out otherwise");

struct SideInputs {
  ScalesA a_scales;
  ScalesB b_scales, up_scales;
  Bias bias;
  UpBias up_bias;
  Residual residual;
  const float* out_scale;
};

struct Shape {
  int rows, cols, last_k_block;
  int loaded_bytes;  // into each stage: less than it holds if an operand has fewer rows than its tile
  int a_outer_step, a_inner_step, b_outer_step, b_inner_step;  // 0 along a broadcast batch axis, else 1
};

// One block's share of a unit.
struct Tile {
  Unit unit;
  int row, col, k_begin, k_end;

  DEVICE Tile(const Schedule& schedule, int index, int rank) : unit(schedule[index]) {
    row = (unit.row * CLUSTER_ROWS + rank % CLUSTER_ROWS) * TILE_ROWS;
    col = (unit.col * CLUSTER_COLS + rank % kSharers / CLUSTER_ROWS) * kOutCols;
    int part = unit.split * CLUSTER_K + rank / kSharers, parts = schedule.splits * CLUSTER_K;
    k_begin = schedule.first_k_tile(part, parts) * TILE_K;
    k_end = schedule.first_k_tile(part + 1, parts) * TILE_K;
  }
};

DEVICE void produce(const TensorMap& map_a, const TensorMap& map_b, const TensorMap& map_up, const Shape& shape,
                    const Schedule& schedule, Ring ring, u32 stages, int rank) {
  int row_rank = rank % CLUSTER_ROWS, col_rank = rank % kSharers / CLUSTER_ROWS;
  u16 same_rows = 0, same_cols = ((1 << CLUSTER_ROWS) - 1) << (rank - row_rank);
  for (int i = 0; i < CLUSTER_COLS; ++i) same_rows |= 1 << (rank + (i - col_rank) * CLUSTER_ROWS);

  int first = blockIdx.x / kClusterSize;
  for (int index = first; index < schedule.units; index += gridDim.x / kClusterSize) {
    Tile tile(schedule, index, rank);
    const Unit& unit = tile.unit;
    TileA a{{&map_a}, tile.row, unit.inner * shape.a_inner_step, unit.outer * shape.a_outer_step, col_rank, same_rows};
    TileB b{{&map_b}, tile.col, unit.inner * shape.b_inner_step, unit.outer * shape.b_outer_step, row_rank, same_cols};
    if constexpr (GATED) b.maps[GATED] = &map_up;
    if (index == first) {
      wait_for_previous_grid();
      let_next_grid_start();  // its blocks can set up beside ours, and then wait for us in turn
    }
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += TILE_K, ring.advance()) {
      Barrier landed = ring.acquire(shape.loaded_bytes);
      u32 stage = stages + ring.stage * kStageBytes;
      a.load(k, stage, landed);
      b.load(k, stage + TileA::kBytes, landed);
    }
  }
}

// sums (+)= `Terms` terms of the stage, from `first_term` on, for the strip at `row`.
template <int Terms, bool Add> DEVICE void issue(SUM (&sums)[TILE_COLS / 2], u32 stage, int row, int first_term) {
#pragma unroll
  for (int term = 0; term < Terms; term += kTerms) {
    u64 a = TileA::descriptor(stage, row, first_term + term);
    u64 b = TileB::descriptor(stage + TileA::kBytes, 0, first_term + term);
    if (Add || term > 0) wgmma<true, !A_K_MAJOR, !B_K_MAJOR>(sums, a, b);
    else wgmma<false, !A_K_MAJOR, !B_K_MAJOR>(sums, a, b);
  }
}

// The tensor cores keep the sums from first term to last.
DEVICE void multiply(Sums& sums, const Tile& tile, Ring& ring, u32 stages, int first_row) {
  pin(sums);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += TILE_K, ring.advance()) {
    ring.wait_until_full();
    wgmma_fence();
#pragma unroll
    for (int term = 0; term < TILE_K; term += kTerms) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        issue<kTerms, true>(sums[strip], stages + ring.stage * kStageBytes, first_row + 64 * strip, term);
    }
    wgmma_commit();
    // This stage's products stay in flight, so the tensor cores never drain between stages.
    wgmma_wait<1>();
    if (k > tile.k_begin) ring.release(ring.previous());
  }
  wgmma_wait<0>();
  pin(sums);
  if (tile.k_end > tile.k_begin) ring.release(ring.previous());
}

// The tensor cores sum 128 terms at a time, and one multiply-add scales that part and adds it in fp32.
// While one warpgroup adds, the tensor cores work for another.
template <class Total>
DEVICE void multiply_and_promote(Total& sums, const Tile& tile, Ring& ring, u32 stages, int first_row,
                                 const SideInputs& side, const Strip& corner, int last_k_block) {
  SUM part[TILE_COLS / 2];
  ScaleFeed<Scaling::A_SCALING, false, kStrips> row_feed;
  ScaleFeed<Scaling::B_SCALING, true, kOutCols / 8> col_feeds[1 + GATED];
  const ScalesB* col_scales[] = {&side.b_scales, &side.up_scales};
  row_feed.load(side.a_scales, corner, tile.k_begin / 128, last_k_block);
#pragma unroll
  for (int half = 0; half <= GATED; ++half) col_feeds[half].load(*col_scales[half], corner, tile.k_begin / 128, last_k_block);
  // A lap is the feeds' round of four steps, if there are any, so that each step knows its place in it.
  constexpr int kLapTerms = ScalesA::kAlongK || ScalesB::kAlongK ? 512 : TILE_K;
#pragma unroll 1
  for (int lap = tile.k_begin; lap < tile.k_end; lap += kLapTerms) {
#pragma unroll
    for (int step = 0; step < kLapTerms / 128; ++step) {
      int term = step * 128 % TILE_K;
      if (term == 0 && lap + step * 128 >= tile.k_end) break;
      if (term == 0) ring.wait_until_full();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        pin(part);
        wgmma_fence();
        issue<128, false>(part, stages + ring.stage * kStageBytes, first_row + 64 * strip, term);
        wgmma_commit();
        if (strip == 0) {  // in the shadow of the products
          row_feed.advance(side.a_scales, corner, step, u32(lap) / 128, last_k_block);
#pragma unroll
          for (int half = 0; half <= GATED; ++half)
            col_feeds[half].advance(*col_scales[half], corner, step, u32(lap) / 128, last_k_block);
        }
        wgmma_wait<0>();
        pin(part);
        if (term + 128 == TILE_K && strip == kStrips - 1) ring.release(ring.stage), ring.advance();
#pragma unroll
        for (int i = 0; i < TILE_COLS / 2; ++i) {
          float col_factor = col_feeds[i / (kOutCols / 2)].factor(i % (kOutCols / 2) / 4, i % 2);
          sums[strip][i] += part[i] * (row_feed.factor(strip, i / 2 % 2) * col_factor);
        }
      }
    }
  }
}

// One chunk of a strip, from its sums to the values that are stored.
DEVICE void finish(float* values, const SUM* sums, const Strip& strip, const SideInputs& side, float alpha, float beta) {
  float up[CHUNK_COLS / 2];
  scale_and_add<CHUNK_COLS>(values, sums, strip, alpha, side.a_scales, side.b_scales, side.bias, beta, side.residual);
  if constexpr (GATED)
    scale_and_add<CHUNK_COLS>(up, sums + kOutCols / 2, strip, alpha, side.a_scales, side.up_scales, side.up_bias, 0.f,
                              side.residual);
#pragma unroll
  for (int i = 0; i < CHUNK_COLS / 2; ++i)
    values[i] = for_output<OUT>(activate<Activation::ACTIVATION>(values[i]) * (GATED ? up[i] : 1.f), side.out_scale);
}

extern "C" __global__ void __launch_bounds__(THREADS, PER_SM)
#if CLUSTER_ROWS * CLUSTER_COLS * CLUSTER_K > 1
__cluster_dims__(kClusterSize, 1, 1)
#endif
hopper_gemm(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
            const __grid_constant__ TensorMap map_up, const __grid_constant__ TensorMap map_out,
            const Matrices<OUT> out, const __grid_constant__ SideInputs side, const Shape shape,
            const Schedule schedule, float alpha, float beta) {
  extern __shared__ __align__(1024) unsigned char shared[];
  u32 stages = __cvta_generic_to_shared(shared);
  int warp = warp_index(), rank = blockIdx.x % kClusterSize;
  Ring ring{stages + kBarriersAt, u32(rank - rank % kSharers)};
  Sum cluster_sum{{ring.barriers + Ring::kBarrierBytes}, stages, rank / kSharers, rank, kSharers};

  if (warp == 0) {
    ring.init(kConsumerWarps);
    if (CLUSTER_K > 1 && lane_index() == 0) cluster_sum.init();
    fence_barrier_init();
    fence_async_proxy();
  } else if (threadIdx.x == 32 * kConsumerWarps) {
    map_a.prefetch_self(), map_b.prefetch_self();
    if (GATED) map_up.prefetch_self();
    if (OUT_BY_TMA) map_out.prefetch_self();
  }
  __syncthreads();
  if (CLUSTER_K > 1 && threadIdx.x == 0) cluster_sum.expect();
  if constexpr (kSharers > 1) cluster_sync();

  if (warp >= kConsumerWarps) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == 32 * kConsumerWarps) produce(map_a, map_b, map_up, shape, schedule, ring, stages, rank);
    if constexpr (kClusterSize > 1) cluster_sync();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    Writer writer{map_out, out, stages + kChunksAt + warp * Writer::kWarpBytes};
    int first_row = warp / 4 * 64 * kStrips;
    wait_for_previous_grid();

    for (int index = blockIdx.x / kClusterSize; index < schedule.units; index += gridDim.x / kClusterSize) {
      Tile tile(schedule, index, rank);
      auto strip_at = [&](int strip, int col) {
        return Strip{tile.row + first_row + 64 * strip + warp % 4 * 16, tile.col + col, tile.unit.inner,
                     tile.unit.outer, shape.rows, shape.cols};
      };
      side.b_scales.prefetch<kOutCols>(strip_at(0, 0));
      if constexpr (GATED) side.up_scales.prefetch<kOutCols>(strip_at(0, 0));
      for (int strip = 0; strip < kStrips; ++strip) {
        side.a_scales.prefetch<16>(strip_at(strip, 0));
        side.bias.prefetch<kOutCols>(strip_at(strip, 0));
        side.up_bias.prefetch<kOutCols>(strip_at(strip, 0));
        side.residual.prefetch<kOutCols>(strip_at(strip, 0));
      }

      Sums sums = {};
      if constexpr (PROMOTED)
        multiply_and_promote(sums, tile, ring, stages, first_row, side, strip_at(0, 0), shape.last_k_block);
      else multiply(sums, tile, ring, stages, first_row);
      if constexpr (CLUSTER_K > 1) {
        cluster_sync();  // such a cluster has one unit only, so every block is now done with its stages
        if (!cluster_sum.reduce(sums, warp)) break;
      }
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
        for (int col = 0; col < kOutCols; col += CHUNK_COLS) {
          float values[CHUNK_COLS / 2];
          Strip place = strip_at(strip, col);
          finish(values, &sums[strip][col / 2], place, side, alpha, beta);
          place.outer += tile.unit.split * schedule.outer_batch;  // where this split's partial sums go
          writer.write(values, place);
        }
      }
      if constexpr (CLUSTER_K > 1) break;
    }
    writer.finish();
    // No block may leave while another can still arrive on its barriers.
    if constexpr (kSharers > 1 && CLUSTER_K == 1) cluster_sync();
  }
}
