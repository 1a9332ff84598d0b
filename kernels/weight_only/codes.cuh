// Turns stored codes into pairs of x's 16-bit type, as the tensor cores take them. One routine serves every width.
//
// Macros: ELEMENT is x's type. CODE is int8 for integers of any BITS, or an FP8 type. SCALE is the scales' type.
#pragma once
#include "numbers.cuh"

constexpr bool kBf16 = kSame<ELEMENT, bf16>, kInteger = kSame<CODE, int8>;
constexpr u32 kSigns = 0x80008000;

// Scales of another type are applied as a sum of two, so that each weight is still rounded just once.
constexpr bool kTwoPartScale = kInteger && !kSame<SCALE, ELEMENT>;

// An unscaled code comes out times 2^kShrink. For bf16, that is as far as one multiplication lifts a subnormal.
// For fp16 it keeps a foreign scale about as large as the weights, and so out of the subnormals.
constexpr int kShrink = !kInteger ? 0 : kBf16 ? -6 : kTwoPartScale ? 2 - BITS : 0;
constexpr float kRegrow = 1 << -kShrink;

constexpr DEVICE u32 pair_of_powers(int exponent) {
  return (kBf16 ? 127 + exponent << 7 : 15 + exponent << 10) * 0x10001u;
}

DEVICE u32 fma_pair(u32 a, u32 b, u32 c = kSigns) {
  if constexpr (kBf16) asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  else asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// Weights need not lie within fp16's range. So before a row's are rounded to it, a power of two takes the largest that
// its scales allow to just below 2^15, and another takes its sums back.
struct Range {
  static constexpr int kCodeBits = kInteger ? BITS : kSame<CODE, e4m3> ? 9 : 16;

  float down = 1.f;

  Range() = default;
  // `peak` is the largest of this lane's scales. Four lanes share a row.
  DEVICE Range(float peak) {
    peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
    down = __int_as_float(254 - min(max((__float_as_int(peak) >> 23) + kCodeBits - 14, 1), 253) << 23);
  }
  DEVICE float up() const { return __int_as_float((254 << 23) - __float_as_int(down)); }
};

// A block's scale and zero point, ready for `decode`.
struct Group {
  float scale;
  u32 high, low, minus_zero;

  Group() = default;
  DEVICE Group(float given, u8 zero) : scale(given * kRegrow), high(pack<ELEMENT>(scale, scale)) {
    float rest = scale - to_float(ELEMENT{u16(high)});
    low = pack<ELEMENT>(rest, rest);
    minus_zero = ZEROS ? pack<ELEMENT>(zero / -kRegrow, zero / -kRegrow) : pair_of_powers(BITS - 1 + kShrink) | kSigns;
  }

  // That of another lane among the four that share a row. Shuffles are never dropped, so only what is used is sent.
  template <bool Scaled> DEVICE Group from_neighbour(int which) const {
    Group sent = *this;
    if (Scaled && kInteger) sent.high = __shfl_sync(~0u, high, which, 4);
    else sent.scale = __shfl_sync(~0u, scale, which, 4);
    if (Scaled && kTwoPartScale) sent.low = __shfl_sync(~0u, low, which, 4);
    if (ZEROS) sent.minus_zero = __shfl_sync(~0u, minus_zero, which, 4);
    return sent;
  }
};

// 32 neighbouring codes of a row. Byte b of every word belongs to the codes 4j + b.
struct Codes {
  u32 words[BITS];

  // From shared memory, where TMA's swizzle may have swapped the two halves of 8-bit codes.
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

// Which two of every eight codes to take, and the constants that follow from it. `index` is 0 to 3, and names the codes
// 2 * index and the next. If `apart`, those of each four pair up as 0 with 2, and 1 with 3, which needs fewer permutes.
struct Pair {
  bool in_place;
  u32 later, selector, masks[2], factors[2];  // the last two for even and odd octets

  DEVICE Pair(int index, bool apart = false) : in_place(apart && index % 2 == 0), later(index / 2) {
    int word = BITS == 8 ? 4 * later : 0;
    selector = apart ? 0x2200 + 0x1111 * (word + index % 2)
                     : (kSame<CODE, e4m3> ? 0x1010 : 0x1100) + 0x1111 * (word + index % 2 * 2);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      int shift = BITS != 3 ? (2 * odd + later) * BITS % 8 : odd ? 5 : 3 * later;
      masks[odd] = ((1u << BITS) - 1) * 0x10001 << shift;
      factors[odd] = pair_of_powers((kBf16 ? 133 : 0) + kShrink - shift);
    }
  }
};

// A pair of the codes from 8 * octet on, less the zero point. If `Scaled`, they are the weights themselves.
// Otherwise they are exact, and their sums still lack `group.scale`. `octet` must be known at compile time.
//
// If `Folded`, `group.high` joins the factor and the zero point, which saves a multiplication for each pair. That is
// exact for symmetric codes in bf16, while it is below 2.
template <bool Scaled, bool Folded = false>
DEVICE u32 decode(const Codes& codes, int octet, const Pair& pair, const Group& group) {
  const u32* words = codes.words;
  u32 word = words[octet * BITS / 4], next = BITS == 8 ? words[(2 * octet + 1) % BITS] : 0, bytes;
  int odd = BITS == 2 ? octet % 2 : BITS == 3 && octet == 3;
  if constexpr (BITS == 3) {
    // The last eight codes lie in the two bits that the others leave of each byte. This gathers them in its top three.
    u32 low = (pair.later ? words[1] : words[0]) >> 1, high = words[2] * (2 - pair.later);
    asm("lop3.b32 %0, %0, %1, 0x80808080, 0xd8;" : "+r"(low) : "r"(high));  // each byte's top bit from `high`
    word = odd ? low : words[octet % 3];
  }
  if (pair.in_place) bytes = BITS == 8 && pair.later ? next : word;
  else asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(word), "r"(next), "r"(pair.selector));

  if constexpr (kInteger) {
    // Masked where it lies, a code is a bf16 subnormal, or the low bits of 1024 in fp16. Both are linear in it.
    constexpr u32 kFlips = (kBf16 ? 0 : 0x64006400) | (BITS == 8 && !ZEROS ? 0x00800080 : 0);
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bytes) : "r"(pair.masks[odd]), "r"(kFlips));  // bytes & mask ^ flips
    u32 offset = group.minus_zero;
    if constexpr (!kBf16) offset = fma_pair(pair.factors[odd], pair_of_powers(10) | kSigns, offset);
    if constexpr (Folded) return fma_pair(bytes, fma_pair(pair.factors[odd], group.high), fma_pair(offset, group.high));
    u32 exact = fma_pair(bytes, pair.factors[odd], offset);
    return Scaled ? fma_pair(exact, group.high, kTwoPartScale ? fma_pair(exact, group.low) : kSigns) : exact;
  } else {
    u32 halves = bytes & 0xff00ff00;  // e5m2 is the high byte of fp16
    if constexpr (kSame<CODE, e4m3>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(bytes)));
    if constexpr (!Scaled && !kBf16) return halves;
    float scale = Scaled ? group.scale : 1.f;
    return pack<ELEMENT>(to_float(fp16{u16(halves)}) * scale, to_float(fp16{u16(halves >> 16)}) * scale);
  }
}
