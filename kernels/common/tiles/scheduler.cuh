// Schedulers: which tile a cluster computes next.
#pragma once
#include "numbers.cuh"

// A unit of work is one cluster's tiles, for one matrix of the batch and one split of K.
struct Unit { int row, col, inner, outer, split; };

// The host has turned it into a factor, for dividends under 2^31. The tensor cores would idle through a division.
struct Divisor {
  u32 value, factor, shift;

  DEVICE operator u32() const { return value; }
  friend DEVICE u32 operator/(u32 dividend, Divisor by) { return __umulhi(2 * dividend, by.factor) >> by.shift; }
};

// Rows of units are walked in bands, so that the units in flight form a square that L2 can hold.
template <class By> struct Bands {
  By units, rows, last_rows;  // of a band

  DEVICE Unit unit(u32 place, u32 all_rows, u32 cols) const {
    u32 band = place / units, within = place - band * u32(units), first = band * u32(rows);
    By height = first + u32(rows) <= all_rows ? rows : last_rows;
    u32 col = within / height;
    // Odd bands run backwards, and so start on the columns that are still in L2.
    return {int(first + within - col * u32(height)), int(band % 2 ? cols - 1 - col : col)};
  }
};

// Near-equal runs of things, of which the first `longer` have one more than `each`. A run may be empty.
struct Runs {
  u32 each, longer;

  DEVICE int first(u32 run) const { return each * run + min(run, longer); }
};

struct Schedule {
  int units, rows, cols;
  Divisor per_matrix, inner_batch, outer_batch;
  Bands<Divisor> bands;
  Runs k_tiles;  // of each part of K
};

struct Tile;

// A block's walk over the units: each cluster takes every so many.
template <class Scheduler> struct Strides {
  static constexpr int kBlocks = CLUSTER_ROWS * CLUSTER_COLS * CLUSTER_K;

  const typename Scheduler::Params& p;
  int index = blockIdx.x / kBlocks;

  DEVICE int next() const { return index + int(gridDim.x / kBlocks); }
  DEVICE void advance() { index = next(); }
  DEVICE void advance_producer() { advance(); }

  // Whether, from the stage at `k` on, this block has no more than so many terms to load.
  template <class Tile> DEVICE bool ends_within(int terms, const Tile& tile, int k) const {
    return tile.k_end - k <= terms && next() >= Scheduler::units(p);
  }
};

// The host has counted the units. A scheduler that counts them itself keeps `kBytes` of shared memory.
struct StaticScheduler {
  using Params = Schedule;
  using Tile = ::Tile;
  using Walk = Strides<StaticScheduler>;
  static constexpr int kBytes = 0;

  static DEVICE void count_units(const Schedule&) {}
  static DEVICE int units(const Schedule& schedule) { return schedule.units; }
};

// `Splits`: K may be split through a workspace.
template <bool Splits> struct DenseScheduler : StaticScheduler {
  static DEVICE Unit unit(const Schedule& s, u32 index) {
    u32 matrix = index / s.per_matrix, slab = matrix / s.inner_batch, split = Splits ? slab / s.outer_batch : 0;
    Unit unit = s.bands.unit(index - matrix * s.per_matrix.value, s.rows, s.cols);
    return {unit.row, unit.col, int(matrix - slab * s.inner_batch.value), int(slab - split * s.outer_batch.value), int(split)};
  }
};

// The squares of a lower triangle. It walks a rectangle, in which the triangle's short rows fill out its long ones.
struct TriangularScheduler : StaticScheduler {
  static DEVICE Unit unit(const Schedule& schedule, u32 index) {
    Unit unit = DenseScheduler<false>::unit(schedule, index);
    int half = schedule.cols / 2;
    if (unit.col >= half - unit.row) unit.row += half, unit.col = 2 * half - unit.col;
    else unit.row = half - 1 - unit.row;
    return unit;
  }
};
