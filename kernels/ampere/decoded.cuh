// The loader of quantized weights, which are decoded in registers just as on Hopper, a BATCH of terms at a time.
#pragma once
#include "code_readers.cuh"
#include "loader.cuh"

struct DecodingLoader : CopyingLoader {
  struct Params : CopyingLoader::Params { Blocks blocks, up_blocks; };

  template <int Count, class Tile, class Ring>
  static DEVICE StripScales<kStrips> multiply(float (&sums)[kStrips][Count], const Params& p, const Shape& shape,
                                              const Tile& tile, Ring& ring, const u8* shared, int warp) {
    if (tile.k_begin == tile.k_end) return {};
    READER reader(warp);
    GroupFeed feed;
    ColumnScales<2 * Count> of_x;
    feed.aim(p.blocks, p.up_blocks, tile, warp), feed.load(shape, tile.k_begin), feed.warm(shape, tile);
    if constexpr (kRanged) feed.find_ranges(shape);
    if constexpr (kBytes) load_x_scales(of_x, p, shape, tile, 0);
    feed.load_factors(shape);
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += TILE_K) {
      u32 stage = ring.next();
      Codes codes[2 * kStrips];
      reader.read(codes, shared + stage, 0);
#pragma unroll
      for (int start = 0; start < TILE_K; start += BATCH) {
        int weights[kStrips][BATCH / kStepTerms][4], byte = start * sizeof(ELEMENT);
        decode_batch(weights, codes, feed, reader, shape, shared + stage, k, start);
        if constexpr (PROMOTED) {
          float of_rows[2 * kStrips];
#pragma unroll
          for (int i = 0; i < 2 * kStrips; ++i) of_rows[i] = feed.now[i].scale;
          sum_and_promote<WEIGHT>(sums, weights, ring.stages + stage, byte, of_rows, [](int) { return float2{1.f, 1.f}; });
        } else {
          sum_in_place<WEIGHT>(sums, weights, ring.stages + stage, byte);
        }
        if (start == 0) ring.advance();
      }
    }
    if constexpr (kBytes) of_x.apply(sums, sums);
    return StripScales<kStrips>::of([&](int i) { return feed.last_factor(i); });
  }
};
