// Looks codes of up to 4 bits up in registers. TABLE lists the values, in x's type.
//
// A permute picks four of eight bytes. So the values' low bytes and their high bytes are two planes, of 16 codes each.
#pragma once
#include "groups.cuh"
#include "registers.cuh"

struct Table {
  u32 words[2][4];  // by plane

  DEVICE Table() {
    constexpr u16 kValues[16] = {TABLE};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      u32& word = words[i / 4][i % 4] = 0;
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) word |= u32(kValues[i % 4 * 4 + byte] >> i / 4 * 8 & 255) << 8 * byte;
      // An instruction can hold only the second of two words. Adding a hidden 0 keeps the first in a register.
      if (kTable && i % 2 == 0 && i % 4 * 4 < 1 << BITS) word += kept(lane_index()) >> 5;
    }
  }

  // Codes of up to 3 bits, in bytes 0 and 1.
  DEVICE u32 narrow_pair(u32 codes) const { return permute(pick(0, 0, codes), pick(1, 0, codes), 0x6240); }

  // One of the four in a word of 4-bit codes. They share most of this work.
  DEVICE u32 pair(u32 word, int index) const {
    int half = index % 2;
    u32 places = (word & 0x77777777) >> 16 * half, upper = permute(word << 4, word, half ? 0xfbea : 0xd9c8);
    auto plane = [&](int which) { return select_bits(upper, pick(which, 1, places), pick(which, 0, places)); };
    return permute(plane(0), plane(1), index < 2 ? 0x6240 : 0x7351);
  }

 private:
  DEVICE u32 pick(int plane, int upper, u32 places) const {
    return permute(words[plane][2 * upper], words[plane][2 * upper + 1], places);
  }
};
