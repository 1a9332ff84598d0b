// RMSNorm with its residual. Threads share the rows.

struct Arguments {
  Matrices x, residual, weight, out, total;
  double eps;
  i64 m, k;
};

// Returns whether memory ran out.
extern "C" int rms_norm(const Arguments& a, int torch_threads) {
  return on_team(torch_threads, lesser(a.m, a.m * a.k / VALUES_WORTH_A_THREAD), [&] {
    auto [first, end] = share_of(a.m);
    Buffer<float> values(2 * a.k);
    if (!values) return 1;
    float* spare = values + a.k;
    for (i64 row = first; row < end; ++row) {
      a.x.read(row, 0, a.k, values);
      if (a.residual.data) {
        a.residual.read(row, 0, a.k, spare);
        for (i64 i = 0; i < a.k; ++i) values[i] += spare[i];
        a.total.write(row, 0, a.k, values);
        a.total.read(row, 0, a.k, values);  // as it was rounded
      }
      normalize(values, a.k, a.weight, a.eps, spare);
      a.out.write(row, 0, a.k, values);
    }
    return 0;
  });
}
