// The factors by which each step's sums are promoted: products of the scales that change along K.
//
// A round is four steps of 128 terms. Four lanes need the same factors, so they share the loads, a round ahead, and
// trade by shuffle. They multiply before they trade: a multiplication that waited for a shuffle would hold up the next
// wgmma. `prepare` runs under each strip's products, and whatever of it outlasts them idles the tensor cores.
#pragma once
#include "scales.cuh"

// For scales of any kind and strides. Each lane loads all that one step needs.
template <Scaling A, Scaling B, int Strips> struct StridedFactors {
  using Rows = ScaleFeed<A, false, Strips>;
  using Cols = ScaleFeed<B, true, TILE_COLS / 8>;
  static constexpr bool kActive = Rows::kActive || Cols::kActive;
  static constexpr int kRuns = Cols::kActive ? Cols::kCount : 1, kRowsApart = 1 + (A == Scaling::group);

  Rows rows;
  Cols cols[1 + GATED];
  float now[1 + GATED][kRuns][kRowsApart];

  DEVICE void start(const Scales<A, false>& a, const Scales<B, true> (&b)[2], const Strip& corner, int k, int last_k_block) {
    rows.aim(a, corner), cols[0].aim(b[0], corner);
    if (GATED) cols[GATED].aim(b[1], corner);
    load(k / 128, last_k_block);
  }

  DEVICE void prepare(int step, int strip, int lap, int k_end, int last_k_block) {
    if (step == 0 && strip == 0) rows.begin_round(), cols[0].begin_round(), cols[GATED].begin_round();
    trade(step, strip);
    // The branch keeps the addresses' arithmetic from coming between the products.
    if (step == 0 && strip == 0 && lap + 512 < k_end) load(u32(lap) / 128 + 4, last_k_block);
  }

  DEVICE float of_sum(int strip, int i) const {
    int half = i / (TILE_COLS / 2), pair = i % (TILE_COLS / 2) / 4, row = i / 2 % 2;
    if constexpr (Cols::kByColumn) return rows.factor(strip, row) * cols[half].factor(pair, i % 2);
    else return kActive ? now[half][2 * pair / Cols::kShare % kRuns][row % kRowsApart] : 1.f;
  }

 private:
  DEVICE void load(int k_block, int last_k_block) {
    rows.load(k_block, last_k_block), cols[0].load(k_block, last_k_block);
    if (GATED) cols[GATED].load(k_block, last_k_block);
  }

  DEVICE void trade(int step, int strip) {
    if constexpr (Cols::kByColumn) {
      if (strip == 0) rows.trade(step), cols[0].trade(step);
      if (strip == 0 && GATED) cols[GATED].trade(step);
    } else if constexpr (kActive) {
#pragma unroll
      for (int i = 0; i < (1 + GATED) * kRuns * kRowsApart; ++i) {
        int row = i % kRowsApart, run = i / kRowsApart % kRuns, half = i / kRowsApart / kRuns;
        now[half][run][row] = Rows::of_step(rows.own(2 * strip + row) * cols[half].own(run * Cols::kShare), step);
      }
    }
  }
};

// For rows in groups by columns in blocks, where a round's scales are one aligned vector. Each lane loads all four steps
// of one factor in four: for the largest tile two loads, where strides would take five, and their addresses.
template <Scaling A, Scaling B, int Strips> struct VectorFactors {
  static constexpr bool kActive = true;
  static constexpr int kRunCols = 4 * ScaleFeed<B, true, TILE_COLS / 8>::kShare, kRuns = TILE_COLS / kRunCols;
  static constexpr int kRows = 2 * Strips, kCount = (1 + GATED) * kRuns * kRows, kOwn = ceil_div(kCount, 4);

  const float4 *row, *cols[kOwn];
  float4 next_row, next_cols[kOwn];
  float own[kOwn][4], now[kCount];

  DEVICE void start(const Scales<A, false>& a, const Scales<B, true> (&b)[2], const Strip& corner, int k, int last_k_block) {
    int lane = lane_index(), own_row = lane % kRows;
    row = reinterpret_cast<const float4*>(a.at(corner, own_row / 2 * 64 + own_row % 2 * 8 + lane / 4, 0));
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      // Any column of the run will do. Were it the same in all lanes, ptxas would wait for the load, to make it uniform.
      int run = min(4 * i + lane % 4, kCount - 1) / kRows, col = run % kRuns * kRunCols + lane % 8;
      cols[i] = reinterpret_cast<const float4*>(run < kRuns ? b[0].at(corner, col, 0) : b[GATED].at(corner, col, 0));
    }
    load(u32(k) / 512);
  }

  DEVICE void prepare(int step, int strip, int lap, int k_end, int last_k_block) {
    if (step == 0 && strip == 0) begin_round();
    trade(step, strip);
    if (step == Strips - 1 && strip == 0) load(u32(min(lap + 512, k_end - 512)) / 512);
    // Never taken. Without a branch here, ptxas moves some shuffles past the wait for the products.
    if (last_k_block < 0) asm volatile("nanosleep.u32 1; bar.sync 5;" ::: "memory");
  }

  DEVICE float of_sum(int strip, int i) const { return now[2 * i / kRunCols * kRows + 2 * strip + i / 2 % 2]; }

 private:
  DEVICE void load(u32 round) {
    next_row = __ldca(row + round);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) next_cols[i] = __ldca(cols[i] + round);
  }

  DEVICE void begin_round() {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      float4 col = next_cols[i];
      own[i][0] = next_row.x * col.x, own[i][1] = next_row.y * col.y, own[i][2] = next_row.z * col.z, own[i][3] = next_row.w * col.w;
    }
    pin(own);
  }

  DEVICE void trade(int step, int strip) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (i % kRows / 2 == strip) now[i] = __shfl_sync(~0u, own[i / 4][step], i % 4, 4);
  }
};
