// Warpgroup matrix products, and the operand tiles that they read from shared memory.
// The instruction itself has one operand per accumulator register, so wgmma.py writes it.
#pragma once
#include "tma.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// One stage of an operand: `Extent` rows by `Depth` terms of K, kept as panels of swizzled 128-byte
// lines. Lines run along K if `KMajor`, else along the rows, as they do in global memory.
// Each of the `Sharers` blocks that need this tile loads its share of every panel for all of them.
// With two `Halves`, the later half of the rows comes from a second matrix.
template <class T, int Extent, int Depth, bool KMajor, int Sharers, int Halves = 1> struct OperandTile {
  static constexpr int kLine = 128 / sizeof(T);
  static constexpr int kPanels = ceil_div(KMajor ? Depth : Extent, kLine);
  static constexpr int kLines = KMajor ? Extent : Depth;
  static constexpr int kPanelBytes = kLines * 128;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static constexpr int kShare = kLines / Halves / Sharers;

  const TensorMap* maps[Halves];
  int row, inner, outer;
  int sharer;
  u16 sharer_ranks;

  DEVICE Corner corner(int k, int panel) const {
    return {(KMajor ? k : row) + panel * kLine, (KMajor ? row : k) + sharer * kShare, inner, outer};
  }

  DEVICE void warm(int k) const {
#pragma unroll
    for (int box = 0; box < kPanels * Halves; ++box) maps[box % Halves]->warm(corner(k, box / Halves));
  }

  template <bool Once = false> DEVICE void load(int k, u32 tile, Barrier landed) const {
#pragma unroll
    for (int box = 0; box < kPanels * Halves; ++box) {
      int panel = box / Halves, half = box % Halves;
      const TensorMap& map = *maps[half];
      u32 target = tile + panel * kPanelBytes + (half * Sharers + sharer) * kShare * 128;
      if constexpr (Sharers == 1) map.load<Once>(corner(k, panel), target, landed);
      else map.multicast(corner(k, panel), target, landed, sharer_ranks);
    }
  }

  // Names the part of the tile that starts at `row` (a multiple of 64) and term `k`. In units of 16
  // bytes: its address, the step between panels, the step between groups of 8 lines; then the swizzle.
  static DEVICE u64 descriptor(u32 tile, int row, int k) {
    int along = KMajor ? k : row, line = KMajor ? row : k;
    u32 offset = along / kLine * kPanelBytes + line * 128 + along % kLine * sizeof(T);
    u32 low = ((tile & 0x3ffff) >> 4) + (offset >> 4) + ((KMajor ? 1 : kPanelBytes >> 4) << 16);
    return low | u64(1024 >> 4 | 1u << 30) << 32;
  }
};
