// A few rows of x by a weight that is read once, as it lies. Lanes run along K, a word of the weight each.

struct Arguments {
  Matrices x, x_scales, norm_weight;
  Weight weights[2];  // the second only if gated
  Matrices out, residual;
  const int* counts;
  double alpha, beta, norm_eps;
  Activation activation;
  i64 outer_batch, inner_batch, m, n, k, threads;
};

constexpr bool DENSE = BITS > 8;
constexpr int PARTS = (DENSE ? 32 : 8) / BITS;  // of a word: numbers, or quads of codes
constexpr int LANE_TERMS = 32 / BITS, TERMS = LANES * LANE_TERMS, VECTOR_BYTES = 4 * LANES;

// The terms of one row of x that meet one vector of the weight.
struct Staged {
  Ints parts[PARTS];  // floats, if DENSE
  Ints offset[!DENSE];  // each lane's -Σx: as a float if ASYM, and otherwise times the middle code
  Floats scale[!DENSE];
};

// Adds each lane's products of a word of codes.
INLINE Ints dot(Ints sums, Words codes, const Ints* x) {
  if (BITS == 8 && !ASYM) codes ^= 0x80808080;
  constexpr u32 MASK = (BITS < 8 ? (1u << BITS % 8) - 1 : 255) * 0x01010101;
#if BYTE_DOT
  for (int part = 0; part < PARTS; ++part) sums = dot_quads(sums, (Ints)(codes >> part * BITS % 8 & MASK), x[part]);
  return sums;
#else
  if (BITS == 8)  // whole bytes would saturate the pairs
    return sums + add_pairs(dot_pairs((Ints)(codes & 0x0f0f0f0f), x[0]), 1) +
           add_pairs(dot_pairs((Ints)(codes >> 4 & 0x0f0f0f0f), x[0]), 16);
  Shorts pairs = {};
  for (int part = 0; part < PARTS; ++part) pairs += dot_pairs((Ints)(codes >> part * BITS % 8 & MASK), x[part]);
  return sums + add_pairs(pairs, 1);
#endif
}

// Each lane's block's value, for this vector of a row.
template <int Group> INLINE Floats by_lane(const float* values, i64 vector) {
  if constexpr (Group == 0) return splat<Floats>(values[0]);
  else if constexpr (Group >= TERMS) return splat<Floats>(values[u32(vector) / (Group / TERMS)]);
  else {
    values += vector * (TERMS / Group);
    Floats found = splat<Floats>(values[0]);
    for (int block = 1; block < TERMS / Group; ++block)
      found = LANE_INDICES >= block * Group / LANE_TERMS ? splat<Floats>(values[block]) : found;
    return found;
  }
}

INLINE Floats widened(Words words, int part) {
  if (WEIGHT_TYPE != FP16) return (Floats)(WEIGHT_TYPE == FP32 ? words : part ? words & 0xffff0000 : words << 16);
  Words half = words >> 16 * part, size = (half & 0x7fff) << 13;
  Words normal = size + (size >= 0x0f800000 ? splat<Words>(0x70000000u) : splat<Words>(0x38000000u));
  return (Floats)((size < 0x00800000 ? (Words)((Floats)(size + 0x38800000) - 0x1p-14f) : normal) | (half & 0x8000) << 16);
}

// `line` has room for a padded row of floats, twice.
static void stage(const Arguments& a, i64 row, i64 vectors, float* line, Staged* to) {
  const char* words = DENSE ? reinterpret_cast<char*>(line) : a.x.at(row, 0);
  if constexpr (DENSE) {
    a.x.read(row, 0, a.k, line);
    if (a.norm_weight.data) normalize(line, a.k, a.norm_weight, a.norm_eps, line + a.k);
    for (i64 i = a.k; i < vectors * TERMS; ++i) line[i] = 0;
  } else a.x_scales.read(row, 0, X_GROUP ? ceil_div(a.k, greater(X_GROUP, 1)) : 1, line);
  for (i64 vector = 0; vector < vectors; ++vector, to += ROWS) {
    for (int lane = 0; lane < LANES; ++lane)
      for (int part = 0; part < PARTS; ++part, words += 4) to->parts[part][lane] = load<int>(words);
    if constexpr (!DENSE) {
      constexpr u32 ONES = BITS == 8 && !ASYM ? 0x81818181 : BITS == 8 ? 0x01010101 : BITS == 4 ? 0x11111111 : 0x55555555;
      Ints negated = -dot(Ints{}, splat<Words>(ONES), to->parts);
      to->offset[0] = ASYM ? (Ints)as_floats(negated) : negated << (BITS - 1) % 8;
      to->scale[0] = by_lane<X_GROUP>(line, vector);
    }
  }
}

// One row of the weight.
struct Column {
  const char* codes;
  const float *scales, *zeros;

