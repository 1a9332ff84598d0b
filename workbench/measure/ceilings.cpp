// The two loops that no product can beat: reading memory, and multiplying in registers.
#include <omp.h>

#if defined(__AVX512F__)
constexpr int BYTES = 64;
#elif defined(__AVX__)
constexpr int BYTES = 32;
#else
constexpr int BYTES = 16;
#endif
typedef float Floats __attribute__((vector_size(BYTES)));
constexpr int LANES = BYTES / 4, CHAINS = 12;

struct Arguments {
  const Floats* data;
  float* found;  // the lanes, and then a result that keeps the work from being optimized away
  long long count, streams, ahead;
};

// `count` bytes. Each thread reads `streams` places at once, and prefetches `ahead` bytes further on.
extern "C" int read_all(const Arguments& a, int threads) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    long long length = a.count / BYTES / omp_get_num_threads() / a.streams / 4 * 4;
    const Floats* mine = a.data + omp_get_thread_num() * a.streams * length;
    Floats sums[4] = {};
    for (long long i = 0; i < length; i += 4)
      for (const Floats* at = mine + i; at < mine + a.streams * length; at += length)
        for (int j = 0; j < 4; ++j) {
          if (a.ahead && j * BYTES % 64 == 0) __builtin_prefetch((const char*)(at + j) + a.ahead, 0, 2);
          sums[j] += at[j];
        }
    for (int lane = 0; lane < LANES; ++lane) total += sums[0][lane] + sums[1][lane] + sums[2][lane] + sums[3][lane];
  }
  a.found[1] = total;
  return 0;
}

// Each thread makes `count` multiply-adds of whole vectors.
extern "C" int multiply(const Arguments& a, int threads) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Floats sums[CHAINS], factor = a.data[0], addend = a.data[1];
    for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = a.data[2 + chain];
    for (long long i = 0; i < a.count; i += CHAINS)
#pragma GCC unroll 12
      for (int chain = 0; chain < CHAINS; ++chain) sums[chain] = sums[chain] * factor + addend;
    for (int chain = 0; chain < CHAINS; ++chain)
      for (int lane = 0; lane < LANES; ++lane) total += sums[chain][lane];
  }
  a.found[0] = LANES, a.found[1] = total;
  return 0;
}

extern "C" int multiply_alone(const Arguments& a, int) { return multiply(a, 1); }
