// Where a weight's scales and zero points are. A block has BLOCK_ROWS rows and GROUP terms; 0 is the whole axis.
#pragma once
#include "groups.cuh"
#include "registers.cuh"

template <int Bytes> struct Unsigned { using Type = u32; };
template <> struct Unsigned<1> { using Type = u8; };
template <> struct Unsigned<2> { using Type = u16; };
using ScaleBits = Unsigned<sizeof(SCALE)>::Type;

struct Blocks {
  Matrices<const ScaleBits> scales;
  Matrices<const u8> zeros;
  Matrices<const float> factors;  // of the rows: a second level over e4m3 scales, if there is one

  // The terms whose scales fill a sector of L2.
  static constexpr int kWarmTerms = GROUP && GROUP < 1 << 20 ? GROUP * 32 / sizeof(SCALE) : 1 << 30;

  // What follows is about the first matrix. This gives another of the batch.
  DEVICE Blocks of(int outer, int inner) const {
    Blocks moved = *this;
    moved.scales.data = kept(scales.at(outer, inner, 0, 0));
    if (ZEROS) moved.zeros.data = kept(zeros.at(outer, inner, 0, 0));
    if (kSame<SCALE, e4m3>) moved.factors.data = factors.at(outer, inner, 0, 0);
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
    if constexpr (TWINS) return {*reinterpret_cast<const u16*>(find(scales, row, term & -2 * GROUP))};
    return {*find(scales, row, term), ZEROS ? *find(zeros, row, term) : u8(0)};
  }

  DEVICE float factor(int row) const { return kSame<SCALE, e4m3> && factors.data ? *factors.at(0, 0, row, 0) : 1.f; }

  DEVICE void warm(int row, int term) const {
    ::warm(find(scales, row, term));
    if (ZEROS) ::warm(find(zeros, row, term));
  }
};
