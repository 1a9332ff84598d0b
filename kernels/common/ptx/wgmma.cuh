// Warpgroup matrix products, and the operand tiles that they read from shared memory.
// The instruction itself has one operand per accumulator register, so wgmma.py writes it.
#pragma once
#include "tma.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// An address as descriptors take it: without the block's rank in its cluster.
DEVICE u32 operand_address(const u8* shared) { return uniform(__cvta_generic_to_shared(shared) & 0x3ffff); }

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

  // A descriptor's low word, for the part from `row` (a multiple of 64) on of the tile at that `operand_address`. In
  // units of 16 bytes: its address, and the step between panels.
  struct Start { u32 word; };
  static DEVICE Start start(u32 tile, int row) { return {(tile >> 4) + offset(row, 0) + ((KMajor ? 1 : kPanelBytes >> 4) << 16)}; }

  // So many rows and terms further on. The high word has the step between groups of 8 lines, and the swizzle.
  static DEVICE u64 descriptor(Start start, int row, int k) { return start.word + offset(row, k) | u64(1024 >> 4 | 1u << 30) << 32; }
  static DEVICE u64 descriptor(u32 tile, int row, int k) { return descriptor(start(tile, 0), row, k); }

  static DEVICE u32 offset(int row, int k) {
    u32 along = KMajor ? k : row, line = KMajor ? row : k;
    return along / kLine * (kPanelBytes >> 4) + line * 8 + along % kLine * sizeof(T) / 16;
  }
};
