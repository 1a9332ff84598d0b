// out = epilogue(A * B^T) on Hopper. hopper.py explains the design and defines the macros.
//
// A's rows lie on wgmma's 64-row axis and B's on its free axis. Which of x and the weight is A is
// the host's business: here there are only rows and columns.
#include "cluster_sum.cuh"
#include "pipeline.cuh"
#include "scheduler.cuh"
#include "strip_writer.cuh"
#include "wgmma.cuh"
#include "wgmma_instruction.cuh"

constexpr int kSharers = CLUSTER_ROWS * CLUSTER_COLS;
constexpr int kClusterSize = kSharers * CLUSTER_K;
constexpr int kConsumerWarps = 4 * CONSUMERS;
constexpr int kStrips = TILE_ROWS / 64 / CONSUMERS;

using TileA = OperandTile<ELEMENT, TILE_ROWS, TILE_K, A_K_MAJOR, CLUSTER_COLS>;
using TileB = OperandTile<ELEMENT, TILE_COLS, TILE_K, B_K_MAJOR, CLUSTER_ROWS>;
using Ring = Pipeline<STAGES, kSharers>;
using Sum = ClusterSum<CLUSTER_K, kConsumerWarps, kStrips, TILE_COLS / 2>;
using Writer = StripWriter<OUT, CHUNK_COLS, CHUNK_SLOTS, OUT_TRANSPOSED, OUT_BY_TMA>;
using Bias = Addend<BIAS, Access::BIAS_ACCESS>;
using Residual = Addend<RESIDUAL, Access::RESIDUAL_ACCESS>;
using Sums = float[kStrips][TILE_COLS / 2];

// Shared memory: the stages, then each warp's chunks of output, then the barriers.
constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;
constexpr int kChunksAt = STAGES * kStageBytes;
constexpr int kBarriersAt = kChunksAt + kConsumerWarps * Writer::kWarpBytes;
static_assert(kBarriersAt + Ring::kBarrierBytes + 8 == SHARED_BYTES, "the host laid shared memory out otherwise");

struct Shape {
  int rows, cols;
  int loaded_bytes;  // into each stage: less than it holds if an operand has fewer rows than its tile
  int a_outer_step, a_inner_step, b_outer_step, b_inner_step;  // 0 along a broadcast batch axis, else 1
};

// One block's share of a unit.
struct Tile {
  Unit unit;
  int row, col, k_begin, k_end;

  DEVICE Tile(const Schedule& schedule, int index, int rank) : unit(schedule[index]) {
    row = (unit.row * CLUSTER_ROWS + rank % CLUSTER_ROWS) * TILE_ROWS;
    col = (unit.col * CLUSTER_COLS + rank % kSharers / CLUSTER_ROWS) * TILE_COLS;
    int part = unit.split * CLUSTER_K + rank / kSharers, parts = schedule.splits * CLUSTER_K;
    k_begin = schedule.first_k_tile(part, parts) * TILE_K;
    k_end = schedule.first_k_tile(part + 1, parts) * TILE_K;
  }
};

