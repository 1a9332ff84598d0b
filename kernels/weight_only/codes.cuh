// Turns stored codes into pairs of x's 16-bit type, as the tensor cores take them. groups.cuh names the macros.
#pragma once
#include "groups.cuh"
#include "table.cuh"

// 32 neighbouring codes of a row. Byte b of every word belongs to the codes 4j + b.
struct Codes {
  u32 words[BITS];

  // From shared memory, where the swizzle may have swapped the two halves of 8-bit codes.
  static DEVICE Codes read(const u8* lines, u32 offset) {
    struct alignas(BITS == 3 ? 4 : BITS == 2 ? 8 : 16) Piece { u32 words[BITS == 8 ? 4 : BITS]; };
    Codes codes;
#pragma unroll
    for (int first = 0; first < BITS; first += 4) {
      Piece piece = *reinterpret_cast<const Piece*>(lines + (offset ^ 4 * first));
#pragma unroll
      for (int i = 0; i < sizeof(piece) / 4; ++i) codes.words[first + i] = piece.words[i];
    }
    return codes;
  }
};

enum class Pairing {
  neighbours,
  apart,   // the codes of each four pair up as 0 with 2, and 1 with 3, which takes fewer instructions
  by_lane  // neighbours, of which a lane takes the same pair in every octet
};

// Which two of every eight codes to take, and the constants that follow from it. `index` is 0 to 3, and names the codes
// 2 * index and the next.
struct Pair {
  int index;
  Pairing pairing;
  Table table;
  u32 later, selector, lift, shifts[2], masks[2], factors[2];  // the last three for even and odd octets

  DEVICE Pair(int index, Pairing pairing, const Table& table = {})
      : index(index), pairing(pairing), table(table), later(index / 2), lift(later ? 1 : 16) {
    bool apart = pairing == Pairing::apart;
    u32 places = kFp4             ? apart ? 0xa280 : 0x9180  // each byte, and then its top bit all over
                 : apart          ? 0x2200
                 : kTable && BITS == 4 ? 0x5410
                 : kTable || kSame<CODE, e4m3> ? 0x1010 : 0x1100;
    selector = places + 0x1111 * ((BITS == 8 ? 4 * later : 0) + index % 2 * (apart ? 1 : 2));
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      int shift = shifts[odd] = BITS != 3 ? (2 * odd + later) * BITS % 8 : odd ? 5 : 3 * later;
      masks[odd] = ((1u << BITS) - 1) * 0x10001 << shift;
      factors[odd] = pair_of_powers((kBf16 ? 133 : 0) + kShrink - shift);
    }
  }
};

// The bytes in which a pair's codes lie, one in each half. Those of 2 and 3 bits move within them by octet.
struct Picked {
  u32 bytes;
  int odd;

  DEVICE Picked(const Codes& codes, int octet, const Pair& pair) : odd(BITS == 2 ? octet % 2 : BITS == 3 && octet == 3) {
    const u32* words = codes.words;
    u32 word = words[octet * BITS / 4], next = BITS == 8 ? words[(2 * octet + 1) % BITS] : 0;
    if constexpr (BITS == 3) {
      // The last eight codes lie in the two bits that the others leave of each byte. This gathers them in its top three.
      u32 gathered = select_bits(0x80808080, words[2] * (2 - pair.later), (pair.later ? words[1] : words[0]) >> 1);
      word = odd ? gathered : words[octet % 3];
    }
    bool in_place = pair.pairing == Pairing::apart && pair.index % 2 == 0;
    bytes = !in_place ? permute(word, next, pair.selector) : BITS == 8 && pair.later ? next : word;
  }
};

// Masked where it lies, a code is a bf16 subnormal, or the low bits of 1024 in fp16. Both are linear in it.
template <bool Folded> DEVICE u32 integers(Picked picked, const Pair& pair, const Group& group) {
  constexpr u32 kFlips = (kBf16 ? 0 : 0x64006400) | (BITS == 8 && !ZEROS ? 0x00800080 : 0);
  u32 bits = picked.bytes, factor = pair.factors[picked.odd], offset = group.minus_zero;
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(pair.masks[picked.odd]), "r"(kFlips));  // bits & mask ^ flips
  if constexpr (!kBf16) offset = fma_pair(factor, pair_of_powers(10) | kSigns, offset);
  return Folded ? fma_pair(bits, fma_pair(factor, group.high), fma_pair(offset, group.high)) : fma_pair(bits, factor, offset);
}

// With its exponent at the bottom of x's, e2m1 is the same number times a power of two, subnormals and all.
template <bool Folded> DEVICE u32 fp4s(const Codes& codes, int octet, const Pair& pair, const Group& group) {
  u32 word = codes.words[octet % BITS], placed;
  if (kBf16 && pair.pairing == Pairing::apart) {
    // One select sets the signs of both nibbles of a byte as far from their other bits as bf16 has them.
    u32 spread = pair.index % 2 ? select_bits(0x01dc01dc, word >> 6, word) : select_bits(0x01dc01dc, word << 2, word << 8);
    placed = spread * pair.lift;
  } else {
    placed = permute(word * pair.lift, 0, pair.selector) * (kBf16 ? 4 : 32);
  }
  return fma_pair(placed & (kBf16 ? 0x81c081c0 : 0x8e008e00), Folded ? twin_at(group.high, octet) : pair_of_powers(kBf16 ? 126 : 14));
}

DEVICE u32 looked_up(const Codes& codes, int octet, const Pair& pair) {
  if constexpr (BITS != 4) {
    Picked picked(codes, octet, pair);
    return pair.table.narrow_pair(picked.bytes >> pair.shifts[picked.odd] & ((1 << BITS) - 1) * 0x101);
  } else {
    if (pair.pairing != Pairing::by_lane) return pair.table.pair(codes.words[octet], pair.index);
    // The lane's pairs of all four octets make one word.
    u32 first = permute(codes.words[0], codes.words[1 % BITS], pair.selector);
    u32 second = permute(codes.words[2 % BITS], codes.words[3 % BITS], pair.selector);
    return pair.table.pair(select_bits(0x0f0f0f0f, first >> pair.shifts[0], second * pair.lift), octet);
  }
}

template <bool Scaled> DEVICE u32 fp8s(Picked picked, const Group& group) {
  u32 halves = kSame<CODE, e4m3> ? widen_e4m3(picked.bytes) : picked.bytes & 0xff00ff00;  // e5m2 is fp16's high byte
  if constexpr (!Scaled && !kBf16) return halves;
  float scale = Scaled ? group.scale : 1.f;
  return pair_of(to_float(fp16{u16(halves)}) * scale, to_float(fp16{u16(halves >> 16)}) * scale);
}

// A pair of the codes from 8 * octet on, less the zero point. If `Scaled`, they are the weights themselves.
// Only twins need octets to count on past the 32 codes.
// Otherwise their sums still lack `group.scale`. If `Folded`, so is the group. `octet` must be known at compile time.
template <bool Scaled, bool Folded> DEVICE u32 decode(const Codes& codes, int octet, const Pair& pair, const Group& group) {
  if constexpr (kFp8) return fp8s<Scaled>({codes, octet % 4, pair}, group);
  u32 values = kTable ? looked_up(codes, octet % 4, pair)
               : kFp4 ? fp4s<Folded>(codes, octet, pair, group)
                      : integers<Folded>({codes, octet % 4, pair}, pair, group);
  if (Folded || !Scaled) return values;
  return fma_pair(values, twin_at(group.high, octet), kTwoPartScale ? fma_pair(values, group.low) : kSigns);
}
