// What the products share: a weight's parts, and what happens to a row of sums.

struct Weight { Matrices codes, scales, zeros, factors, bias; };

enum Activation : i64 { NONE, RELU, GELU, GELU_TANH, SILU, CLAMPED };

static void activate(Activation kind, i64 count, float* values) {
  auto each = [&](auto function) {
    for (i64 i = 0; i < count; ++i) values[i] = function(values[i]);
  };
  if (kind == RELU) each([](float v) { return v < 0 ? 0 : v; });
  if (kind == GELU) each([](float v) { return 0.5f * v * (1 + __builtin_erff(v * 0.70710678f)); });
  if (kind == SILU) each([](float v) { return v / (1 + exp_of(-v)); });
  if (kind == CLAMPED) each([](float v) { return lesser(7.f, v) / (1 + exp_of(-1.702f * lesser(7.f, v))); });
  // (1 + tanh u) / 2 is sigmoid(2u).
  if (kind == GELU_TANH) each([](float v) { return v / (1 + exp_of(-v * (1.59576912f + 0.07135482f * v * v))); });
}

// `side` has room for `cols` values.
INLINE void add_row(float* to, const Matrices& addend, i64 row, i64 col, i64 cols, float factor, float* side) {
  if (!addend.data) return;
  addend.read(row, col, cols, side);
  for (i64 i = 0; i < cols; ++i) to[i] += factor * side[i];
}

INLINE void apply_factors(float* to, const Matrices& factors, i64 col, i64 cols, float* side) {
  if (!factors.data) return;
  factors.transposed().read(0, col, cols, side);
  for (i64 i = 0; i < cols; ++i) to[i] *= side[i];
}

// From part of a row's scaled sums to the output. `ups` are the up projection's, if it is gated.
template <class Arguments>
static void finish_row(const Arguments& a, i64 row, i64 col, i64 cols, float* values, float* ups, float* side) {
  apply_factors(values, a.weights[0].factors, col, cols, side);
  add_row(values, a.weights[0].bias, 0, col, cols, 1.f, side);
  add_row(values, a.residual, row, col, cols, a.beta, side);
  activate(a.activation, cols, values);
  if (a.weights[1].codes.data) {
    apply_factors(ups, a.weights[1].factors, col, cols, side);
    add_row(ups, a.weights[1].bias, 0, col, cols, 1.f, side);
    for (i64 i = 0; a.activation == CLAMPED && i < cols; ++i) ups[i] = greater(-7.f, lesser(7.f, ups[i])) + 1;
    for (i64 i = 0; i < cols; ++i) values[i] *= ups[i];
  }
  a.out.write(row, col, cols, values);
}

// Calls `work` with each product of a batch. With `counts`, they are groups: each takes so many of x's rows in turn.
template <class Arguments, class Work> INLINE void each_product(const Arguments& all, Work work) {
  i64 start = 0;
  for (i64 matrix = 0; matrix < all.outer_batch * all.inner_batch; ++matrix) {
    Arguments a = all;
    if (all.counts && !(a.m = lesser<i64>(greater(all.counts[matrix], 0), all.m - start))) continue;
    i64 outer = matrix / all.inner_batch, inner = matrix % all.inner_batch;
    Matrices* by_rows[] = {&a.x, &a.x_scales, &a.out, &a.residual};
    for (Matrices* each : by_rows) *each = each->one(outer, inner), each->data = each->at(start, 0);
    for (Weight& w : a.weights) {
      Matrices* parts[] = {&w.codes, &w.scales, &w.zeros, &w.factors, &w.bias};
      for (Matrices* each : parts) *each = each->one(outer, inner);
    }
    work(a);
    start += all.counts ? a.m : 0;
  }
  if (!all.counts) return;
  for (auto [row, end] = share_of(all.m - start); row < end; ++row)  // a grouped output is contiguous
    __builtin_memset(all.out.at(start + row, 0), 0, all.n * (all.out.type == FP32 ? 4 : 2));
}
