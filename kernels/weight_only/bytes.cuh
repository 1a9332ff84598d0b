// Turns 4-bit integers into 8-bit codes for the tensor cores, four at a time and exactly, for an x of 8 bits.
//
// For int8 x they become int8. For FP8 x they become e4m3, whose bytes up to 16 are so many times 2^-9.
#pragma once
#include "groups.cuh"
#include "registers.cuh"

// Which nibble of each byte to take, and the constants that follow from it.
struct Nibble {
  u32 lift, drop;  // the factor that takes it to the top of its byte, and the rotation that takes it down

  DEVICE Nibble(int upper) : lift(upper ? 1 : 16), drop(4 * upper - !ZEROS) {}
};

DEVICE u32 decode_bytes(u32 word, const Nibble& nibble, const Group& group) {
  u32 lifted = word * nibble.lift, dropped = __funnelshift_r(word, word, nibble.drop);
  if constexpr (ZEROS) {
    u32 raised = (dropped & 0x0f0f0f0f) + group.minus_zero;  // by 128, so that no byte borrows
    if constexpr (kSame<ELEMENT, int8>) return raised ^ 0x80808080;
    return select_bits(permute(raised, 0, 0xba98), raised & 0x7f7f7f7f, 0x01010100 - raised);
  } else if constexpr (kSame<ELEMENT, int8>) {
    asm("lop3.b32 %0, %0, 0xf0f0f0f0, 0x80808080, 0x6a;" : "+r"(lifted));  // lifted & mask ^ flips
    return lifted;
  } else {
    // Doubled, since the tensor cores keep fewer bits of a sum of subnormals.
    u32 doubled = dropped & 0x0e0e0e0e;
    return select_bits(permute(lifted, 0, 0xba98), doubled, 0x90909090 - doubled);
  }
}
