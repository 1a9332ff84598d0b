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
  struct Params : Schedule {
    const int* counts;
    int guesses;  // that this block's first tile is the one that it would be if each group had just one
    int* tickets;  // unless FILLS: from 0, the units that blocks have claimed beyond their first
  };
  using Tile = RaggedTile;

  // Where each group starts, and where the last one ends.
  struct alignas(8) Start { int col, tile; };
  static constexpr int kGroups = GROUPS + FILLS, kClaims = 16, kBytes = (kGroups + 1) * sizeof(Start) + 4 * kClaims;
  static_assert(STAGES + 2 <= kClaims);
  static constexpr u32 kBand = 16;  // tiles of a group's columns that are walked together
  static constexpr int kEach = ceil_div(kGroups, 32);  // groups, of a lane

  static DEVICE Start* starts() {
    extern __shared__ __align__(1024) u8 shared[];
    return reinterpret_cast<Start*>(shared + SHARED_BYTES - kBytes);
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
    u32 tile = sum_before(tiles);
    if (lane_index() == 0) starts()[0] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      col += counts[i], tile += (counts[i] + TILE_COLS - 1) / TILE_COLS;
      if (first + i < kGroups) starts()[first + i + 1] = {int(col), int(tile)};
    }
  }

  // Before the counts are known.
  template <class Loader> static DEVICE void warm_likely_tile(const Params& p, const typename Loader::Params& operands) {
    GroupedUnit likely{{int(blockIdx.x % p.rows), 0, int(blockIdx.x / p.rows)}};
    if (!SETTLED && p.guesses && likely.inner < GROUPS) Loader::warm(operands, RaggedTile(likely, p, {}));
  }

  static DEVICE int units(const Params& p) { return starts()[kGroups].tile * p.rows; }

  // Tiles differ in width, so in a layer a block claims its next one when it is about to need it. Tiles that share rows
  // of the weight then start together, and meet them in L2. A tile's last stage tells the consumers of the claim.
  struct Claims {
    const Params& p;
    int index = blockIdx.x, count = 0, ticket = 0;

    DEVICE volatile int& slot() const { return reinterpret_cast<int*>(starts() + kGroups + 1)[count % kClaims]; }
    DEVICE int next() const { return __shfl_sync(~0u, slot(), 0); }
    DEVICE void advance() { index = next(), ++count; }

    // The producer loads the stage at `k` next. The next grid may start at once: it finds room as our blocks end.
    DEVICE bool ends_within(int, const Tile& tile, int k) {
      if (!is_first_producer()) return false;
      if (k == max(tile.k_end - 2 * TILE_K, 0)) ticket = atomicAdd(p.tickets, 1);
      if (k + TILE_K == tile.k_end) slot() = gridDim.x + ticket;
      return count == 0 && k == 0;
    }
    DEVICE void advance_producer() {
      asm volatile("bar.sync 1, %0;" ::"n"(THREADS - 32 * kConsumerWarps) : "memory");
      advance();
    }
  };
#if FILLS
  using Walk = Strides<GroupedScheduler>;
#else
  using Walk = Claims;
#endif

  // Called by a whole warp.
  static DEVICE GroupedUnit unit(const Params& p, int index) {
    int group = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) group += starts()[min(32 * i + lane_index() + 1, kGroups)].tile * p.rows <= index;
    group = __reduce_add_sync(~0u, group);
    Start start = starts()[group], end = starts()[group + 1];
    if (end.tile == start.tile + 1) return {{index - start.tile * p.rows, 0, group}, start.col, end.col - start.col};
    // Tiles that share rows of the weight run together.
    u32 tiles = end.tile - start.tile, steps = u32(end.col - start.col + COL_STEP - 1) / COL_STEP;
    Unit found = Bands<u32>{kBand * p.rows, kBand, tiles % kBand}.unit(index - start.tile * p.rows, tiles, p.rows);
    Runs widths{steps / tiles, steps % tiles};
    int first = start.col + COL_STEP * widths.first(found.row), last = start.col + COL_STEP * widths.first(found.row + 1);
    return {{found.col, 0, group}, first, min(last, end.col) - first};
  }
};
