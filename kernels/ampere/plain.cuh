// The loader of weights that the tensor cores take as they are: 16-bit floats, FP8 and int8. A stage is one panel deep.
#pragma once
#include "loader.cuh"

struct PlainLoader : CopyingLoader {
  using WeightScales = Scales<Scaling::SCALING, false>;
  static constexpr bool kScaledX = sizeof(ELEMENT) == 1;

  struct Params : CopyingLoader::Params { WeightScales scales, up_scales; };

  template <int Count, class Tile, class Ring>
  static DEVICE StripScales<kStrips> multiply(float (&sums)[kStrips][Count], const Params& p, const Shape& shape,
                                              const Tile& tile, Ring& ring, const u8*, int warp) {
    float of_rows[2 * kStrips];
    ColumnScales<2 * Count> of_x;
    auto load_scales = [&](int k) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const WeightScales& scales = i < 2 * kOutStrips ? p.scales : p.up_scales;
        Strip strip = tile.strip(shape, warp, i / 2 % kOutStrips);
        of_rows[i] = Scaling::SCALING == Scaling::none ? 1.f : *scales.at(strip, lane_index() / 4 + i % 2 * 8, k / 128);
      }
      if (kScaledX) load_x_scales(of_x, p, shape, tile, k);
    };
    if (tile.k_begin == tile.k_end) return {};
    load_scales(tile.k_begin);

    SUM whole[kStrips][Count] = {};
    u32 own = kWeightAt + swizzled<128>((staged_row(warp, 0) + lane_index() % 16) * 128 + lane_index() / 16 * 16);
#pragma unroll 1
    for (int k = tile.k_begin; k < tile.k_end; k += TILE_K) {
      constexpr int kSteps = PROMOTED ? 4 : 2;
      u32 stage = ring.stages + ring.next();
#pragma unroll
      for (int byte = 0; byte < 128; byte += 32 * kSteps) {
        int weights[kStrips][kSteps][4];
#pragma unroll
        for (int i = 0; i < kSteps * kStrips; ++i)
          load_matrices<4>(weights[i % kStrips][i / kStrips],
                           stage + (own ^ byte + i / kStrips * 32) + staged_row(0, i % kStrips) * 128);
        if constexpr (!PROMOTED) sum_in_place<WEIGHT>(whole, weights, stage, byte);
        else sum_and_promote<WEIGHT>(sums, weights, stage, byte, of_rows, [&](int col) { return of_x.of_pair(col); });
        if (byte == 0) ring.advance();
      }
      if (PROMOTED && ALONG_K) load_scales(min(k + TILE_K, shape.k - 1));
    }

    if constexpr (!PROMOTED && kScaledX) of_x.apply(sums, whole);
#pragma unroll
    for (int i = 0; !kScaledX && i < kStrips * Count; ++i) sums[i / Count][i % Count] = whole[i / Count][i % Count];
    return StripScales<kStrips>::of([&](int i) { return PROMOTED ? 1.f : of_rows[i]; });
  }
};
