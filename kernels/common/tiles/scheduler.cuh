// Schedulers: which tile a cluster computes next.
#pragma once
#include "numbers.cuh"

// A unit of work is one cluster's tiles, for one matrix of the batch and one of so many splits of K.
struct Unit { int row, col, inner, outer, split, splits; };

// Where one of so many near-equal runs of `count` things begins. A run may be empty.
DEVICE int first_of_run(u32 run, u32 runs, u32 count) { return count / runs * run + min(run, count % runs); }

struct Schedule {
  int units, rows, cols, inner_batch, outer_batch, splits, k_tiles;
  int group;  // rows walked together, so that the units in flight form a square that L2 can hold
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
    u32 per_matrix = s.rows * s.cols, per_group = s.group * s.cols;
    u32 matrix = index / per_matrix, place = index % per_matrix;
    u32 band = place / per_group, within = place % per_group;
    u32 height = min(s.group, s.rows - int(band) * s.group);
    u32 col = within / height, slab = matrix / s.inner_batch;
    // Odd bands run backwards, and so start on the columns that are still in L2.
    return {int(band * s.group + within % height), int(band % 2 ? s.cols - 1 - col : col), int(matrix % s.inner_batch),
            int(slab % s.outer_batch), Splits ? int(slab / s.outer_batch) : 0, Splits ? s.splits : 1};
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
