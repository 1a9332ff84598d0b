// One warp's product of 16 by 16 by 8, from registers (sm_80 onward).
//
// With g = lane / 4 and t = 2 · (lane % 4): a holds (row g, terms t and t + 1), (g + 8, t), (g, t + 8), (g + 8, t + 8);
// b holds (column g, terms t and t + 1) and (g, t + 8); the sums are (row g, columns t and t + 1), then row g + 8.
#pragma once
#include "numbers.cuh"

template <class T> DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"      \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, bf16>) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// Of an 8 by 8 matrix of 16-bit values, of which each lane holds (row g, columns t and t + 1).
DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
