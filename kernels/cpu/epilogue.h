// What the products share: a weight's parts, and what happens to a row of sums.

struct Weight { Matrices codes, scales, zeros, bias; };

enum Activation : i64 { NONE, RELU, GELU, GELU_TANH, SILU };

static void activate(Activation kind, i64 count, float* values) {
  for (i64 i = 0; kind != NONE && i < count; ++i) {
    float v = values[i], gate = kind == SILU ? v : v * (1.59576912f + 0.07135482f * v * v);
    if (kind == RELU) values[i] = v < 0 ? 0 : v;
    else if (kind == GELU) values[i] = 0.5f * v * (1 + __builtin_erff(v * 0.70710678f));
    else values[i] = v / (1 + __builtin_expf(-gate));  // (1 + tanh u) / 2 is sigmoid(2u)
  }
}

// `side` has room for `cols` values.
INLINE void add_row(float* to, const Matrices& addend, i64 row, i64 col, i64 cols, float factor, float* side) {
  if (!addend.data) return;
  addend.read(row, col, cols, side);
  for (i64 i = 0; i < cols; ++i) to[i] += factor * side[i];
}
