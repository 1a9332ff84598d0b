// Quantizes or dequantizes rows, or groups along rows. groups.py explains the design and defines the macros.
#include "sync.cuh"

constexpr int kEach = 8;  // elements in one load
constexpr int kTeams = THREADS / TEAM;

template <class T> struct alignas(sizeof(T) * kEach > 16 ? 16 : sizeof(T) * kEach) Eight { T values[kEach]; };

// The group that this thread's team works on.
struct Group {
  u32 row, index;
  int first, length;  // of its columns; `length` is 0 past the last group

  DEVICE Group(u32 rows, int k, int width, u32 groups_per_row) {
    u32 group = blockIdx.x * kTeams + threadIdx.x / TEAM;
    row = group / groups_per_row, index = group % groups_per_row;
    first = index * width;
    length = row < rows ? min(width, k - first) : 0;
  }

  DEVICE int place(int load) const { return (load * TEAM + threadIdx.x % TEAM) * kEach; }

  template <class T> DEVICE Eight<T>& at(const Matrices<T>& matrix, int load) const {
    return *reinterpret_cast<Eight<T>*>(matrix.at(0, 0, row, 0) + first + place(load));
  }
};

DEVICE void follow_previous_grid() {
#if __CUDA_ARCH__ >= 900
  wait_for_previous_grid();
  let_next_grid_start();
#endif
}

#if QUANTIZE
constexpr u32 kInfinityBits = 0x7f800000;

// Of the bits of non-negative floats, which are ordered as integers are, with NaN above infinity.
DEVICE u32 team_max(u32 bits) {
#pragma unroll
  for (int step = 1; step < (TEAM < 32 ? TEAM : 32); step *= 2) bits = max(bits, __shfl_xor_sync(~0u, bits, step));
  if constexpr (TEAM > 32) {
    __shared__ u32 of_warp[THREADS / 32];
    if (lane_index() == 0) of_warp[threadIdx.x / 32] = bits;
    __syncthreads();
    bits = __reduce_max_sync(~0u, of_warp[lane_index() % (THREADS / 32)]);
    __syncthreads();
  }
  return bits;
}

template <class Convert>
DEVICE void store_codes(const Matrices<CODE>& out, const Group& group, Eight<WIDE> (&loaded)[LOADS], Convert convert) {
#pragma unroll
  for (int load = 0; load < LOADS; ++load) {
    u32 pairs[kEach / 2];
#pragma unroll
    for (int i = 0; i < kEach; i += 2)
      pairs[i / 2] = pack<CODE>(convert(to_float(loaded[load].values[i])), convert(to_float(loaded[load].values[i + 1])));
    if (group.place(load) < group.length)
      reinterpret_cast<uint2&>(group.at(out, load)) = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
convert_groups(const Matrices<WIDE> x, const Matrices<CODE> out, const Matrices<SCALE> scales,
               const Matrices<float> given, u32 rows, int k, int width, u32 groups_per_row, float floor) {
  Group group(rows, k, width, groups_per_row);
  follow_previous_grid();
  Eight<WIDE> loaded[LOADS] = {};
#pragma unroll
  for (int load = 0; load < LOADS; ++load)
    if (group.place(load) < group.length) loaded[load] = group.at(x, load);

  auto largest_below = [&](u32 bound) {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < LOADS * kEach; ++i) {
      u32 size = __float_as_uint(to_float(loaded[i / kEach].values[i % kEach])) & 0x7fffffff;
      bits = max(bits, size <= bound ? size : 0);
    }
    return team_max(bits);
  };
  u32 largest = largest_below(~0u);
  bool lost = largest >= kInfinityBits;
  // Rare, so looked for once more; by all who share a barrier or a shuffle.
  if (TEAM > 32 ? lost : __any_sync(~0u, lost)) largest = largest_below(kInfinityBits - 1);
  if (group.length == 0) return;

  float scale = GIVEN ? *given.at(0, 0, group.row, group.index)
                      : to_float(from_float<SCALE>(fmaxf(__uint_as_float(largest) / LARGEST, floor)));
  if (threadIdx.x % TEAM == 0)
    *scales.at(0, 0, group.row, group.index) = from_float<SCALE>(lost && INTEGER ? __uint_as_float(0x7fc00000) : scale);

  if (!GIVEN && !lost && scale > 0x1p-60f && scale < 0x1p60f) {
    // IEEE division's own steps, with the reciprocal shared; the range above makes its checks needless.
    float reciprocal = __frcp_rn(scale);
    store_codes(out, group, loaded, [&](float value) {
      float quotient = value * reciprocal;
      return fmaf(-fmaf(quotient, scale, -value), reciprocal, quotient);
    });
  } else {
    store_codes(out, group, loaded, [&](float value) {
      bool becomes_nan = !INTEGER && (SATURATE ? value != value : !(fabsf(value) < __uint_as_float(kInfinityBits)));
      return becomes_nan ? __uint_as_float(0x7fffffff) : value / scale;
    });
  }
}
#else
extern "C" __global__ void __launch_bounds__(THREADS)
convert_groups(const Matrices<CODE> x, const Matrices<WIDE> out, const Matrices<SCALE> scales,
               const Matrices<float>, u32 rows, int k, int width, u32 groups_per_row, float) {
  Group group(rows, k, width, groups_per_row);
  follow_previous_grid();
  if (group.length == 0) return;
  float scale = to_float(*scales.at(0, 0, group.row, group.index));
  Eight<CODE> loaded[LOADS];
#pragma unroll
  for (int load = 0; load < LOADS; ++load)
    if (group.place(load) < group.length) loaded[load] = group.at(x, load);
#pragma unroll
  for (int load = 0; load < LOADS; ++load) {
    Eight<WIDE> wide;
#pragma unroll
    for (int i = 0; i < kEach; ++i) wide.values[i] = from_float<WIDE>(to_float(loaded[load].values[i]) * scale);
    if (group.place(load) < group.length) group.at(out, load) = wide;
  }
}
#endif
