// One warp's ring of stages in decode.cu. A stage is boxes of codes side by side: the weight's, then the up projection's.
#pragma once
#include "lines.cuh"
#include "tma.cuh"

constexpr int kHalves = 1 + GATED, kTileRows = 16 * STRIPS / kHalves;
constexpr int kStep = BITS == 16 ? 256 : 512;  // terms of K
constexpr int kLineBytes = BITS == 3 ? 96 : 128, kBoxBytes = kTileRows * kLineBytes;
constexpr int kBoxes = kStep * BITS / 8 / kLineBytes, kStageBytes = kHalves * kBoxes * kBoxBytes;

// In both kinds, `corner(box)` says where a step's boxes start. `fetch` is called for each slot in turn, or else `skip`.
#if __CUDA_ARCH__ == 900
using CodeMap = TensorMap;

struct WarpRing {
  const CodeMap &codes, &up;
  u32 stages, barriers;

  DEVICE WarpRing(const CodeMap& codes, const CodeMap& up, u32 stages, u32 barriers, int)
      : codes(codes), up(up), stages(stages), barriers(barriers) {}

  static DEVICE void prefetch_maps(const CodeMap& codes, const CodeMap& up) {
    codes.prefetch_self();
    if (GATED) up.prefetch_self();
  }

  // `warm_first` runs in one lane.
  template <class Warm> DEVICE void init(Warm warm_first) const {
    if (!is_elected()) return;
    prefetch_maps(codes, up);
    for (int slot = 0; slot < STAGES; ++slot) landed(slot).init(1);
    fence_async_proxy();
    warm_first();
  }

  template <class Corners> DEVICE void warm(Corners corner) const {
#pragma unroll
    for (int box = 0; box < kHalves * kBoxes; ++box) map_of(box).warm(corner(box % kBoxes));
  }

  template <class Corners> DEVICE void fetch(int slot, Corners corner) const {
    if (!is_elected()) return;
    landed(slot).arrive_expecting(kStageBytes);
#pragma unroll
    for (int box = 0; box < kHalves * kBoxes; ++box)
      map_of(box).load<CHAINED>(corner(box % kBoxes), stages + slot * kStageBytes + box * kBoxBytes, landed(slot));
  }

  DEVICE void skip(int) const {}
  DEVICE void wait(int slot, u32 phase) const { landed(slot).wait(phase); }

 private:
  DEVICE Barrier landed(int slot) const { return {barriers + 8 * slot}; }
  DEVICE const CodeMap& map_of(int box) const { return box < kBoxes ? codes : up; }
};
#else
using CodeMap = Lines;

struct WarpRing {
  const CodeMap &codes, &up;
  u32 stages;
  int rows;

  DEVICE WarpRing(const CodeMap& codes, const CodeMap& up, u32 stages, u32, int rows)
      : codes(codes), up(up), stages(stages), rows(rows) {}

  static DEVICE void prefetch_maps(const CodeMap&, const CodeMap&) {}
  template <class Warm> DEVICE void init(Warm) const {}
  template <class Corners> DEVICE void warm(Corners) const {}

  template <class Corners> DEVICE void fetch(int slot, Corners corner) const {
#pragma unroll
    for (int box = 0; box < kHalves * kBoxes; ++box) {
      Corner at = corner(box % kBoxes);
      BoxCopier<kTileRows, kLineBytes, 32>(box < kBoxes ? codes : up, at.outer, at.inner, at.slow, rows - at.slow, lane_index())
          .copy(stages + slot * kStageBytes + box * kBoxBytes, at.fast);
    }
    commit_copies();
  }

  // A wait counts the groups that came after its own.
  DEVICE void skip(int slots) const {
    for (int slot = 0; slot < slots; ++slot) commit_copies();
  }
  DEVICE void wait(int, u32) const { wait_for_groups<STAGES - 1>(), __syncwarp(); }
};
#endif
