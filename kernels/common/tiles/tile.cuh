// How a block and its cluster divide the output, in either shell. parts.py defines the macros.
//
// Rows lie on wgmma's 64-row axis, and columns on its free one. Which of x and the weight gives the rows is the
// host's business. A cluster is CLUSTER_ROWS by CLUSTER_COLS tiles, CLUSTER_K times over for as many parts of K.
#pragma once
#include "addends.cuh"
#include "scheduler.cuh"

constexpr int kSharers = CLUSTER_ROWS * CLUSTER_COLS;
constexpr int kClusterSize = kSharers * CLUSTER_K;
constexpr int kConsumerWarps = 4 * CONSUMERS;
constexpr int kOutStrips = TILE_ROWS / 64 / CONSUMERS;  // of 64 rows, for each warpgroup

struct Shape { int rows, cols, k; };

// A kernel's one argument. parts.py fills it by name.
template <class Scheduler, class Loader, class Epilogue> struct ShellParams {
  typename Loader::Params operands;
  typename Epilogue::Params output;
  Shape shape;
  typename Scheduler::Params schedule;
};

DEVICE bool is_first_producer() { return threadIdx.x == 32 * kConsumerWarps; }

// Where a warp's 16 rows of a strip start within the tile.
DEVICE int row_in_tile(int warp, int strip) { return (warp / 4 * kOutStrips + strip) * 64 + warp % 4 * 16; }

// The same within a stage's weights, where the up projection's rows follow the gate's.
DEVICE int staged_row(int warp, int strip) { return strip / kOutStrips * TILE_ROWS + row_in_tile(warp, strip % kOutStrips); }

// A block's place in its cluster.
struct Rank {
  int value;

  DEVICE int row() const { return value % CLUSTER_ROWS; }
  DEVICE int col() const { return value % kSharers / CLUSTER_ROWS; }
  DEVICE int part() const { return value / kSharers; }

  // The blocks that need the same columns, or the same rows, as masks for a multicast.
  DEVICE u16 same_cols() const { return (1 << CLUSTER_ROWS) - 1 << value - row(); }
  DEVICE u16 same_rows() const {
    u16 mask = 0;
    for (int i = 0; i < CLUSTER_COLS; ++i) mask |= 1 << value + (i - col()) * CLUSTER_ROWS;
    return mask;
  }
};

// One block's share of a unit.
struct Tile {
  int row, col, inner, outer, split, k_begin, k_end;

  DEVICE Tile(const Unit& unit, const Schedule& schedule, Rank rank)
      : row((unit.row * CLUSTER_ROWS + rank.row()) * TILE_ROWS), col((unit.col * CLUSTER_COLS + rank.col()) * TILE_COLS),
        inner(unit.inner), outer(unit.outer), split(unit.split) {
    int part = unit.split * CLUSTER_K + rank.part();
    k_begin = schedule.k_tiles.first(part) * TILE_K, k_end = schedule.k_tiles.first(part + 1) * TILE_K;
  }

  DEVICE Strip strip(const Shape& shape, int warp, int strip, int first_col = 0) const {
    return {row + row_in_tile(warp, strip), col + first_col, inner, outer, shape.rows, shape.cols};
  }
};

// What to multiply each batch index by: 0 where one matrix serves the whole axis.
struct BatchSteps { int outer, inner; };
