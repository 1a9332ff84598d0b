// A grouped product of 16-bit x by quantized weights. hopper.py explains the design.
#if INTERLEAVED
#define READER WordReader
#else
#define READER SharedReader
#endif

#include "decoded_weights.cuh"
#include "gathering_loader.cuh"
#include "ragged_epilogue.cuh"
#include "shell.cuh"

struct DecodedExperts : DecodedWeights {
  struct Params : DecodedWeights::Params { Shape weight_shape; };

  struct Producer : DecodedWeights::Producer {
    const Shape& shape;

    DEVICE Producer(const Params& p, const Tile& tile) : DecodedWeights::Producer(p, tile), shape(p.weight_shape) {}

    // A tile's scales are read just once, so they would come from DRAM. The producer runs far enough ahead to fetch them.
    DEVICE void warm_scales(const Tile& tile, int thread, int threads) const {
#pragma unroll 1
      for (int i = thread; i < (1 + GATED) * TILE_ROWS; i += threads) {
        Blocks blocks = (i < TILE_ROWS ? p.blocks : p.up_blocks).of(0, tile.inner);
        int row = min(tile.row + i % TILE_ROWS, shape.rows - 1);
        asm volatile("prefetch.global.L1 [%0];" ::"l"(Blocks::find(blocks.scales, row, 0)));  // needed at once
#pragma unroll 1
        for (u32 term = ZEROS ? 0 : Blocks::kWarmTerms; term < shape.k; term += Blocks::kWarmTerms) blocks.warm(row, term);
      }
    }
  };
};

HOPPER_KERNEL(grouped_gemm, GroupedScheduler, GatheringLoader<DecodedExperts>, RaggedEpilogue)
