// The shell of products on chips without wgmma: one tile for each block, whose warps all load and all multiply.
//
// Its schedulers and epilogues are those of the Hopper shell, and so is the way in which warps divide a tile.
#pragma once
#include "copy.cuh"
#include "tile.cuh"

// Keeps all stages but one loading. One barrier for each says both that it has landed, and that the last is free.
template <class Producer, int StageBytes> struct CopyRing {
  Producer producer;
  u32 stages;
  int k, k_end;  // of what is left to load
  u32 stage = 0;

  DEVICE void fill() {
#pragma unroll 1
    for (int slot = 0; slot < STAGES - 1; ++slot) load(slot);
  }

  // Where the next stage starts.
  DEVICE u32 next() {
    WB_MARK("waiting for loads");
    wait_for_groups<STAGES - 2>();
    __syncthreads();
    if constexpr (!kLate) {
      WB_MARK("loading");
      load(previous());
    }
    WB_MARK("multiplying");
    return stage * StageBytes;
  }

  // Once in each stage, after its first products.
  DEVICE void advance() {
    if (kLate) load(previous());
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }

 private:
  // Where decoding and products take the time, and not memory, the copies issue among a stage's first products.
  static constexpr bool kLate = DECODED && TILE_COLS >= 64;

  DEVICE u32 previous() const { return stage == 0 ? STAGES - 1 : stage - 1; }

  DEVICE void load(u32 slot) {
    if (k >= k_end) producer.stop();  // a branch around the copies would keep products from issuing among them
    producer.load(k, stages + slot * StageBytes), k += TILE_K;
    commit_copies();  // even if empty, since a wait counts groups
  }
};

template <class Scheduler, class Loader, class Epilogue> struct AmpereShell {
  using Params = ShellParams<Scheduler, Loader, Epilogue>;
  using Tile = typename Scheduler::Tile;
  using Ring = CopyRing<typename Loader::Producer, Loader::kStageBytes>;

  // Shared memory: the stages, which the epilogue takes over, and then the scheduler's.
  static_assert(STAGES * Loader::kStageBytes + Scheduler::kBytes <= SHARED_BYTES, "the host laid shared memory out otherwise");
  static_assert(kConsumerWarps * Epilogue::kWarpBytes <= STAGES * Loader::kStageBytes);

  // It is compiled for each of the WIDTHS of sums that a tile can need, and runs the narrowest that will do.
  template <int Cols, int... Wider>
  static DEVICE void compute(const Params& p, const Tile& tile, Ring& ring, Epilogue& epilogue, const u8* shared, int warp) {
    if constexpr (sizeof...(Wider) > 0)
      if (tile.cols > Cols) return compute<Wider...>(p, tile, ring, epilogue, shared, warp);
    float sums[Loader::kStrips][Cols / 2] = {};
    auto scales = Loader::multiply(sums, p.operands, p.shape, tile, ring, shared, warp);
    WB_MARK("epilogue");
    __syncthreads();
    epilogue.template store<Loader>(sums, scales, tile, p.schedule);
  }

  static DEVICE void run(const Params& p) {
    extern __shared__ __align__(1024) u8 shared[];
    u32 stages = __cvta_generic_to_shared(shared);
    int warp = warp_index();
    follow_previous_grid();
    if constexpr (Scheduler::kBytes > 0) {
      if (warp == 0) Scheduler::count_units(p.schedule);
      __syncthreads();
      if (blockIdx.x >= Scheduler::units(p.schedule)) return;  // the host launched for the most that there can be
    }
    const Tile tile{Scheduler::unit(p.schedule, blockIdx.x), p.schedule, Rank{0}};
    Ring ring{{p.operands, p.shape, tile}, stages, tile.k_begin, tile.k_end};
    ring.fill();
    Epilogue epilogue{p.output, p.shape, stages + warp * Epilogue::kWarpBytes, warp};
    epilogue.prefetch(tile);
    compute<WIDTHS>(p, tile, ring, epilogue, shared, warp);
  }
};
