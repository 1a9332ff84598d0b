// Where a weight's scales and zero points are. A block has BLOCK_ROWS rows and GROUP terms; 0 is the whole axis.
#pragma once
#include "codes.cuh"

// As loaded. It becomes a Group only when it is needed, so that nothing waits for the load.
struct StoredGroup {
  SCALE scale;
  u8 zero;

  DEVICE Group ready() const { return {scale, zero}; }
};

struct Blocks {
  Matrices<const SCALE> scales;
  Matrices<const u8> zeros;

  template <class T> static DEVICE T* find(const Matrices<T>& values, int outer, int inner, u32 row, u32 term) {
    constexpr u32 kRows = BLOCK_ROWS ? BLOCK_ROWS : ~0u, kTerms = GROUP ? GROUP : ~0u;
    return values.at(outer, inner, BLOCK_ROWS ? row / kRows : 0, GROUP ? term / kTerms : 0);
  }

  DEVICE StoredGroup load(int outer, int inner, int row, int term) const {
    return {*find(scales, outer, inner, row, term), ZEROS ? *find(zeros, outer, inner, row, term) : u8(0)};
  }

  DEVICE void warm(int outer, int inner, int row, int term) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(find(scales, outer, inner, row, term)));
    if (ZEROS) asm volatile("prefetch.global.L2 [%0];" ::"l"(find(zeros, outer, inner, row, term)));
  }

  // The terms whose scales fill a sector of L2.
  static constexpr int kWarmTerms = GROUP && GROUP < 1 << 20 ? GROUP * 32 / sizeof(SCALE) : 1 << 30;
};
