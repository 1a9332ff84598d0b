// The epilogue of a grouped product: scales, its group's bias, and the activation or the gate.
//
// A tile ends where another group's begins, so TMA cannot store it. If IN_VECTORS, a warp turns 16 columns at a time
// in shared memory, and each lane stores 16 bytes. INTERLEAVES_OUT orders each 32 outputs as interleave.py does.
#pragma once
#include "activation.cuh"
#include "grouped_scheduler.cuh"
#include "matrices.cuh"

struct RaggedEpilogue {
  static constexpr int kWarpBytes = UNSWAPS ? 2048 : 512 * IN_VECTORS;

  // By the kernel's axes: the output's rows are the columns here.
  struct Params {
    Matrices<OUT> out;
    Matrices<const BIAS> bias, up_bias;

    DEVICE void prefetch_maps() const {}
  };

  const Params& p;
  const Shape shape;
  u32 chunk;
  int warp;

  DEVICE RaggedEpilogue(const Params& p, const Shape& shape, u32 chunk, int warp)
      : p(p), shape(shape), chunk(chunk), warp(warp) {}

  DEVICE const BIAS* bias_at(int half, const Strip& strip, int row) const {
    return (half ? p.up_bias : p.bias).at(0, strip.inner, min(strip.row + row, strip.rows - 1), 0);
  }

  DEVICE void prefetch(const Tile& tile) const {
    for (int i = 0; BIASED && i < kOutStrips * (1 + GATED); ++i)
      warm(bias_at(i / kOutStrips, tile.strip(shape, warp, i % kOutStrips), lane_index() % 16));
  }

  template <class Loader, class Sums, class Scales>
  DEVICE void store(const Sums& sums, const Scales& scales, const RaggedTile& tile, const Schedule&) const {
    constexpr int kCols = 2 * sizeof(sums[0]) / sizeof(float);
    if constexpr (UNSWAPS && kCols == TILE_COLS) return store_unswapped(sums, tile);
#pragma unroll
    for (int strip = 0; strip < kOutStrips; ++strip) {
      Strip place = tile.strip(shape, warp, strip);
      float factors[1 + GATED][2] = {}, biases[1 + GATED][2] = {};
#pragma unroll
      for (int i = 0; i < 2 * (1 + GATED) && (!FILLS || tile.k_end); ++i) {
        int row = lane_index() / 4 + i % 2 * 8;
        factors[i / 2][i % 2] = scales.of_rows(i / 2, strip).after(place, row);
        if (BIASED) biases[i / 2][i % 2] = to_float(*bias_at(i / 2, place, row));
      }
      auto scaled = [&](int half, int i) {
        float value = sums[half * kOutStrips + strip][i] * factors[half][i / 2 % 2];
        return BIASED ? value + biases[half][i / 2 % 2] : value;
      };
      auto value = [&](int i) { return activated(scaled(0, i), scaled(GATED, i)); };
      if constexpr (IN_VECTORS && kCols % 16 == 0) store_vectors<kCols>(value, place, tile.cols);
      else store_elements<kCols>(value, place, tile.cols);
    }
  }

  DEVICE void finish() const {}

 private:
  static DEVICE float activated(float value, float up) {
    return GATED ? gated<Activation::ACTIVATION>(value, up) : activate<Activation::ACTIVATION>(value);
  }

  template <int Cols, class Value> DEVICE void store_elements(Value value, const Strip& strip, int cols) const {
    int first_row = strip.row + lane_index() / 4, first_col = lane_index() % 4 * 2;
    int place = !INTERLEAVES_OUT ? first_row : first_row & -32 | (first_row & 4) * 4 | (first_row & 1) * 8 |
                                                   (first_row & 16) / 4 | (first_row & 2) / 2;
    OUT* first = p.out.at(0, 0, place, strip.col + first_col);
#pragma unroll
    for (int i = 0; i < Cols / 2; ++i) {
      int row = i / 2 % 2 * 8, col = i / 4 * 8 + i % 2;
      if (first_row + row < strip.rows && first_col + col < cols)
        first[(INTERLEAVES_OUT ? row / 4 : row) * p.out.row_stride + col * p.out.col_stride] = from_float<OUT>(value(i));
    }
  }

  // Where the upper or lower eight rows of a column lie in the chunk.
  DEVICE u32 staged(int col, int lower) const { return chunk + (col / 8 * 2 + lower) * 128 + (col ^ 4 * lower) % 8 * 16; }

  // Lays the 16 by 16 outputs whose sums start at `first` into the chunk, where each lane has named 16 bytes.
  template <bool Turned, class Value> static DEVICE void stage_square(Value value, int first, u32 own) {
    auto pair = [&](int i) { return pack<OUT>(value(first + 2 * i), value(first + 2 * i + 1)); };
    store_matrices<Turned>(own, {pair(0), pair(1), pair(2), pair(3)});
  }

  // A square is stored once the next is under way, so that no one waits for shared memory.
  template <int Cols, class Value> DEVICE void store_vectors(Value value, const Strip& strip, int cols) const {
    int lane = lane_index(), row = strip.row + lane % 2 * 8;
    u32 written = staged(lane % 8 + lane / 16 * 8, lane / 8 % 2), read = staged(lane / 2, lane % 2);
    OUT* target = p.out.at(0, 0, row, strip.col + lane / 2);
    uint4 vectors[Cols / 16];
#pragma unroll
    for (int i = 0; i <= Cols / 16; ++i) {
      if (i < Cols / 16) {
        stage_square<true>(value, 8 * i, written), __syncwarp();
        vectors[i] = read_vector(read), __syncwarp();
      }
      if (i > 0 && row < strip.rows && 16 * (i - 1) + lane / 2 < cols) write_vector(target, vectors[i - 1]);
      if (i > 0) target += 16 * p.out.col_stride;
    }
  }

  // A warp has all rows of 16 columns, so it stores whole lines. There is no bias, and no scale is left.
  template <class Sums> DEVICE void store_unswapped(const Sums& sums, const RaggedTile& tile) const {
    int lane = lane_index(), first_row = tile.row + lane % 8 * 8, first_col = 16 * warp + lane / 8;
    OUT* first = p.out.at(0, 0, first_row, tile.col + first_col);
    auto value = [&](int i) { return activated(sums[i / 64][i % 64], sums[1][i % 64]); };
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row += 64) {
      uint4 vectors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        stage_square<false>(value, row / 2 + 8 * i, chunk + swizzled<128>(lane % 16 * 128 + lane / 16 * 16 + 32 * i));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) vectors[i] = read_vector(chunk + swizzled<128>(512 * i + 16 * lane));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (first_row + row < shape.rows && first_col + 4 * i < tile.cols)
          write_vector(first + row + 4 * i * p.out.col_stride, vectors[i]);
    }
  }
};
