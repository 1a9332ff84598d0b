// Quantizes rows, or groups within them, and packs the codes. Each step is formats/reference.py's, in fp32.

struct Arguments {
  Matrices x, out, scales, zeros, given;
  double floor, ceiling;
  i64 outer_batch, inner_batch, m, k, group;
};

constexpr float LOWEST = ASYM ? 0 : -(1 << (BITS - 1)), HIGHEST = LOWEST + (1 << BITS) - 1;

// For sizes below 2^22: the addition does the rounding.
INLINE float nearest_even(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

INLINE float clamp(float value, float low, float high) { return lesser(greater(value, low), high); }

static void quantize_group(const Arguments& a, i64 row, i64 group, const float* values, i64 count, u8* __restrict codes) {
  // Finite floats of one sign order as their bits do, and a maximum of integers vectorizes.
  int above = 0, below = 0, largest = 0;
  for (i64 i = 0; i < count; ++i) {
    int bits = bits_as<int>(values[i]), size = bits & 0x7fffffff, finite = size & -(size < 0x7f800000);
    above = greater(above, finite & ~(bits >> 31)), below = greater(below, finite & bits >> 31);
    largest = greater(largest, size);
  }
  float high = bits_as<float>(above), low = bits_as<float>(below), scale, zero = 0;
  if (a.given.data) a.given.read(row, group, 1, &scale);
  else scale = greater(ASYM ? (high / 2 + low / 2) / (HIGHEST / 2) : greater(high, low) / HIGHEST, float(a.floor));
  a.scales.write(row, group, 1, &scale);
  if (a.scales.type != FP32) a.scales.read(row, group, 1, &scale);  // as it was rounded
  if (ASYM) *a.zeros.at(row, group) = int(zero = nearest_even(clamp(low / scale, 0, HIGHEST)));
  float reach = float(a.ceiling) / __builtin_fabsf(scale);
  reach = BITS == 8 && !ASYM ? 256 : reach == reach ? int(lesser(reach, 256.f)) : 0;
  float least = greater(LOWEST - zero, -reach), most = lesser(HIGHEST - zero, reach);
  for (i64 i = 0; i < count; ++i) {
    float scaled = values[i] / scale;
    codes[i] = int(nearest_even(clamp(scaled == scaled ? scaled : 0, least, most)) + zero);
  }
  float lost = __builtin_nanf("");
  if (largest >= 0x7f800000) a.scales.write(row, group, 1, &lost);
}

// Returns whether memory ran out.
extern "C" int quantize(const Arguments& all, int torch_threads) {
  i64 rows = all.outer_batch * all.inner_batch * all.m;
  return on_team(torch_threads, lesser(rows, rows * all.k / VALUES_WORTH_A_THREAD), [&] {
    Buffer<float> values(all.k);
    Buffer<u8> codes(BITS < 8 ? all.k : 0);
    if (!values || !codes) return 1;
    for (auto [line, end] = share_of(rows); line < end; ++line) {
      i64 row = line % all.m, matrix = line / all.m;
      Arguments a = all;
      Matrices* each[] = {&a.x, &a.out, &a.scales, &a.zeros, &a.given};
      for (Matrices* one : each) *one = one->one(matrix / a.inner_batch, matrix % a.inner_batch);
      u8* out = reinterpret_cast<u8*>(a.out.at(row, 0));
      a.x.read(row, 0, a.k, values);
      for (i64 start = 0, group = 0; start < a.k; start += a.group, ++group)
        quantize_group(a, row, group, values + start, lesser(a.group, a.k - start), (BITS < 8 ? codes : out) + start);
      if (BITS < 8) pack_row(codes, a.k, -LOWEST, out);
    }
    return 0;
  });
}
