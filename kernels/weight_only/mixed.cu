// x by a quantized weight. mixed.py explains the design.
#include "decoded_weights.cuh"
#include "epilogue.cuh"
#include "shell.cuh"

struct DecodingLoader : DecodedWeights {
  static constexpr int kCopiers = 0;
  static constexpr bool kElected = false;  // with few rows, an elected producer costs up to 5%

  struct Params : DecodedWeights::Params {
    TensorMap x;
    BatchSteps x_steps;

    DEVICE void prefetch_maps() const { DecodedWeights::Params::prefetch_maps(), x.prefetch_self(); }
  };

  static DEVICE const float* chunk(const float (&sums)[kStrips][kSumCols / 2], int half, int strip, int col) {
    return &sums[half * kOutStrips + strip][col / 2];
  }

  struct Producer {
    DecodedWeights::Producer weights;
    TileX x;

    DEVICE Producer(const Params& p, const Tile& tile, Rank rank)
        : weights(p, tile),
          x{{&p.x}, tile.col, tile.inner * p.x_steps.inner, tile.outer * p.x_steps.outer, rank.row(), rank.same_cols()} {}

    DEVICE void warm(const Tile& tile, const Schedule& schedule) const {
#pragma unroll 1
      for (int k = tile.k_begin; k < tile.k_end && k - tile.k_begin < weights.p.warm_terms; k += TILE_K) {
        weights.warm(k);
        // The rows of tiles take turns with x.
        if (k / TILE_K % schedule.rows == tile.row / (CLUSTER_ROWS * TILE_ROWS)) x.warm(k);
      }
    }

    DEVICE void load(int k, u32 stage, Barrier landed) const { weights.load(k, stage, landed), x.load(k, stage, landed); }
  };
};

HOPPER_KERNEL(mixed_gemm, DenseScheduler<false>, DecodingLoader, FusedEpilogue)
