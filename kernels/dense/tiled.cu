// out = epilogue(x * weight^T), the textbook way. tiled.py explains the design and defines the macros.
#include "activation.cuh"

constexpr int kSide = 16;  // a block is kSide x kSide threads
constexpr int kRows = BLOCK_M / kSide, kCols = BLOCK_N / kSide;

// Copies `Rows` rows by BLOCK_K terms to shared memory, with zeros past the edges. Neighbouring threads
// read neighbouring addresses. The spare column keeps their writes in different banks.
template <int Rows>
DEVICE void load_tile(float (&tile)[BLOCK_K][Rows + 1], const Matrices<const ELEMENT>& source,
                      const ELEMENT* corner, i64 rows_left, i64 terms_left) {
  bool along_k = source.col_stride <= source.row_stride;
  for (int i = threadIdx.x; i < Rows * BLOCK_K; i += kSide * kSide) {
    int row = along_k ? i / BLOCK_K : i % Rows, term = along_k ? i % BLOCK_K : i / Rows;
    bool inside = row < rows_left && term < terms_left;
    tile[term][row] = inside ? to_float(corner[row * source.row_stride + term * source.col_stride]) : 0.f;
  }
}

extern "C" __global__ void __launch_bounds__(kSide * kSide)
tiled_gemm(const Matrices<const ELEMENT> x, const Matrices<const ELEMENT> weight, const Matrices<OUT> out,
           const Matrices<const BIAS> bias, const Matrices<const RESIDUAL> residual,
           i64 m, i64 n, i64 k, i64 inner_batch, float alpha, float beta) {
  __shared__ float x_tile[BLOCK_K][BLOCK_M + 1], weight_tile[BLOCK_K][BLOCK_N + 1];

  i64 tiles_m = (m + BLOCK_M - 1) / BLOCK_M, tiles_n = (n + BLOCK_N - 1) / BLOCK_N;
  i64 first_row = blockIdx.x % tiles_m * BLOCK_M, first_col = blockIdx.x / tiles_m % tiles_n * BLOCK_N;
  i64 matrix = blockIdx.x / (tiles_m * tiles_n), outer = matrix / inner_batch, inner = matrix % inner_batch;
  int thread_row = threadIdx.x / kSide, thread_col = threadIdx.x % kSide;

  float sums[kRows][kCols] = {};
  for (i64 first_term = 0; first_term < k; first_term += BLOCK_K) {
    load_tile<BLOCK_M>(x_tile, x, x.at(outer, inner, first_row, first_term), m - first_row, k - first_term);
    load_tile<BLOCK_N>(weight_tile, weight, weight.at(outer, inner, first_col, first_term), n - first_col, k - first_term);
    __syncthreads();
    // kRows + kCols reads of shared memory feed kRows * kCols multiply-adds.
#pragma unroll 4
    for (int term = 0; term < BLOCK_K; ++term)
#pragma unroll
      for (int i = 0; i < kRows; ++i)
#pragma unroll
        for (int j = 0; j < kCols; ++j)
          sums[i][j] += x_tile[term][thread_row + i * kSide] * weight_tile[term][thread_col + j * kSide];
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kRows; ++i)
#pragma unroll
    for (int j = 0; j < kCols; ++j) {
      i64 row = first_row + thread_row + i * kSide, col = first_col + thread_col + j * kSide;
      if (row >= m || col >= n) continue;
      float value = alpha * sums[i][j];
      if (bias.data) value += to_float(*bias.at(outer, inner, row, col));
      if (residual.data) value += beta * to_float(*residual.at(outer, inner, row, col));
      *out.at(outer, inner, row, col) = from_float<OUT>(activate<Activation::ACTIVATION>(value));
    }
}
