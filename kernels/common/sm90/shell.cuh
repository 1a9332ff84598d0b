// The shell of every product on Hopper: persistent blocks, a producer, and consumer warpgroups.
//
// It owns the barriers, the warps' roles and the loop over tiles. Three parts do the rest:
//   Scheduler   which tile is next                                  scheduler.cuh, experts/
//   Loader      how the operands reach the tensor cores             direct_loader.cuh, weight_only/mixed.cu, experts/
//   Epilogue    what happens to the sums, and how they are stored   epilogue.cuh, gram/hopper.cu, experts/
#pragma once
#include "cluster_sum.cuh"
#include "copy.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

template <class Scheduler, class Loader, class Epilogue> struct Shell {
  using Params = ShellParams<Scheduler, Loader, Epilogue>;
  using Tile = typename Scheduler::Tile;
  using Walk = typename Scheduler::Walk;
  using Sum = ClusterSum<typename Loader::Sum, CLUSTER_K, kConsumerWarps, Loader::kStrips, Loader::kSumCols / 2>;

  // Shared memory: the stages, then each warp's chunks of output, the barriers, and the scheduler's.
  static constexpr int kChunksAt = STAGES * Loader::kStageBytes;
  static constexpr int kBarriersAt = kChunksAt + kConsumerWarps * Epilogue::kWarpBytes;
  static_assert(kBarriersAt + Ring::kBarrierBytes + 8 + Scheduler::kBytes == SHARED_BYTES,
                "the host laid shared memory out otherwise");

  static DEVICE int first_unit() { return blockIdx.x / kClusterSize; }
  static DEVICE int units(const Params& p) { return Scheduler::units(p.schedule); }
  static DEVICE Tile tile_at(const Params& p, int index, Rank rank) {
    return {Scheduler::unit(p.schedule, index), p.schedule, rank};
  }

  static DEVICE void produce(const Params& p, Ring ring, u32 stages, Rank rank) {
    for (Walk walk{p.schedule}; walk.index < units(p); walk.advance_producer()) {
      Tile tile = tile_at(p, walk.index, rank);
      typename Loader::Producer producer(p.operands, tile, rank);
      if (walk.index == first_unit()) {
        producer.warm(tile, p.schedule);
        WB_MARK("waiting for the last kernel", "producer");
        wait_for_previous_grid();
        if (!Loader::kLastTerms) let_next_grid_start();  // its blocks can set up beside ours, and then wait for us
      }
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end; k += TILE_K, ring.advance()) {
        if (Loader::kLastTerms && walk.ends_within(Loader::kLastTerms, tile, k)) let_next_grid_start();
        Barrier landed = ring.acquire(p.operands.loaded_bytes, !Loader::kCopiers || is_first_producer());
        producer.load(k, stages + ring.stage * Loader::kStageBytes, landed);
      }
    }
    WB_MARK("idle");
    if (Loader::kCopiers) wait_for_copies();
  }

  // A consumer warp's walk over its tiles.
  struct Consumer {
    const Params& p;
    const Sum& cluster_sum;
    const u8* shared;
    int warp;
    Rank rank;
    Ring ring;
    Epilogue epilogue{p.output, p.shape, u32(__cvta_generic_to_shared(shared)) + kChunksAt + warp * Epilogue::kWarpBytes, warp};
    Tile next = tile_at(p, first_unit(), rank);
    typename Loader::Consumer loader{p.operands, p.shape, next, warp};

    // It is compiled for each of the WIDTHS of sums that a tile can need, and runs the narrowest that will do.
    template <int Cols, int... Wider> DEVICE void compute(const Tile& tile, const Walk& walk) {
      if constexpr (sizeof...(Wider) > 0)
        if (__any_sync(~0u, tile.cols > Cols)) return compute<Wider...>(tile, walk);
      typename Loader::Sum sums[Loader::kStrips][Cols / 2] = {};
      auto scales = loader.multiply(sums, tile, ring, shared);
      WB_MARK("epilogue");
      if constexpr (CLUSTER_K > 1) {
        cluster_sync();  // every block is now done with its stages
        if (!cluster_sum.reduce(sums, warp)) return;
      } else if constexpr (Loader::kLooksAhead) {
        if (int index = walk.next(); index < units(p)) loader.look_ahead(next = tile_at(p, index, rank));
      }
      epilogue.template store<Loader>(sums, scales, tile, p.schedule);
    }

    DEVICE void run() {
      WB_MARK("waiting for the last kernel", "consumer");
      wait_for_previous_grid();
      WB_MARK("setting up");
      loader.start(next);
      for (Walk walk{p.schedule}; walk.index < units(p); walk.advance()) {
        const Tile tile = Loader::kLooksAhead ? next : tile_at(p, walk.index, rank);
        epilogue.prefetch(tile);
        compute<WIDTHS>(tile, walk);
        if constexpr (CLUSTER_K > 1) break;  // such a cluster has one unit only
      }
      epilogue.finish();
    }
  };

  static DEVICE void run(const Params& p) {
    extern __shared__ __align__(1024) u8 shared[];
    u32 stages = uniform(__cvta_generic_to_shared(shared));
    int warp = warp_index();
    Rank rank{int(blockIdx.x % kClusterSize)};
    Ring ring{stages + kBarriersAt, u32(rank.value - rank.value % kSharers)};
    Sum cluster_sum{{ring.barriers + Ring::kBarrierBytes}, stages, rank.part(), rank.value, kSharers};

    if (warp == 0) {
      ring.init(kConsumerWarps, Loader::kCopiers);
      if (CLUSTER_K > 1 && lane_index() == 0) cluster_sum.init();
      fence_barrier_init();
      fence_async_proxy();
    } else if (is_first_producer()) {
      p.operands.prefetch_maps(), p.output.prefetch_maps();
      if constexpr (Scheduler::kBytes > 0) Scheduler::template warm_likely_tile<Loader>(p.schedule, p.operands);
    }
    if (Scheduler::kBytes && warp == 1) Scheduler::count_units(p.schedule);
    __syncthreads();
    // The host could not count the units, so it launched blocks for the most that there can be.
    if (Scheduler::kBytes && first_unit() >= units(p)) return wait_for_previous_grid();
    if (CLUSTER_K > 1 && threadIdx.x == 0) cluster_sum.expect();
    if constexpr (kSharers > 1) cluster_sync();

    if (warp >= kConsumerWarps) {
      if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
      if (Loader::kCopiers || (Loader::kElected ? warp == kConsumerWarps && is_elected() : is_first_producer()))
        produce(p, ring, stages, rank);
      if constexpr (kClusterSize > 1) cluster_sync();
    } else {
      if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
      Consumer{p, cluster_sum, shared, warp, rank, ring}.run();
      // No block may leave while another can still arrive on its barriers.
      if constexpr (kSharers > 1 && CLUSTER_K == 1) cluster_sync();
    }
  }
};

#if CLUSTER_ROWS * CLUSTER_COLS * CLUSTER_K > 1
#define CLUSTER_DIMS __cluster_dims__(kClusterSize, 1, 1)
#else
#define CLUSTER_DIMS
#endif

#define HOPPER_KERNEL(name, ...)                                                  \
  extern "C" __global__ void __launch_bounds__(THREADS, PER_SM) CLUSTER_DIMS name( \
      const __grid_constant__ Shell<__VA_ARGS__>::Params params) {                \
    Shell<__VA_ARGS__>::run(params);                                              \
  }
