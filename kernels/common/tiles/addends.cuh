// What is read beside the operands (bias, residual), laid onto the accumulator registers of wgmma and mma.
//
// A warp holds strips of 16 rows. Of every 8 columns, lane l holds columns 2 * (l % 4) and the
// next, in row l / 4 (registers 0 and 1) and in row l / 4 + 8 (registers 2 and 3).
#pragma once
#include "sync.cuh"

// Where a strip starts, and the size of the matrix that it lies in.
struct Strip { int row, col, inner, outer, rows, cols; };

// What is known of an addend's strides at compile time. `pairs`: neighbouring columns load as one.
enum class Access { absent, per_row, per_col, pairs, any };

template <class T, Access Kind> struct Addend {
  Matrices<const T> matrices;

  // Edges are clamped, not masked: what is read there is never stored.
  DEVICE const T* at(const Strip& strip, int row, int col) const {
    row = min(strip.row + row, strip.rows - 1);
    col = min(strip.col + col, strip.cols - (Kind == Access::pairs ? 2 : 1));
    if constexpr (Kind == Access::per_row) return matrices.at(0, 0, row, 0);
    else if constexpr (Kind == Access::per_col) return matrices.at(0, 0, 0, col);
    else if constexpr (Kind == Access::pairs) return matrices.at(strip.outer, strip.inner, row, 0) + col;
    else return matrices.at(strip.outer, strip.inner, row, col);
  }

  DEVICE void add_to(float* pair, float factor, const Strip& strip, int row, int col) const {
    if constexpr (Kind != Access::absent) {
      struct alignas(2 * sizeof(T)) Pair { T first, second; } loaded;
      if constexpr (Kind == Access::pairs) loaded = *reinterpret_cast<const Pair*>(at(strip, row, col));
      else loaded = {*at(strip, row, col), *at(strip, row, col + 1)};
      pair[0] += factor * to_float(loaded.first);
      pair[1] += factor * to_float(loaded.second);
    }
  }

  // Issued before the main loop, so that the epilogue does not wait on DRAM. No two lanes ask for the same bytes.
  template <int Cols> DEVICE void prefetch(const Strip& strip) const {
    constexpr int rows = Kind == Access::per_col ? 1 : 16, runs = Kind == Access::per_row ? 1 : ceil_div(Cols, 32);
    if constexpr (Kind != Access::absent) {
      for (int i = lane_index(); i < rows * runs; i += 32) warm(at(strip, i % rows, i / rows * 32));
    }
  }
};

// values = alpha * row scale * column scale * sums + bias + beta * residual
template <int Cols, class Sum, class RowScales, class ColScales, class Bias, class Residual>
DEVICE void scale_and_add(float* values, const Sum* sums, const Strip& strip, float alpha, const RowScales& row_scales,
                          const ColScales& col_scales, const Bias& bias, float beta, const Residual& residual) {
#pragma unroll
  for (int i = 0; i < Cols / 2; i += 2) {
    int row = lane_index() / 4 + i % 4 * 4, col = i / 4 * 8 + lane_index() % 4 * 2;
    float row_factor = alpha * row_scales.after(strip, row);
    values[i] = float(sums[i]) * row_factor * col_scales.after(strip, col);
    values[i + 1] = float(sums[i + 1]) * row_factor * col_scales.after(strip, col + 1);
    bias.add_to(values + i, 1.f, strip, row, col);
    residual.add_to(values + i, beta, strip, row, col);
  }
}
