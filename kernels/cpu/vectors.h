// What any instruction set's vectors can do.

template <class Vector, class Lane> INLINE Vector splat(Lane value) { return value - Vector{}; }
INLINE Floats as_floats(Ints values) { return __builtin_convertvector(values, Floats); }

INLINE float sum_of_lanes(Floats values) {
  typedef float Four __attribute__((vector_size(16)));
  union { Floats whole; Four fours[LANES / 4]; } parts = {values};
  Four sums = parts.fours[0];
  for (int i = 1; i < LANES / 4; ++i) sums += parts.fours[i];
  sums += (Four){sums[2], sums[3], sums[2], sums[3]};
  return sums[0] + sums[1];
}

INLINE float dot_product(const float* a, const float* b, i64 count) {
  Floats sums = {};
  i64 i = 0;
  for (; i + LANES <= count; i += LANES) sums = multiply_add(load<Floats>(a + i), load<Floats>(b + i), sums);
  float sum = sum_of_lanes(sums);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}
