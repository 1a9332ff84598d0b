// A block's scale and zero point, in the form in which the decoders apply them.
//
// Macros: ELEMENT is x's type, and SCALE the scales'. CODE is int8 for integers of any BITS, an FP8 type, e2m1, or
// Table for codes that are looked up. MAGNITUDE and SHRINK are those of levels.py.
#pragma once
#include "numbers.cuh"
#include "registers.cuh"

struct e2m1;
struct Table;
struct e8m0 { u8 bits; };

DEVICE float to_float(e8m0 scale) {
  float power = __uint_as_float(max(u32(scale.bits) << 23, 1u << 22));
  return fmaf(power, 0.f, power);  // the last code is NaN
}

constexpr bool kBf16 = kSame<ELEMENT, bf16>, kBytes = sizeof(ELEMENT) == 1;
constexpr bool kInteger = kSame<CODE, int8>, kFp4 = kSame<CODE, e2m1>, kTable = kSame<CODE, Table>;
constexpr bool kFp8 = kSame<CODE, e4m3> || kSame<CODE, e5m2>;
constexpr u32 kSigns = 0x80008000;

// TWINS are neighbouring scales of one byte, which are loaded together and share a register: NVFP4's, of which the 32
// terms that are decoded together have two, and MXFP4's where that halves the work. NVFP4's weights all fit fp16.
constexpr bool kBounded = kFp4 && kSame<SCALE, e4m3>;

// Scales that x's type cannot hold are applied as a sum of two, so that they add no rounding.
constexpr bool kTwoPartScale = !kFp8 && !kSame<SCALE, ELEMENT> && sizeof(SCALE) > 1;

constexpr DEVICE int shrink() {
  if (kBytes) return kSame<ELEMENT, int8> ? 4 * !ZEROS : -9 + !ZEROS;  // see bytes.cuh
  if (!kInteger) return SHRINK;
  // For bf16, that is as far as one multiplication lifts a subnormal. For fp16 it keeps a foreign scale about as large
  // as the weights, and so out of the subnormals.
  return kBf16 ? -6 : kTwoPartScale ? 2 - BITS : 0;
}
constexpr __device__ float power_of_two(int exponent) {
  return exponent == 0 ? 1.f : exponent > 0 ? 2 * power_of_two(exponent - 1) : power_of_two(exponent + 1) / 2;
}

// An unscaled code comes out times 2^kShrink.
constexpr int kShrink = shrink();
constexpr float kRegrow = power_of_two(-kShrink);

// A scale below 2, or any of NVFP4's, can join the factor that lifts a subnormal. That saves a multiplication for each
// pair, and is exact. Weights then come out times 2^kFoldedShrink.
constexpr bool kFoldable = kBf16 && !kTwoPartScale && (kFp4 || (kInteger && !ZEROS && !kSame<SCALE, e4m3>));
constexpr int kFoldedShrink = kBounded ? -9 : kShrink;
constexpr float kFoldedRegrow = power_of_two(-kFoldedShrink);

constexpr DEVICE u32 pair_of_powers(int exponent) {
  return (kBf16 ? 127 + exponent << 7 : 15 + exponent << 10) * 0x10001u;
}

DEVICE u32 pair_of(float low, float high) { return kBf16 ? pack<bf16>(low, high) : pack<fp16>(low, high); }
DEVICE float low_of(u32 pair) { return kBf16 ? to_float(bf16{u16(pair)}) : to_float(fp16{u16(pair)}); }

DEVICE u32 fma_pair(u32 a, u32 b, u32 c = kSigns) {
  if constexpr (kBf16) asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  else asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// Of bf16 scales, which may have been or-ed together.
DEVICE bool is_too_large_to_fold(u32 pairs) { return !kBounded && __any_sync(~0u, pairs & (TWINS ? 0x40004000 : 0x4000)); }

// The twin that this octet of K has, in both halves. Written as moves, that costs no instruction.
DEVICE u32 twin_at(u32 pair, int octet) {
  if constexpr (TWINS) {
    if (8 * octet / GROUP % 2) asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b};}" : "+r"(pair));
    else asm("{.reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a};}" : "+r"(pair));
  }
  return pair;
}

// Weights need not lie within fp16's range. So before a row's are rounded to it, a power of two takes the largest that
// its scales allow to just below 2^15, and another takes its sums back.
struct Range {
  static constexpr bool kNeeded = kSame<ELEMENT, fp16> && !kBounded;

  float down = 1.f;

  Range() = default;
  // `peak` is the largest of this lane's scales. Four lanes share a row.
  DEVICE Range(float peak) {
    peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
    peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
    down = __int_as_float(254 - min(max((__float_as_int(peak) >> 23) + MAGNITUDE - SHRINK - 14, 1), 253) << 23);
  }
  DEVICE float up() const { return __int_as_float((254 << 23) - __float_as_int(down)); }
};

struct Group {
  float scale;
  u32 high, low, minus_zero;

  Group() = default;
  DEVICE Group(float first, float second, u8 zero) : scale(first * kRegrow), high(pair_of(scale, second * kRegrow)) {
    float rest = scale - low_of(high);
    low = pair_of(rest, rest);
    minus_zero = ZEROS ? pair_of(zero / -kRegrow, zero / -kRegrow) : pair_of_powers(BITS - 1 + kShrink) | kSigns;
    if (kBytes) minus_zero = (128 - zero) * 0x01010101u;
  }

  DEVICE void fold(u32 scales) { high = kFp4 ? fma_pair(scales, pair_of_powers(126 + kFoldedShrink)) : scales; }

  // That of another lane among the four that share a row. Shuffles are never dropped, so only what is used is sent.
  template <bool Scaled> DEVICE Group from_neighbour(int which) const {
    Group sent = *this;
    if (Scaled && !kFp8) sent.high = __shfl_sync(~0u, high, which, 4);
    else sent.scale = __shfl_sync(~0u, scale, which, 4);
    if (Scaled && kTwoPartScale) sent.low = __shfl_sync(~0u, low, which, 4);
    if (ZEROS) sent.minus_zero = __shfl_sync(~0u, minus_zero, which, 4);
    return sent;
  }
};

// As loaded. It becomes a Group only when it is needed, so that nothing waits for the load.
struct StoredGroup {
  u32 bits;  // of the scale, or of both twins
  u8 zero;

  template <int Twin = 0> DEVICE float scale() const {
    u32 own = bits >> 8 * (Twin && TWINS);
    return to_float(reinterpret_cast<const SCALE&>(own));
  }
  DEVICE Group ready(Range range = {}) const { return {scale<0>() * range.down, scale<1>() * range.down, zero}; }
  DEVICE float size() const { return fabsf(scale()); }

  // In bf16, for folding.
  DEVICE u32 pair() const {
    if constexpr (TWINS && kSame<SCALE, e8m0>) return permute(bits, 0, 0x4140) << 7;
    if constexpr (!kSame<SCALE, e4m3>) return bits * (kSame<SCALE, e8m0> ? 0x800080u : 0x10001u);
    u32 halves = widen_e4m3(bits);
    return pair_of(to_float(fp16{u16(halves)}), to_float(fp16{u16(halves >> 16 * TWINS)}));
  }
};
