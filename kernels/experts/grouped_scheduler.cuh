// Tiles for groups of columns, whose sizes only the device knows. A group's weight is matrix `inner` of the batch.
//
// A group is cut into near-equal tiles, in steps of COL_STEP columns, so it is padded by less than one step. If FILLS,
// the columns after the last group are one more, with no terms.
#pragma once
#include "tile.cuh"

struct GroupedUnit : Unit { int first_col, cols; };

struct RaggedTile : Tile {
  int cols;  // that it really has

  DEVICE RaggedTile(const GroupedUnit& unit, const Schedule& schedule, Rank rank)
      : Tile(unit, schedule, rank), cols(unit.cols) {
    col = unit.first_col, inner = min(unit.inner, GROUPS - 1);
    if (FILLS && unit.inner == GROUPS) k_end = 0;
  }
};

struct GroupedScheduler {
  // Of the schedule, `rows` counts tiles, and `cols` the columns themselves.
  struct Params : Schedule { const int* counts; };
  using Tile = RaggedTile;

  // Where each group starts, and where the last one ends.
  struct alignas(8) Start { int col, tile; };
  static constexpr int kGroups = GROUPS + FILLS, kBytes = (kGroups + 1) * sizeof(Start);
  static constexpr int kEach = ceil_div(kGroups, 32);  // groups, of a lane

  static DEVICE Start* starts() {
    extern __shared__ __align__(1024) u8 shared[];
    return reinterpret_cast<Start*>(shared + SHARED_BYTES - kBytes);
  }

  // The sum over the lanes before this one, or `most` if that is less.
  static DEVICE u32 sum_before(u32 value, u32 most) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      u32 earlier = __shfl_up_sync(~0u, value, step);
      if (lane_index() >= step) value = min(value + earlier, most);
    }
    value = __shfl_up_sync(~0u, value, 1);
    return lane_index() ? value : 0;
  }

  // Called by a whole warp. SETTLED counts are older than the previous grid, which has waited for them.
  static DEVICE void count_units(const Params& p) {
    if (!SETTLED) wait_for_previous_grid();
    u32 counts[kEach], cols = 0, tiles = 0, most = p.cols, first = kEach * lane_index();
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      counts[i] = first + i < GROUPS ? min(max(p.counts[first + i], 0), p.cols) : FILLS * most;
#pragma unroll
    for (int i = 0; i < kEach; ++i) cols = min(cols + counts[i], most);
    u32 col = sum_before(cols, most), end = col;
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      end += counts[i] = min(counts[i], most - end), tiles += (counts[i] + TILE_COLS - 1) / TILE_COLS;
    u32 tile = sum_before(tiles, ~0u);
    if (lane_index() == 0) starts()[0] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      col += counts[i], tile += (counts[i] + TILE_COLS - 1) / TILE_COLS;
      if (first + i < kGroups) starts()[first + i + 1] = {int(col), int(tile)};
    }
  }

  static DEVICE int units(const Params& p) { return starts()[kGroups].tile * p.rows; }

  // Called by a whole warp.
  static DEVICE GroupedUnit unit(const Params& p, int index) {
    int group = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) group += starts()[min(32 * i + lane_index() + 1, kGroups)].tile * p.rows <= index;
    group = __reduce_add_sync(~0u, group);
    Start start = starts()[group], end = starts()[group + 1];
    // Tiles that share rows of the weight run together.
    Schedule own{0, end.tile - start.tile, p.rows, 1, 1, 1, 0, p.group};
    Unit found = DenseScheduler<false>::unit(own, index - start.tile * p.rows);
    u32 steps = u32(end.col - start.col + COL_STEP - 1) / COL_STEP;
    int first = start.col + COL_STEP * first_of_run(found.row, own.rows, steps);
    int last = start.col + COL_STEP * first_of_run(found.row + 1, own.rows, steps);
    return {{found.col, 0, group, 0, 0, 1}, first, min(last, end.col) - first};
  }
};
