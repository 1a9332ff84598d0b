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
template <int Rows, int LineBytes, int Threads> struct BoxCopier {
  static constexpr int kPieces = LineBytes / 16, kAtOnce = Threads / kPieces, kCopies = ceil_div(Rows, kAtOnce);

  const u8* piece;  // this thread's, in the matrix's first row
  u32 stride, target;
  int row, bytes_left;

  BoxCopier() = default;
  DEVICE BoxCopier(const Lines& lines, int outer, int inner, u32 thread)
      : piece(lines.bytes.at(outer, inner, 0, 0) + thread % kPieces * 16), stride(lines.bytes.row_stride),
        target(laid(16 * thread)), row(thread < kAtOnce * kPieces ? thread / kPieces : Rows),
        bytes_left(lines.length - thread % kPieces * 16) {}

  // The box has so many `rows`. `source(i)` is the matrix's row for the box's `row + i * kAtOnce`.
  template <class Source> DEVICE void copy(u32 box, int byte, int rows, Source source) const {
    bool past_end = byte >= bytes_left;
    const u8* first = piece + byte;
    asm("" : "+l"(first));  // so that each row's address is one multiply-add
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      u32 step = i * kAtOnce * LineBytes;
      if (row + i * kAtOnce < min(rows, Rows))
        copy_vector<true>(box + (target ^ laid(step) ^ step) + step, first + u64(u32(source(i))) * stride, past_end);
    }
  }

  // Of the matrix's rows from `first` up to `end`.
  DEVICE void copy_rows(u32 box, int byte, int first, int end) const {
    copy(box, byte, end - first, [&](int i) { return first + row + i * kAtOnce; });
  }

 private:
  static DEVICE u32 laid(u32 offset) { return kPieces % 3 ? swizzled<LineBytes>(offset) : offset; }
};
