// One warp's product of 16 rows by 8 columns, over 32 bytes of K, from registers (sm_80 onward; FP8, sm_89).
//
// With g = lane / 4 and t = 4 · (lane % 4): a holds (row g, bytes t to t + 3), (g + 8, t), (g, t + 16), (g + 8, t + 16);
// b holds (column g, t) and (g, t + 16); the sums are (row g, columns t / 2 and the next), then row g + 8.
#pragma once
#include "numbers.cuh"

template <class A, class B = A, class Sum, class Word> DEVICE void mma(Sum* sums, const Word (&a)[4], u32 b0, u32 b1) {
#define MMA(terms, sum, types, kind)                                     \
  asm("mma.sync.aligned.m16n8k" terms ".row.col." sum "." types "." sum  \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<A, bf16>) MMA("16", "f32", "bf16.bf16", "+f");
  else if constexpr (kSame<A, fp16>) MMA("16", "f32", "f16.f16", "+f");
  else if constexpr (kSame<A, int8>) MMA("32", "s32", "s8.s8", "+r");
  else if constexpr (kSame<A, e4m3> && kSame<B, e4m3>) MMA("32", "f32", "e4m3.e4m3", "+f");
  else if constexpr (kSame<A, e4m3>) MMA("32", "f32", "e4m3.e5m2", "+f");
  else if constexpr (kSame<B, e4m3>) MMA("32", "f32", "e5m2.e4m3", "+f");
  else MMA("32", "f32", "e5m2.e5m2", "+f");
#undef MMA
}

// Of an 8 by 8 matrix of 16-bit values, of which each lane holds (row g, columns t / 2 and the next).
DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
