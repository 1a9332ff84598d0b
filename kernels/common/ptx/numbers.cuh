// Element types and their conversions. They need no CUDA header, which keeps NVRTC quick.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct fp16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct int8 { signed char value; };
using fp32 = float;

#define DEVICE __device__ __forceinline__

#define kInfinity __uint_as_float(0x7f800000)

constexpr int kArch = __CUDA_ARCH__ / 10;

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

constexpr DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE float to_float(fp32 value) { return value; }
DEVICE float to_float(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float to_float(fp16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

template <class T> DEVICE T from_float(float value);
template <> DEVICE fp32 from_float<fp32>(float value) { return value; }
template <> DEVICE fp16 from_float<fp16>(float value) {
  fp16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
}
template <> DEVICE bf16 from_float<bf16>(float value) {
  // Rounds to nearest even in integers, because sm_75 has no instruction for it.
  u32 bits = __float_as_uint(value);
  return {u16(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// Two 16-bit values in one register, rounded by one instruction (sm_80 onward).
template <class T> DEVICE u32 pack(float low, float high);
template <> DEVICE u32 pack<fp16>(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <> DEVICE u32 pack<bf16>(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Two 8-bit codes in the low half, rounded to nearest even and saturated (FP8: sm_89 onward).
template <> DEVICE u32 pack<e4m3>(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
template <> DEVICE u32 pack<e5m2>(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
template <> DEVICE u32 pack<int8>(float low, float high) {
  u32 pair;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
  return pair;
}

DEVICE float to_float(int8 code) { return code.value; }
DEVICE float to_float(e5m2 code) { return to_float(fp16{u16(code.bits << 8)}); }

// Two e4m3 codes as two of fp16.
DEVICE u32 widen_e4m3(u16 codes) {
  u32 pair;
  if constexpr (kArch >= 89) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  } else {
    // With its exponent at the bottom of fp16's, a code is 256 times too small. Only NaN's carries into the top bit.
    u32 spread = __byte_perm(codes, 0, 0x1404), size = spread >> 1 & 0x3f803f80;
    pair = size | (size + 0x00800080 & 0x40004000) | (spread & 0x80008000);
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
  }
  return pair;
}
DEVICE float to_float(e4m3 code) { return to_float(fp16{u16(widen_e4m3(code.bits))}); }

// Neighbouring values of 8 or 16 bits, in the registers that one load fills. Indices must be known at compile time.
template <class T, int Count> struct alignas(Count * sizeof(T)) Packed {
  static constexpr int kPerWord = 4 / sizeof(T);
  u32 words[Count / kPerWord];

  static DEVICE Packed read(const T* at) { return *reinterpret_cast<const Packed*>(at); }
  DEVICE void write(T* at) const { *reinterpret_cast<Packed*>(at) = *this; }

  DEVICE float operator[](int i) const {
    return to_float(T{decltype(T::bits)(words[i / kPerWord] >> i % kPerWord * 8 * sizeof(T))});
  }
  // Rounds `value(i)` for each i, to 16 bits.
  template <class Value> static DEVICE Packed of(Value value) {
    Packed made;
#pragma unroll
    for (int i = 0; i < Count; i += 2) made.words[i / 2] = pack<T>(value(i), value(i + 1));
    return made;
  }
};

// A batch of matrices with any strides, in elements. A broadcast axis has stride 0.
template <class T> struct Matrices {
  T* data;
  i64 outer_stride, inner_stride, row_stride, col_stride;

  DEVICE T* at(i64 outer, i64 inner, i64 row, i64 col) const {
    return data + outer * outer_stride + inner * inner_stride + row * row_stride + col * col_stride;
  }
};
