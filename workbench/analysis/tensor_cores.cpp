// The sums of tensor cores, in doubles, which hold every step exactly. tensor_cores.py states the rule.
//
// Beside each value comes its binade: the power of two that the hardware takes for its size, and 0 for a zero.
#include <omp.h>

using i64 = long long;
using u64 = unsigned long long;

constexpr int LANES = 32;  // columns that are summed side by side

struct Arguments {
  const double *x, *x_binades;            // [m][k]
  const double *weight, *weight_binades;  // [n / LANES][k][LANES]
  const float *x_factors, *weight_factors;  // [m][runs] and [runs][n]
  float* out;                               // [m][n]
  i64 m, n, k, run, step, group;
  double aligned, kept, least_binade;  // the first two are 2 to the power of the fraction bits
};

static inline double greater(double a, double b) { return a > b ? a : b; }

// Of an fp32 value. Infinity and NaN get one that leaves them as they are.
static inline double binade_of(double value) {
  u64 bits;
  __builtin_memcpy(&bits, &value, 8);
  bits &= 0x7ffull << 52;
  __builtin_memcpy(&value, &bits, 8);
  return value > 0x1p600 ? 0x1p600 : greater(value, 0x1p-126);
}

static void add_step(const Arguments& a, i64 at, i64 weight_at, double* __restrict sums) {
  double largest[LANES], units[LANES], per_unit[LANES];
  for (int j = 0; j < LANES; ++j) largest[j] = sums[j] == 0 ? a.least_binade : binade_of(sums[j]);
  for (i64 i = 0; i < a.step; ++i)
    for (int j = 0; j < LANES; ++j)
      largest[j] = greater(largest[j], a.x_binades[at + i] * a.weight_binades[(weight_at + i) * LANES + j]);
  for (int j = 0; j < LANES; ++j) per_unit[j] = a.aligned / largest[j], units[j] = __builtin_trunc(sums[j] * per_unit[j]);
  for (i64 first = 0; first < a.step; first += a.group) {
    double terms[LANES];
    for (int j = 0; j < LANES; ++j) terms[j] = a.x[at + first] * a.weight[(weight_at + first) * LANES + j];
    for (i64 i = first + 1; i < first + a.group; ++i)
      for (int j = 0; j < LANES; ++j) terms[j] += a.x[at + i] * a.weight[(weight_at + i) * LANES + j];
    for (int j = 0; j < LANES; ++j) units[j] += __builtin_trunc(terms[j] * per_unit[j]);
  }
  for (int j = 0; j < LANES; ++j) {
    double sum = units[j] / per_unit[j], unit = binade_of(sum) / a.kept;
    sums[j] = float(__builtin_trunc(sum / unit) * unit) + 0.f;  // it may overflow, and is never -0
  }
}

extern "C" int simulate(const Arguments& a, int torch_threads) {
  i64 runs = (a.k + a.run - 1) / a.run;
#pragma omp parallel for collapse(2) num_threads(torch_threads)
  for (i64 col = 0; col < a.n; col += LANES)
    for (i64 row = 0; row < a.m; ++row) {
      float* totals = a.out + row * a.n + col;
      for (i64 run = 0; run < runs; ++run) {
        double sums[LANES] = {};
        for (i64 term = run * a.run; term < a.k && term < (run + 1) * a.run; term += a.step)
          add_step(a, row * a.k + term, col / LANES * a.k + term, sums);
        for (int j = 0; j < LANES; ++j) {
          float factor = a.x_factors[row * runs + run] * a.weight_factors[run * a.n + col + j];
          totals[j] = __builtin_fmaf(float(sums[j]), factor, totals[j]);
        }
      }
    }
  return 0;
}
