// What the products share: a weight's parts, and what happens to a row of sums.

struct Weight { Matrices codes, scales, zeros, bias; };

enum Activation : i64 { NONE, RELU, GELU, GELU_TANH, SILU };

static void activate(Activation kind, i64 count, float* values) {
  auto each = [&](auto function) {
    for (i64 i = 0; i < count; ++i) values[i] = function(values[i]);
  };
  if (kind == RELU) each([](float v) { return v < 0 ? 0 : v; });
  if (kind == GELU) each([](float v) { return 0.5f * v * (1 + __builtin_erff(v * 0.70710678f)); });
  if (kind == SILU) each([](float v) { return v / (1 + exp_of(-v)); });
  // (1 + tanh u) / 2 is sigmoid(2u).
  if (kind == GELU_TANH) each([](float v) { return v / (1 + exp_of(-v * (1.59576912f + 0.07135482f * v * v))); });
}

// `side` has room for `cols` values.
INLINE void add_row(float* to, const Matrices& addend, i64 row, i64 col, i64 cols, float factor, float* side) {
  if (!addend.data) return;
  addend.read(row, col, cols, side);
  for (i64 i = 0; i < cols; ++i) to[i] += factor * side[i];
}

// From part of a row's scaled sums to the output. `ups` are the up projection's, if it is gated.
template <class Arguments>
static void finish_row(const Arguments& a, i64 row, i64 col, i64 cols, float* values, float* ups, float* side) {
  add_row(values, a.weights[0].bias, 0, col, cols, 1.f, side);
  add_row(values, a.residual, row, col, cols, a.beta, side);
  activate(a.activation, cols, values);
  if (a.weights[1].codes.data) {
    add_row(ups, a.weights[1].bias, 0, col, cols, 1.f, side);
    for (i64 i = 0; i < cols; ++i) values[i] *= ups[i];
  }
  a.out.write(row, col, cols, values);
}
