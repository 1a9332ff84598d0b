// Number types, strided tensors and the thread team. Only C headers are used, which keeps compiling quick.
#include <omp.h>
#include <stdlib.h>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i8 = signed char;
using i64 = long long;

#define INLINE static inline __attribute__((always_inline))
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "codes are read four to a little-endian word");

template <class T> INLINE T load(const void* at) {
  T value;
  __builtin_memcpy(&value, at, sizeof value);
  return value;
}
template <class T> INLINE void store(void* at, T value) { __builtin_memcpy(at, &value, sizeof value); }
template <class To, class From> INLINE To bits_as(From value) { return load<To>(&value); }
template <class T> INLINE T lesser(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T greater(T a, T b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

enum Type : i64 { FP32, FP16, BF16, BYTE, E8M0, E4M3 };

// These conversions have no branches, so that loops over them vectorize on any processor.
template <Type Kind> INLINE float to_float(u32 bits) {
  if (Kind == E8M0) return bits_as<float>(bits << 23 | (bits == 0 || bits == 255) << 22);  // 2^-127, and NaN
  if constexpr (Kind == E4M3) return 256 * to_float<FP16>((bits & 0x7f) == 0x7f ? 0x7e00 : (bits & 0x7f) << 7 | (bits & 0x80) << 8);
  if (Kind != FP16) return bits_as<float>(Kind == BF16 ? bits << 16 : bits);
  u32 size = (bits & 0x7fff) << 13;
  float normal = bits_as<float>(size + (size >= 0x0f800000 ? 0x70000000 : 0x38000000));
  float subnormal = bits_as<float>(size + 0x38800000) - 0x1p-14f;
  return bits_as<float>(bits_as<u32>(size < 0x00800000 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// Rounds to the nearest even.
template <Type Kind> INLINE u32 from_float(float value) {
  u32 bits = bits_as<u32>(value), size = bits & 0x7fffffff;
  if (Kind == FP32) return bits;
  if (Kind == BF16) return size > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  u32 normal = lesser((size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00u);
  u32 subnormal = bits_as<u32>(bits_as<float>(size) + 0.5f) - 0x3f000000;  // the addition does the rounding
  return (size > 0x7f800000 ? 0x7e00 : size < 0x38800000 ? subnormal : normal) | (bits >> 16 & 0x8000);
}

// Within two units of the last place, and 0 where it would be subnormal. Loops over it vectorize, as libm's do not.
INLINE float exp_of(float x) {
  float shifted = x * 1.44269504f + 0x1.8p23f, twos = shifted - 0x1.8p23f;  // the addition does the rounding
  float rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;
  float series = 1.f / 6 + rest * (1.f / 24 + rest * (1.f / 120 + rest * (1.f / 720 + rest * (1.f / 5040))));
  series = 1 + (rest + rest * rest * (0.5f + rest * series));
  float value = bits_as<float>(bits_as<u32>(series) + (bits_as<u32>(shifted) << 23));
  return x < -87.f ? 0.f : x < 88.7f ? value : x * __builtin_inff();
}

template <Type Kind> struct Held { using Bits = u16; };
template <> struct Held<FP32> { using Bits = u32; };
template <> struct Held<E8M0> { using Bits = u8; };
template <> struct Held<E4M3> { using Bits = u8; };

template <Type Kind> INLINE void read_as(const char* at, i64 step, i64 count, float* __restrict values) {
  using Bits = typename Held<Kind>::Bits;
  if (step == sizeof(Bits))
    for (i64 i = 0; i < count; ++i) values[i] = to_float<Kind>(load<Bits>(at + i * sizeof(Bits)));
  else
    for (i64 i = 0; i < count; ++i) values[i] = to_float<Kind>(load<Bits>(at + i * step));
}

template <Type Kind> INLINE void write_as(char* at, i64 step, i64 count, const float* __restrict values) {
  using Bits = typename Held<Kind>::Bits;
  if (step == sizeof(Bits))
    for (i64 i = 0; i < count; ++i) store<Bits>(at + i * sizeof(Bits), from_float<Kind>(values[i]));
  else
    for (i64 i = 0; i < count; ++i) store<Bits>(at + i * step, from_float<Kind>(values[i]));
}

// A batch of matrices, with strides in bytes. An absent one has no data.
struct Matrices {
  char* data;
  i64 outer_step, inner_step, row_step, col_step;
  Type type;

  char* at(i64 row, i64 col) const { return data + row * row_step + col * col_step; }

  Matrices one(i64 outer, i64 inner) const {
    return {data + outer * outer_step + inner * inner_step, 0, 0, row_step, col_step, type};
  }
  Matrices transposed() const { return {data, outer_step, inner_step, col_step, row_step, type}; }

  // Part of a row, as floats.
  __attribute__((noinline)) void read(i64 row, i64 col, i64 count, float* values) const {
    if (type == FP32) read_as<FP32>(at(row, col), col_step, count, values);
    else if (type == FP16) read_as<FP16>(at(row, col), col_step, count, values);
    else read_as<BF16>(at(row, col), col_step, count, values);
  }
  __attribute__((noinline)) void write(i64 row, i64 col, i64 count, const float* values) const {
    if (type == FP32) write_as<FP32>(at(row, col), col_step, count, values);
    else if (type == FP16) write_as<FP16>(at(row, col), col_step, count, values);
    else write_as<BF16>(at(row, col), col_step, count, values);
  }
};

// Whole cache lines, so that threads share none.
template <class T> struct Buffer {
  T* data;

  explicit Buffer(i64 count) : data(static_cast<T*>(aligned_alloc(64, ceil_div(count * sizeof(T) + 1, 64) * 64))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(data); }
  operator T*() const { return data; }
};

// The threads are torch's own, since both use one OpenMP runtime. It would end the threads that a smaller team
// leaves out, and start them again for torch, so a team is one thread or all that the affinity mask allows.
INLINE int team_size(int torch_threads, i64 wanted) {
  return wanted <= 1 ? 1 : lesser(torch_threads, omp_get_num_procs());
}

// Runs `work` in every thread of a team, and says whether any failed. In a running team, all its threads come here.
template <class Work> INLINE int on_team(int torch_threads, i64 wanted, Work work) {
  if (omp_get_level()) return work();
  int failed = 0;
#pragma omp parallel reduction(| : failed) num_threads(team_size(torch_threads, wanted))
  failed = work();
  return failed;
}

struct Share { i64 first, end; };

// This thread's run of `count` items, in whole `grain`s, if at most `threads` work. The first thread never has none.
INLINE Share share_of(i64 count, i64 threads = 1 << 20, i64 grain = 1) {
  i64 me = omp_get_thread_num(), working = lesser<i64>(omp_get_num_threads(), threads), grains = ceil_div(count, grain);
  return {lesser(ceil_div(grains * me, working) * grain, count), lesser(ceil_div(grains * (me + 1), working) * grain, count)};
}

constexpr i64 VALUES_WORTH_A_THREAD = 16384;  // for the elementwise kernels
