// What both of this shell's loaders do: copy a stage, and multiply weights in registers by its x.
//
// The product is transposed: the weight's rows lie on mma's 16-row axis, and x's rows are the columns. A stage holds x,
// in panels of 128 bytes a row, and then the weight. If GATED, a warp's later strips come from the up projection.
#pragma once
#include "lines.cuh"
#include "scales.cuh"
#include "tile.cuh"

constexpr int kPanelBytes = TILE_COLS * 128, kPanels = TILE_K * sizeof(ELEMENT) / 128;

struct CopyingLoader {
  static constexpr int kStrips = kOutStrips * (1 + GATED), kLineBytes = TILE_K * BITS / 8;
  static constexpr int kWeightAt = kPanels * kPanelBytes, kStageBytes = kWeightAt + (1 + GATED) * TILE_ROWS * kLineBytes;

  struct Params {
    Lines x, weight, up;
    Matrices<const float> x_scales;  // if it has 8 bits
    const int* tokens;               // if GATHERS, the row of x for each column
  };

  template <class Tile> static DEVICE int cols_of(const Tile& tile, const Shape& shape) {
    if constexpr (GROUPED) return tile.cols;
    else return min(shape.cols - tile.col, TILE_COLS);
  }

  // The row of x for one of a tile's columns, or for its last.
  template <class Tile> static DEVICE int token(const Params& p, const Shape& shape, const Tile& tile, int col) {
    col = tile.col + min(col, cols_of(tile, shape) - 1);
    return GATHERS ? p.tokens[col] : col;
  }

  template <class Sums> static DEVICE const float* chunk(const Sums& sums, int half, int strip, int col) {
    return &sums[half * kOutStrips + strip][col / 2];
  }

  struct Producer {
    BoxCopier<TILE_COLS, 128, THREADS, GATHERS> x;
    BoxCopier<TILE_ROWS, kLineBytes, THREADS> weights[1 + GATED];

    template <class Tile> DEVICE Producer(const Params& p, const Shape& shape, const Tile& tile)
        : x(p.x, tile.outer, tile.inner, tile.col, cols_of(tile, shape), threadIdx.x) {
#pragma unroll
      for (int half = 0; half <= GATED; ++half)
        weights[half] = {half ? p.up : p.weight, tile.outer, tile.inner, tile.row, shape.rows - tile.row, threadIdx.x};
#pragma unroll
      for (int i = 0; GATHERS && i < x.kCopies; ++i) x.gathered[i] = token(p, shape, tile, x.own_row(threadIdx.x, i));
    }

    DEVICE void stop() { x.rows_left = weights[0].rows_left = weights[GATED].rows_left = 0; }

    DEVICE void load(int k, u32 stage) const {
#pragma unroll
      for (int half = 0; half <= GATED; ++half) weights[half].copy(stage + kWeightAt + half * TILE_ROWS * kLineBytes, k / 8 * BITS);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) x.copy(stage + panel * kPanelBytes, k * sizeof(ELEMENT) + 128 * panel);
    }
  };

  // Those of x, for the 128 terms from `k` on.
  template <int Cols, class Tile>
  static DEVICE void load_x_scales(ColumnScales<Cols>& scales, const Params& p, const Shape& shape, const Tile& tile, int k) {
    scales.load([&](int col) { return p.x_scales.at(tile.outer, tile.inner, token(p, shape, tile, col), k / 128); });
  }

  // Weights of type `A` meet eight columns of x, from this byte of its rows on. `sums(strip)` names four sums.
  template <class A, int Steps, class Sums>
  static DEVICE void multiply_eight(Sums sums, const int (&weights)[kStrips][Steps][4], u32 stage, int col, int byte) {
    constexpr int kAtOnce = Steps > 1 ? 2 : 1;
    u32 own = swizzled<128>(lane_index() % 8 * 128 + lane_index() / 8 * 16);
#pragma unroll
    for (int step = 0; step < Steps; step += kAtOnce) {
      int x[2 * kAtOnce], at = byte + 32 * step;
      load_matrices<2 * kAtOnce>(x, stage + (own ^ at % 128) + at / 128 * kPanelBytes + col * 128);
#pragma unroll
      for (int i = 0; i < kAtOnce * kStrips; ++i)
        mma<A, ELEMENT>(sums(i % kStrips), weights[i % kStrips][step + i / kStrips], x[i / kStrips * 2], x[i / kStrips * 2 + 1]);
    }
  }

  template <class A, class Sum, int Count, int Steps>
  static DEVICE void sum_in_place(Sum (&sums)[kStrips][Count], const int (&weights)[kStrips][Steps][4], u32 stage, int byte) {
#pragma unroll
    for (int col = 0; col < 2 * Count; col += 8)
      multiply_eight<A>([&](int strip) { return sums[strip] + col / 2; }, weights, stage, col, byte);
  }

  // The tensor cores sum these terms alone, and one multiply-add scales that part and adds it in fp32.
  template <class A, int Count, int Steps, class OfColumns>
  static DEVICE void sum_and_promote(float (&sums)[kStrips][Count], const int (&weights)[kStrips][Steps][4], u32 stage,
                                     int byte, const float (&of_rows)[2 * kStrips], OfColumns of_columns) {
#pragma unroll
    for (int col = 0; col < 2 * Count; col += 8) {
      SUM part[kStrips][4] = {};
      multiply_eight<A>([&](int strip) { return part[strip]; }, weights, stage, col, byte);
      float2 pair = of_columns(col);
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i)
        sums[i / 4][col / 2 + i % 4] += part[i / 4][i % 4] * (of_rows[i / 2] * (i % 2 ? pair.y : pair.x));
    }
  }
};