DEVICE void produce(const TensorMap& map_a, const TensorMap& map_b, const Shape& shape, const Schedule& schedule,
                    Ring ring, u32 stages, int rank) {
  int row_rank = rank % CLUSTER_ROWS, col_rank = rank % kSharers / CLUSTER_ROWS;
  u16 same_rows = 0, same_cols = ((1 << CLUSTER_ROWS) - 1) << (rank - row_rank);
  for (int i = 0; i < CLUSTER_COLS; ++i) same_rows |= 1 << (rank + (i - col_rank) * CLUSTER_ROWS);

  int first = blockIdx.x / kClusterSize;
  for (int index = first; index < schedule.units; index += gridDim.x / kClusterSize) {
    Tile tile(schedule, index, rank);
    const Unit& unit = tile.unit;
    TileA a{map_a, tile.row, unit.inner * shape.a_inner_step, unit.outer * shape.a_outer_step, col_rank, same_rows};
    TileB b{map_b, tile.col, unit.inner * shape.b_inner_step, unit.outer * shape.b_outer_step, row_rank, same_cols};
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

DEVICE void multiply(Sums& sums, const Tile& tile, Ring& ring, u32 stages, int first_row) {
#pragma unroll
  for (int i = 0; i < kStrips * TILE_COLS / 2; ++i) sums[i / (TILE_COLS / 2)][i % (TILE_COLS / 2)] = 0.f;
  pin(sums);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += TILE_K, ring.advance()) {
    u32 stage = stages + ring.stage * kStageBytes;
    ring.wait_until_full();
    wgmma_fence();
#pragma unroll
    for (int term = 0; term < TILE_K; term += 16) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        wgmma<!A_K_MAJOR, !B_K_MAJOR>(sums[strip], TileA::descriptor(stage, first_row + 64 * strip, term),
                                      TileB::descriptor(stage + TileA::kBytes, 0, term));
    }
    wgmma_commit();
    // This stage's products stay in flight, so the tensor cores never drain between stages.
    wgmma_wait<1>();
    if (k > tile.k_begin) ring.release_previous();
  }
  wgmma_wait<0>();
  pin(sums);
  if (tile.k_end > tile.k_begin) ring.release_previous();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
#if CLUSTER_ROWS * CLUSTER_COLS * CLUSTER_K > 1
__cluster_dims__(kClusterSize, 1, 1)
#endif
hopper_gemm(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
            const __grid_constant__ TensorMap map_out, const Matrices<OUT> out, const Bias bias,
            const Residual residual, const Shape shape, const Schedule schedule, float alpha, float beta) {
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
    if (OUT_BY_TMA) map_out.prefetch_self();
  }
  __syncthreads();
  if constexpr (kSharers > 1) cluster_sync();

  if (warp >= kConsumerWarps) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == 32 * kConsumerWarps) produce(map_a, map_b, shape, schedule, ring, stages, rank);
    if constexpr (kClusterSize > 1) cluster_sync();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    Epilogue<Bias, Residual, Activation::ACTIVATION> epilogue{bias, residual, alpha, beta};
    Writer writer{map_out, out, stages + kChunksAt + warp * Writer::kWarpBytes};
    int first_row = warp / 4 * 64 * kStrips;
    wait_for_previous_grid();

    for (int index = blockIdx.x / kClusterSize; index < schedule.units; index += gridDim.x / kClusterSize) {
      Tile tile(schedule, index, rank);
      // Partial sums of split s are written as matrices s * outer_batch onward.
      auto strip_at = [&](int strip, int col) {
        return Strip{tile.row + first_row + 64 * strip + warp % 4 * 16, tile.col + col, tile.unit.inner,
                     tile.unit.split * schedule.outer_batch + tile.unit.outer, shape.rows, shape.cols};
      };
      for (int strip = 0; strip < kStrips; ++strip) epilogue.prefetch<TILE_COLS>(strip_at(strip, 0));

      Sums sums;
      multiply(sums, tile, ring, stages, first_row);
      if constexpr (CLUSTER_K > 1) {
        cluster_sync();  // such a cluster has one unit only, so every block is now done with its stages
        if (!cluster_sum.reduce(sums, warp)) break;
      }
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
        for (int col = 0; col < TILE_COLS; col += CHUNK_COLS) {
          epilogue.apply<CHUNK_COLS>(&sums[strip][col / 2], strip_at(strip, col));
          writer.write(&sums[strip][col / 2], strip_at(strip, col));
        }
      }
      if constexpr (CLUSTER_K > 1) break;
    }
    writer.finish();
    // No block may leave while another can still arrive on its barriers.
    if constexpr (kSharers > 1 && CLUSTER_K == 1) cluster_sync();
  }
}
