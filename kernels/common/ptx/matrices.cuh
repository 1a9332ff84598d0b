// Shared memory as the tensor cores read and write it: swizzled lines, and 8 by 8 matrices of 16-bit values.
//
// Lane l holds columns 2 · (l % 4) and the next, of row l / 4 of each matrix. It names row l % 8 of matrix l / 8.
#pragma once
#include "mma.cuh"
#include "sync.cuh"

// Where a byte of a box lies, if its lines are `LineBytes` long. Swapping 16-byte pieces within each line, as TMA
// does, spreads a column over all banks.
template <int LineBytes> DEVICE u32 swizzled(u32 offset) {
  return offset ^ (offset >> 7 & (LineBytes / 16 - 1)) << 4;
}

DEVICE uint4 read_vector(u32 address) {
  uint4 vector;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w) : "r"(address) : "memory");
  return vector;
}

// The compiler would store each word by itself.
DEVICE void write_vector(void* target, uint4 vector) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(target), "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w) : "memory");
}

template <int Count> DEVICE void load_matrices(int* pairs, u32 named) {
  if constexpr (Count == 2)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(pairs[0]), "=r"(pairs[1]) : "r"(named) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(named) : "memory");
}

template <bool Transposed, int Count> DEVICE void store_matrices(u32 named, const u32 (&pairs)[Count]) {
#define STORE(how, list, ...) \
  asm volatile("stmatrix.sync.aligned.m8n8" how ".shared.b16 [%0], " list ";" ::"r"(named), __VA_ARGS__ : "memory")
#define TWO(how) STORE(".x2" how, "{%1, %2}", "r"(pairs[0]), "r"(pairs[1]))
#define FOUR(how) STORE(".x4" how, "{%1, %2, %3, %4}", "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]))
  if constexpr (kArch < 90) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      u32 target = __shfl_sync(~0u, named, 8 * i + lane_index() / 4) + lane_index() % 4 * 4;
      asm volatile("st.shared.u32 [%0], %1;" ::"r"(target), "r"(Transposed ? transposed(pairs[i]) : pairs[i]) : "memory");
    }
  } else if constexpr (Count == 2) {
    if constexpr (Transposed) TWO(".trans");
    else TWO("");
  } else {
    if constexpr (Transposed) FOUR(".trans");
    else FOUR("");
  }
#undef STORE
#undef TWO
#undef FOUR
}
