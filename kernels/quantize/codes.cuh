// What the CUDA quantizers share: eight values at a time, their largest magnitude, and their codes.
#pragma once
#include "sync.cuh"

constexpr int kEach = 8;  // elements in one load
constexpr u32 kInfinityBits = 0x7f800000;

template <class T> struct alignas(sizeof(T) * kEach > 16 ? 16 : sizeof(T) * kEach) Eight { T values[kEach]; };
using Loaded = Eight<WIDE>[LOADS];

// Magnitudes are kept as bits, which are ordered as integers are, with NaN above infinity.
DEVICE u32 largest_up_to(u32 bound, const Loaded& loaded) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < LOADS * kEach; ++i) {
    u32 size = __float_as_uint(to_float(loaded[i / kEach].values[i % kEach])) & 0x7fffffff;
    bits = max(bits, size <= bound ? size : 0);
  }
  return bits;
}

// A team of more than a warp is the whole block.
template <int Team> DEVICE u32 team_max(u32 bits) {
#pragma unroll
  for (int step = 1; step < (Team < 32 ? Team : 32); step *= 2) bits = max(bits, __shfl_xor_sync(~0u, bits, step));
  if constexpr (Team > 32) {
    __shared__ u32 of_warp[Team / 32];
    if (lane_index() == 0) of_warp[threadIdx.x / 32] = bits;
    __syncthreads();
    bits = __reduce_max_sync(~0u, of_warp[lane_index() % (Team / 32)]);
    __syncthreads();
  }
  return bits;
}

// `lost`: some value of the block is not finite.
struct Scale {
  float value;
  bool lost;

  DEVICE Scale(u32 largest, bool lost, const float* given, float floor) : lost(lost) {
    value = GIVEN ? *given : to_float(from_float<SCALE>(fmaxf(__uint_as_float(largest) / LARGEST, floor)));
  }

  DEVICE SCALE published() const { return from_float<SCALE>(lost && INTEGER ? __uint_as_float(0x7fc00000) : value); }

  // Calls `store(load, codes)` for each eight.
  template <class Store> DEVICE void encode(const Loaded& loaded, Store store) const {
    if (!GIVEN && !lost && value > 0x1p-60f && value < 0x1p60f) {
      // IEEE division's own steps, with the reciprocal shared; the range above makes its checks needless.
      float reciprocal = __frcp_rn(value);
      encode(loaded, store, [&](float wide) {
        float quotient = wide * reciprocal;
        return fmaf(-fmaf(quotient, value, -wide), reciprocal, quotient);
      });
    } else {
      encode(loaded, store, [&](float wide) {
        bool becomes_nan = !INTEGER && (SATURATE ? wide != wide : !(fabsf(wide) < __uint_as_float(kInfinityBits)));
        return becomes_nan ? __uint_as_float(0x7fffffff) : wide / value;
      });
    }
  }

 private:
  template <class Store, class Divide> DEVICE void encode(const Loaded& loaded, Store store, Divide divide) const {
#pragma unroll
    for (int load = 0; load < LOADS; ++load) {
      u32 pairs[kEach / 2];
#pragma unroll
      for (int i = 0; i < kEach; i += 2)
        pairs[i / 2] = pack<CODE>(divide(to_float(loaded[load].values[i])), divide(to_float(loaded[load].values[i + 1])));
      store(load, uint2{pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16});
    }
  }
};