  // What is not stored as floats is converted into `spare`.
  __attribute__((always_inline)) void aim(const Weight& weight, i64 col, i64 groups, float* spare) {
    codes = weight.codes.at(col, 0), scales = spare, zeros = spare + groups;
    if (DENSE) return;
    const char* stored = weight.scales.at(col / WEIGHT_BLOCK_ROWS, 0);
    for (i64 byte = 0; PREFETCH && byte < weight.scales.row_step; byte += 64) __builtin_prefetch(stored + byte + PREFETCH / 2);
    if (SCALE_TYPE == FP32) scales = reinterpret_cast<const float*>(stored);
    else read_as<SCALE_TYPE>(stored, 2, groups, spare);
    for (i64 i = 0; ASYM && i < groups; ++i) spare[groups + i] = u8(weight.zeros.at(col / WEIGHT_BLOCK_ROWS, 0)[i]);
  }
};

// COLS rows of the weight by ROWS of x. Only an unquantized row may end within a vector.
INLINE void multiply(const Column (&columns)[COLS], const Staged* x, i64 k, Floats (&sums)[COLS][ROWS]) {
  auto step = [&](i64 vector, auto read) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int c = 0; c < COLS; ++c) {
      const char* at = columns[c].codes + vector * VECTOR_BYTES;
      if (PREFETCH) __builtin_prefetch(at + PREFETCH);
      Words words = read(at);
#pragma GCC unroll 4
      for (int r = 0; r < ROWS; ++r) {
        const Staged& terms = x[vector * ROWS + r];
        if constexpr (DENSE) {
          for (int part = 0; part < PARTS; ++part)
            sums[c][r] = multiply_add(widened(words, part), (Floats)terms.parts[part], sums[c][r]);
        } else {
          Floats exact = as_floats(dot(ASYM ? Ints{} : terms.offset[0], words, terms.parts));
          if (ASYM) exact = multiply_add(by_lane<GROUP>(columns[c].zeros, vector), (Floats)terms.offset[0], exact);
          sums[c][r] = multiply_add(exact * by_lane<GROUP>(columns[c].scales, vector), terms.scale[0], sums[c][r]);
        }
      }
    }
  };
  for (i64 vector = 0; vector < k / TERMS; ++vector) step(vector, [](const char* at) { return load<Words>(at); });
  if (DENSE && k % TERMS)
    step(k / TERMS, [&](const char* at) {
      Words words = {};
      __builtin_memcpy(&words, at, k % TERMS * BITS / 8);
      return words;
    });
}

// Returns whether memory ran out.
static int run_share(const Arguments& a) {
  auto [first, end] = share_of(a.n, a.threads, 16);
  if (first == end) return 0;
  // Memory is faster with several pages in flight, so each of the COLS walks a stretch of its own.
  i64 count = end - first, stretch = ceil_div(count, COLS), halves = a.weights[1].codes.data ? 2 : 1;
  auto col_of = [&](int c, i64 step) { return lesser(c * stretch + step, count - 1); };
  for (i64 byte = 0; byte < PREFETCH; byte += 64)
    for (int c = 0; c < COLS; ++c) __builtin_prefetch(a.weights[0].codes.at(first + col_of(c, 0), 0) + byte);

  i64 vectors = ceil_div(a.k, TERMS), groups = GROUP ? ceil_div(a.k, greater(GROUP, 1)) : 1, blocks = ceil_div(a.m, ROWS);
  Buffer<Staged> x(blocks * vectors * ROWS);
  Buffer<float> totals(blocks * ROWS * halves * count), spare(greater(count, 2 * greater(vectors * TERMS, COLS * groups)));
  if (!x || !totals || !spare) return 1;
  for (i64 row = 0; row < blocks * ROWS; ++row)
    stage(a, lesser(row, a.m - 1), vectors, spare, x + row / ROWS * vectors * ROWS + row % ROWS);

  for (int half = 0; half < halves; ++half)
    for (i64 step = 0; step < stretch; ++step) {
      Column columns[COLS];
      for (int c = 0; c < COLS; ++c) columns[c].aim(a.weights[half], first + col_of(c, step), groups, spare + 2 * c * groups);
      for (i64 block = 0; block < blocks; ++block) {
        Floats sums[COLS][ROWS] = {};
        multiply(columns, x + block * vectors * ROWS, a.k, sums);
#pragma GCC unroll 16
        for (int i = 0; i < COLS * ROWS; ++i)
          totals[((block * ROWS + i % ROWS) * halves + half) * count + col_of(i / ROWS, step)] =
              sum_of_lanes(sums[i / ROWS][i % ROWS]);
      }
    }
  for (i64 row = 0; row < a.m; ++row) {
    float* values = totals + row * halves * count;
    for (i64 i = 0; i < halves * count; ++i) values[i] *= float(a.alpha);
    finish_row(a, row, first, count, values, values + count, spare);
  }
  return 0;
}

extern "C" int gemv(const Arguments& a, int torch_threads) {
  return on_team(torch_threads, lesser(a.threads, a.n / 16), [&] {
    int failed = 0;
    each_product(a, [&](const Arguments& one) { failed |= run_share(one); });
    return failed;
  });
}
