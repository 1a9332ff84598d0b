// RMSNorm of a row, in place. `spare` has room for another.
static void normalize(float* __restrict values, i64 k, const Matrices& weight, float eps, float* __restrict spare) {
  float factor = 1 / __builtin_sqrtf(dot_product(values, values, k) / k + eps);
  for (i64 i = 0; i < k; ++i) values[i] *= factor;
  if (!weight.data) return;
  weight.read(0, 0, k, spare);
  for (i64 i = 0; i < k; ++i) values[i] *= spare[i];
}
