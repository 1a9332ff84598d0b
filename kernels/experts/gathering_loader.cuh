// The loader of a grouped product. TMA brings in the weight, and all the producer's threads gather x's rows.
//
// `Weights` is the weight's half of it, with the main loop. x's rows are wgmma's columns. Those past a tile's last are
// stale, and reach no stored output.
#pragma once
#include "copy.cuh"
#include "grouped_scheduler.cuh"
#include "pipeline.cuh"
#include "tma.cuh"

// A stage starts with x, and if x has scales, it ends with those of each 128 terms.
template <class Weights> struct GatheringLoader : Weights {
  static constexpr int kCopiers = THREADS - 32 * kConsumerWarps;
  static constexpr bool kElected = false;
  static constexpr int kPanels = TILE_K * sizeof(ELEMENT) / 128;
  static constexpr bool kScaledX = sizeof(ELEMENT) == 1;

  struct Params : Weights::Params {
    const u8* x;
    const float* x_scales;
    const int* tokens;  // if GATHERS, the row of x for each column
    u32 x_stride, x_bytes;  // of a row
    u32 scale_stride, scale_step, last_k_block;
  };

  static DEVICE void warm(const Params& p, const Tile& tile) {
    typename Weights::Producer weights(p, tile);
#pragma unroll 1
    for (int k = 0; k < min(tile.k_end, p.warm_terms); k += TILE_K) weights.warm(k);
  }

  struct Producer {
    static constexpr int kAtOnce = kCopiers / 8;  // rows: eight threads copy a line
    static constexpr int kRows = ceil_div(TILE_COLS, kAtOnce), kScales = ceil_div(TILE_COLS, kCopiers);

    const Params& p;
    typename Weights::Producer weights;
    int thread, cols;
    u32 stride;
    u32 tokens[kRows], scale_tokens[kScales];

    DEVICE Producer(const Params& p, const RaggedTile& tile, Rank)
        : p(p), weights(p, tile), thread(threadIdx.x % kCopiers), cols(tile.cols), stride(p.x_stride) {
      auto token = [&](int col) { return GATHERS ? p.tokens[tile.col + min(col, cols - 1)] : tile.col + col; };
#pragma unroll
      for (int i = 0; i < kRows; ++i) tokens[i] = token(thread / 8 + i * kAtOnce);
#pragma unroll
      for (int i = 0; kScaledX && i < kScales; ++i) scale_tokens[i] = token(thread + i * kCopiers);
      weights.warm_scales(tile, thread, kCopiers);
    }

    DEVICE void warm(const Tile& tile, const Schedule&) const {
      if (SETTLED && thread == 0) GatheringLoader::warm(p, tile);
    }

    DEVICE void load(int k, u32 stage, Barrier landed) const {
      if (thread < 32 && is_elected()) weights.load(k, stage, landed);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        u32 byte = k * sizeof(ELEMENT) + panel * 128 + thread % 8 * 16;
        bool past_end = byte >= p.x_bytes;
        const u8* source = p.x + (past_end ? 0 : byte);
        asm("" : "+l"(source));  // so that each row's address is one multiply-add
        u32 first = stage + panel * TILE_COLS * 128 + swizzled<128>(16 * thread);
#pragma unroll
        for (int row = 0; row < TILE_COLS; row += kAtOnce)
          if (row + thread / 8 < cols)
            copy_vector((first ^ row % 8 * 16) + row * 128, source + u64(tokens[row / kAtOnce]) * stride, past_end);
      }
      if constexpr (kScaledX) {
#pragma unroll
        for (int i = 0; i < kPanels * kScales; ++i) {
          int panel = i / kScales, col = thread + i % kScales * kCopiers;
          const float* scales = p.x_scales + u64(min(k / 128 + panel, p.last_k_block)) * p.scale_step;
          if (col < cols)
            copy_word(stage + Weights::scale_at(panel, col),
                      scales + u64(scale_tokens[i % kScales]) * p.scale_stride);
        }
      }
      arrive_after_copies(landed);
    }
  };
};
