// Quantizes rows, or groups within them, and packs the codes. Each step is formats/reference.py's, in fp32.

struct Arguments {
  Matrices x, out, scales, zeros, given;
  double floor, ceiling;
  i64 outer_batch, inner_batch, m, k, group;
};

constexpr float LOWEST = ASYM ? 0 : -(1 << (BITS - 1)), HIGHEST = LOWEST + (1 << BITS) - 1;
constexpr bool SIDED = ASYM || ABOVE != BELOW;  // whether the greatest value and the least are told apart

// For sizes below 2^22: the addition does the rounding.
INLINE float nearest_even(float value) { return value + 0x1.8p23f - 0x1.8p23f; }

INLINE float clamp(float value, float low, float high) { return lesser(greater(value, low), high); }

// Calls `work(group, start, count)`. The usual count is a constant there, which spares its loops their set-up.
template <class Work> INLINE void each_group(const Arguments& a, Work work) {
  i64 group = 0, start = 0, k = a.k, width = a.group;
  for (; width == 32 && start + 32 <= k; start += 32) work(group++, start, 32);
  for (; start < k; start += width) work(group++, start, lesser(width, k - start));
}

// In passes over all its groups, so that one group's divisions do not wait for another's. `spare` has 3 for each.
static void quantize_row(const Arguments& a, i64 row, const float* values, float* spare, u8* __restrict codes) {
  i64 groups = ceil_div(a.k, a.group);
  float *scales = spare, *lows = spare + groups, *sizes = spare + 2 * groups, floor = a.floor, ceiling = a.ceiling;
  each_group(a, [&](i64 group, i64 start, i64 count) __attribute__((always_inline)) {
    // Finite floats of one sign order as their bits do, and a maximum of integers vectorizes.
    int above = 0, below = 0, largest = 0;
#pragma GCC unroll 4
    for (i64 i = start; i < start + count; ++i) {
      int bits = bits_as<int>(values[i]), size = bits & 0x7fffffff, finite = size & -(size < 0x7f800000);
      above = greater(above, SIDED ? finite & ~(bits >> 31) : finite), largest = greater(largest, size);
      if (SIDED) below = greater(below, finite & bits >> 31);
    }
    float high = bits_as<float>(above), low = lows[group] = bits_as<float>(below);
    scales[group] = greater(ASYM ? (high / 2 + low / 2) / (HIGHEST / 2) : greater(high / ABOVE, low / BELOW), floor);
    if (!ASYM && ABOVE > HIGHEST) scales[group] = greater(scales[group], greater((high - low) / HIGHEST, (high - low) / LOWEST));
    sizes[group] = bits_as<float>(largest);
  });
  if (a.given.data) a.given.read(row, 0, groups, scales);
  a.scales.write(row, 0, groups, scales);
  if (a.scales.type != FP32) a.scales.read(row, 0, groups, scales);  // as they were rounded
  each_group(a, [&](i64 group, i64 start, i64 count) __attribute__((always_inline)) {
    float scale = scales[group], zero = 0, reach = ceiling / __builtin_fabsf(scale);
    if (ASYM) *a.zeros.at(row, group) = int(zero = nearest_even(clamp(lows[group] / scale, 0, HIGHEST)));
    reach = BITS == 8 && !ASYM ? 256 : reach == reach ? int(lesser(reach, 256.f)) : 0;
    float least = greater(LOWEST - zero, -reach), most = lesser(HIGHEST - zero, reach);
#pragma GCC unroll 4
    for (i64 i = start; i < start + count; ++i) {
      float scaled = values[i] / scale;
      codes[i] = int(nearest_even(clamp(scaled == scaled ? scaled : 0, least, most)) + zero);
    }
    float lost = __builtin_nanf("");
    if (bits_as<int>(sizes[group]) >= 0x7f800000) a.scales.write(row, group, 1, &lost);
  });
}

// Returns whether memory ran out.
extern "C" int quantize(const Arguments& all, int torch_threads) {
  i64 rows = all.outer_batch * all.inner_batch * all.m;
  return on_team(torch_threads, lesser(rows, rows * all.k / VALUES_WORTH_A_THREAD), [&] {
    Buffer<float> values(all.k + 3 * ceil_div(all.k, all.group));
    Buffer<u8> codes(BITS < 8 ? all.k : 0);
    if (!values || !codes) return 1;
    for (auto [line, end] = share_of(rows); line < end; ++line) {
      i64 row = line % all.m, matrix = line / all.m;
      Arguments a = all;
      Matrices* each[] = {&a.x, &a.out, &a.scales, &a.zeros, &a.given};
      for (Matrices* one : each) *one = one->one(matrix / a.inner_batch, matrix % a.inner_batch);
      u8* out = reinterpret_cast<u8*>(a.out.at(row, 0));
      a.x.read(row, 0, a.k, values);
      quantize_row(a, row, values, values + a.k, BITS < 8 ? codes : out);
      if (BITS < 8) pack_row(codes, a.k, -LOWEST, out);
    }
    return 0;
  });
}
