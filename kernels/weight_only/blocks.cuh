// Where a weight's scales and zero points are. A block has BLOCK_ROWS rows and GROUP terms; 0 is the whole axis.
#pragma once
#include "codes.cuh"
#include "sync.cuh"

// As loaded. It becomes a Group only when it is needed, so that nothing waits for the load.
struct StoredGroup {
  SCALE scale;
  u8 zero;

  DEVICE Group ready(Range range = {}) const { return {to_float(scale) * range.down, zero}; }
  DEVICE float size() const { return fabsf(to_float(scale)); }
};

// Hides where a value came from. The compiler would rather work it out again in every step than keep a register.
template <class T> DEVICE T kept(T value) {
  if constexpr (sizeof(T) == 4) return __shfl_sync(~0u, value, lane_index());
  else return reinterpret_cast<T>(__shfl_sync(~0u, reinterpret_cast<u64>(value), lane_index()));
}

struct Blocks {
  Matrices<const SCALE> scales;
  Matrices<const u8> zeros;

  // The terms whose scales fill a sector of L2.
  static constexpr int kWarmTerms = GROUP && GROUP < 1 << 20 ? GROUP * 32 / sizeof(SCALE) : 1 << 30;

  // What follows is about the first matrix. This gives another of the batch.
  DEVICE Blocks of(int outer, int inner) const {
    Blocks moved = *this;
    moved.scales.data = kept(scales.at(outer, inner, 0, 0));
    if (ZEROS) moved.zeros.data = kept(zeros.at(outer, inner, 0, 0));
    return moved;
  }

  // The host has checked that these two strides fit in 32 bits.
  template <class T> static DEVICE T* find(const Matrices<T>& values, u32 row, u32 term) {
    constexpr u32 kRows = BLOCK_ROWS ? BLOCK_ROWS : ~0u, kTerms = GROUP ? GROUP : ~0u;
    u32 down = BLOCK_ROWS ? row / kRows : 0, across = GROUP ? term / kTerms : 0;
    T* found = values.data + u64(down) * u32(values.row_stride) + u64(across) * u32(values.col_stride);
    __builtin_assume(__isGlobal(found));
    return found;
  }

  DEVICE StoredGroup load(int row, int term) const {
    return {*find(scales, row, term), ZEROS ? *find(zeros, row, term) : u8(0)};
  }

  DEVICE void warm(int row, int term) const {
    ::warm(find(scales, row, term));
    if (ZEROS) ::warm(find(zeros, row, term));
  }
};
