// Boxes of an operand, copied to shared memory by cp.async. They lie there as TMA would lay them.
#pragma once
#include "copy.cuh"
#include "matrices.cuh"

// A batch of matrices whose rows start and end on 16 bytes.
struct Lines {
  Matrices<const u8> bytes;
  int length;  // of a row
};

// One thread's share of the boxes of `Rows` by `LineBytes`. Bytes past a row's end become zeros. Rows past the last
// stay stale, since they reach only outputs that are never stored.
template <int Rows, int LineBytes, int Threads, bool Gathers = false> struct BoxCopier {
  static constexpr int kPieces = LineBytes / 16, kAtOnce = Threads / kPieces, kCopies = ceil_div(Rows, kAtOnce);

  const u8* piece;  // this thread's first
  u32 stride, target;
  int rows_left, bytes_left;
  u32 gathered[Gathers ? kCopies : 1];  // for the caller to fill: the matrix's row for each `own_row`

  static DEVICE int own_row(u32 thread, int copy) { return thread / kPieces + copy * kAtOnce; }

  BoxCopier() = default;
  // Of so many `rows`, from `first` on unless it gathers.
  DEVICE BoxCopier(const Lines& lines, int outer, int inner, int first, int rows, u32 thread)
      : piece(lines.bytes.at(outer, inner, Gathers ? 0 : first + own_row(thread, 0), 0) + thread % kPieces * 16),
        stride(lines.bytes.row_stride), target(laid(16 * thread)),
        rows_left(thread < kAtOnce * kPieces ? min(rows, Rows) - own_row(thread, 0) : 0),
        bytes_left(lines.length - thread % kPieces * 16) {}

  DEVICE void copy(u32 box, int byte) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      // As one instruction, or the compiler would keep every row's address in registers.
      const u8* source;
      asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(source) : "r"(stride), "r"(Gathers ? gathered[i] : i * kAtOnce), "l"(piece + byte));
      u32 step = i * kAtOnce * LineBytes;
      if (i * kAtOnce < rows_left) copy_vector<true>(box + (target ^ laid(step) ^ step) + step, source, byte >= bytes_left);
    }
  }

 private:
  static DEVICE u32 laid(u32 offset) { return kPieces % 3 ? swizzled<LineBytes>(offset) : offset; }
};
