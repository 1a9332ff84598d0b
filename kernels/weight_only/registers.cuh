// Small steps on registers, which the compiler would otherwise do in more instructions.
#pragma once
#include "sync.cuh"

// Hides where a value came from. The compiler would rather work it out again in every step than keep a register.
template <class T> DEVICE T kept(T value) {
  if constexpr (sizeof(T) == 4) return __shfl_sync(~0u, value, lane_index());
  else return reinterpret_cast<T>(__shfl_sync(~0u, reinterpret_cast<u64>(value), lane_index()));
}

// Each of the selector's low four nibbles picks one of eight bytes; with its top bit set, that byte's top bit all over.
DEVICE u32 permute(u32 low, u32 high, u32 selector) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
  return picked;
}

// Bits of `set` where the mask has ones, and of `clear` elsewhere.
DEVICE u32 select_bits(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xd8;" : "+r"(clear) : "r"(set), "r"(mask));
  return clear;
}
