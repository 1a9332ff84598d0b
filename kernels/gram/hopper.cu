// out = x^T * x on Hopper. hopper.py explains the design and defines the macros.
#include "pipeline.cuh"
#include "scheduler.cuh"
#include "strip_writer.cuh"
#include "wgmma.cuh"
#include "wgmma_instruction.cuh"

constexpr int kConsumerWarps = 4 * CONSUMERS;

using TileA = OperandTile<ELEMENT, SIDE / CLUSTER, TILE_K, K_MAJOR, 1>;
using TileB = OperandTile<ELEMENT, SIDE, TILE_K, K_MAJOR, CLUSTER>;
using Ring = Pipeline<STAGES, CLUSTER>;
using Writer = StripWriter<ELEMENT, CHUNK_COLS, CHUNK_SLOTS, OUT_TRANSPOSED, OUT_BY_TMA>;
using Mirror = StripWriter<ELEMENT, CHUNK_COLS, CHUNK_SLOTS, MIRROR_TRANSPOSED, OUT_BY_TMA>;

// Shared memory: the stages, then each warp's chunks of output, then the barriers.
constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;
constexpr int kChunksAt = STAGES * kStageBytes;
constexpr int kBarriersAt = kChunksAt + kConsumerWarps * Writer::kWarpBytes;
static_assert(kBarriersAt + Ring::kBarrierBytes <= SHARED_BYTES, "the host laid shared memory out otherwise");

struct Shape {
  int n, loaded_bytes;
  int outer_step, inner_step;  // 0 along a broadcast batch axis, else 1
};

// The schedule walks a rectangle, in which the triangle's short rows fill out its long ones.
DEVICE Unit square_at(const Schedule& schedule, int index) {
  Unit unit = schedule[index];
  int half = schedule.cols / 2;
  if (unit.col >= half - unit.row) unit.row += half, unit.col = 2 * half - unit.col;
  else unit.row = half - 1 - unit.row;
  return unit;
}

DEVICE void produce(const TensorMap& map_a, const TensorMap& map_b, const Shape& shape, const Schedule& schedule,
                    Ring ring, u32 stages, int rank) {
  wait_for_previous_grid();
  let_next_grid_start();
  for (int index = blockIdx.x / CLUSTER; index < schedule.units; index += gridDim.x / CLUSTER) {
    Unit unit = square_at(schedule, index);
    int inner = unit.inner * shape.inner_step, outer = unit.outer * shape.outer_step;
    TileA a{{&map_a}, unit.row * SIDE + rank * (SIDE / CLUSTER), inner, outer, 0, 0};
    TileB b{{&map_b}, unit.col * SIDE, inner, outer, rank, (1 << CLUSTER) - 1};
#pragma unroll 1
    for (int step = 0; step < schedule.k_tiles; ++step, ring.advance()) {
      Barrier landed = ring.acquire(shape.loaded_bytes);
      u32 stage = stages + ring.stage * kStageBytes;
      a.load(step * TILE_K, stage, landed);
      b.load(step * TILE_K, stage + TileA::kBytes, landed);
    }
  }
}

DEVICE void multiply(float (&sums)[SIDE / 2], int steps, Ring& ring, u32 stages, int first_row) {
  pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    u32 stage = stages + ring.stage * kStageBytes;
    ring.wait_until_full();
    wgmma_fence();
#pragma unroll
    for (int term = 0; term < TILE_K; term += 16)
      wgmma<true, !K_MAJOR, !K_MAJOR>(sums, TileA::descriptor(stage, first_row, term),
                                      TileB::descriptor(stage + TileA::kBytes, 0, term));
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) ring.release(ring.previous());
  }
  wgmma_wait<0>();
  pin(sums);
  ring.release(ring.previous());
}

extern "C" __global__ void __launch_bounds__(THREADS, PER_SM)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
hopper_gram(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
            const __grid_constant__ TensorMap map_out, const __grid_constant__ TensorMap map_mirror,
            const Matrices<ELEMENT> out, const Matrices<ELEMENT> mirrored, const Shape shape, const Schedule schedule) {
  extern __shared__ __align__(1024) unsigned char shared[];
  u32 stages = __cvta_generic_to_shared(shared);
  int warp = warp_index(), rank = blockIdx.x % CLUSTER;
  Ring ring{stages + kBarriersAt, 0};
  if (warp == 0) {
    ring.init(kConsumerWarps);
    fence_barrier_init();
    fence_async_proxy();
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_sync();

  if (warp >= kConsumerWarps) {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == 32 * kConsumerWarps) produce(map_a, map_b, shape, schedule, ring, stages, rank);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    Writer writer{map_out, out, stages + kChunksAt + warp * Writer::kWarpBytes};
    wait_for_previous_grid();
    for (int index = blockIdx.x / CLUSTER; index < schedule.units; index += gridDim.x / CLUSTER) {
      Unit unit = square_at(schedule, index);
      float sums[SIDE / 2] = {};
      multiply(sums, schedule.k_tiles, ring, stages, warp / 4 * 64);
#pragma unroll
      for (int col = 0; col < SIDE; col += CHUNK_COLS) {
        int row = unit.row * SIDE + rank * (SIDE / CLUSTER) + warp * 16;
        Strip place{row, unit.col * SIDE + col, unit.inner, unit.outer, shape.n, shape.n};
        writer.write(&sums[col / 2], place);
        // A square on the diagonal is its own mirror image: both halves add the same products in the same order.
        if (unit.row == unit.col) continue;
        Mirror mirror{map_mirror, mirrored, writer.ring, writer.slot};
        mirror.write(&sums[col / 2], place);
        writer.slot = mirror.slot;
      }
    }
    writer.finish();
  }
  if constexpr (CLUSTER > 1) cluster_sync();  // no block may leave while another can still arrive on its barriers
}
