// The products' epilogue: scales, bias, residual, activation and gate, a chunk of a strip at a time.
#pragma once
#include "activation.cuh"
#include "strip_writer.cuh"
#include "tile.cuh"

struct FusedEpilogue {
  using Writer = StripWriter<OUT, CHUNK_COLS, CHUNK_SLOTS, OUT_TRANSPOSED, OUT_ALIGNED>;
  static constexpr int kWarpBytes = Writer::kWarpBytes;

  struct Params {
    TensorMap map;
    Matrices<OUT> out;
    Addend<BIAS, Access::BIAS_ACCESS> bias;
    Addend<UP_BIAS, Access::UP_BIAS_ACCESS> up_bias;
    Addend<RESIDUAL, Access::RESIDUAL_ACCESS> residual;
    const float* out_scale;
    float alpha, beta;

    DEVICE void prefetch_maps() const {
      if (Writer::kByTma) map.prefetch_self();
    }
  };

  const Params& p;
  const Shape shape;
  Writer writer;
  int warp;

  DEVICE FusedEpilogue(const Params& p, const Shape& shape, u32 chunks, int warp)
      : p(p), shape(shape), writer{p.map, p.out, chunks}, warp(warp) {}

  DEVICE void prefetch(const Tile& tile) const {
    for (int strip = 0; strip < kOutStrips; ++strip) {
      Strip place = tile.strip(shape, warp, strip);
      p.bias.prefetch<TILE_COLS>(place), p.up_bias.prefetch<TILE_COLS>(place), p.residual.prefetch<TILE_COLS>(place);
    }
  }

  // Half 0 of the sums and scales is the weight's, and if GATED, half 1 the up projection's.
  template <class Loader, class Sums, class Scales>
  DEVICE void store(const Sums& sums, const Scales& scales, const Tile& tile, const Schedule& schedule) {
#pragma unroll
    for (int strip = 0; strip < kOutStrips; ++strip) {
#pragma unroll
      for (int col = 0; col < TILE_COLS; col += CHUNK_COLS) {
        float values[CHUNK_COLS / 2], up[CHUNK_COLS / 2];
        Strip place = tile.strip(shape, warp, strip, col);
        scale_and_add<CHUNK_COLS>(values, Loader::chunk(sums, 0, strip, col), place, p.alpha, scales.of_rows(0, strip),
                                  scales.of_cols(0), p.bias, p.beta, p.residual);
        if constexpr (GATED)
          scale_and_add<CHUNK_COLS>(up, Loader::chunk(sums, 1, strip, col), place, p.alpha, scales.of_rows(1, strip),
                                    scales.of_cols(1), p.up_bias, 0.f, p.residual);
#pragma unroll
        for (int i = 0; i < CHUNK_COLS / 2; ++i)
          values[i] = for_output<OUT>(activate<Activation::ACTIVATION>(values[i]) * (GATED ? up[i] : 1.f), p.out_scale);
        place.outer += tile.split * schedule.outer_batch.value;  // where this split's partial sums go
        writer.write(values, place);
      }
    }
  }

  DEVICE void finish() const { writer.finish(); }
};
