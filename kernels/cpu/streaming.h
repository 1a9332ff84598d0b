// A few rows of float x by 4 or 2-bit weights. Lanes run along K, so the weight is read once, in order, as it lies.
// Each code indexes a register that holds its group's sixteen values.

struct Arguments {
  Matrices x;
  Weight weights[2];  // the second only if gated
  Matrices out, residual;
  const int* order;
  double alpha, beta;
  Activation activation;
  i64 n, k, task_cols, threads;
};

constexpr int UNIT_BYTES = 4 * BITS, CODES = 1 << BITS, MOST_TASK_COLS = 256;
constexpr int PER_INDEX = 4 / BITS;  // a look-up's four bits hold this many codes, each with a table of its own

// A unit's words are repeated across the lanes, and each lane shifts another code down.
INLINE constexpr int shift_of(int half, int lane) { return BITS == 4 ? half * 16 + lane / 4 * 4 : lane / 2 * 4 + 2 * half; }
INLINE constexpr int term_of(int half, int lane) {
  int word = lane % BITS, shift = shift_of(half, lane);
  return 4 * (word * (8 / BITS) + shift % 8 / BITS) + shift / 8;
}

INLINE __m512i repeated(const char* unit) {
  if (BITS == 4) return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)unit));
  return _mm512_set1_epi64(load<i64>(unit));
}

struct Tables {
  alignas(64) int shifts[2][16] = {}, terms[2][16] = {};
  alignas(64) float levels[PER_INDEX][CODES][16] = {};  // code - zero, for each zero point; or the table's values

  constexpr Tables() {
    for (int lane = 0; lane < 16; ++lane) {
      for (int half = 0; half < 2; ++half) shifts[half][lane] = shift_of(half, lane), terms[half][lane] = term_of(half, lane);
      for (int i = 0; i < PER_INDEX; ++i)
        for (int zero = 0, code = (lane >> i * BITS) % CODES; zero < CODES; ++zero)
          levels[i][zero][lane] = BY_TABLE ? __builtin_bit_cast(float, LEVELS[code]) : code - zero;
    }
  }
};
constexpr Tables TABLES;

// A row of x in the order of the lanes, padded with zeros. `line` has room for a padded row, twice.
static void stage(const Arguments& a, i64 row, i64 units, float* line, float* terms) {
  float* unordered = a.order ? line + 32 * units : line;
  a.x.read(row, 0, a.k, unordered);
  if (a.order) for (i64 i = 0; i < a.k; ++i) line[i] = unordered[a.order[i]];
  for (i64 i = a.k; i < 32 * units; ++i) line[i] = 0;
  for (i64 unit = 0; unit < units; ++unit, line += 32, terms += 32 * ROWS)
    for (int half = 0; half < 2; ++half)
      store(terms + 16 * half, _mm512_permutex2var_ps(load<__m512>(line), load<__m512i>(TABLES.terms[half]), load<__m512>(line + 16)));
}

INLINE float scale_at(const char* at) {
  if (SCALE_TYPE == FP16) return _mm512_cvtss_f32(_mm512_cvtph_ps(_mm256_set1_epi16(load<short>(at))));
  return to_float<SCALE_TYPE>(load<Held<SCALE_TYPE>::Bits>(at));
}

// COLS columns from `col` on. Past the last, that one is repeated.
INLINE void multiply(const Weight& weight, const float* x, i64 units, i64 col, i64 n, float* sums) {
  const char *codes[COLS], *scales[COLS], *zeros[COLS];
  __m512 totals[COLS][ROWS][2] = {}, values[COLS][PER_INDEX];
  for (int c = 0; c < COLS; ++c) {
    i64 row = lesser(col + c, n - 1), block = row / WEIGHT_BLOCK_ROWS;
    codes[c] = weight.codes.at(row, 0), scales[c] = weight.scales.at(block, 0), zeros[c] = weight.zeros.at(block, 0);
  }
  const char* ahead = codes[0] + greater<i64>(PREFETCH, COLS * weight.codes.row_step);
  auto multiply_unit = [&](i64 unit) __attribute__((always_inline)) {
    for (int byte = 0; PREFETCH && byte < COLS * UNIT_BYTES; byte += 64)
      __builtin_prefetch(ahead + unit * COLS * UNIT_BYTES + byte, 0, 2);
    for (int c = 0; c < COLS; ++c) {
      __m512i words = repeated(codes[c] + unit * UNIT_BYTES);
      for (int half = 0; half < 2; ++half) {
        __m512i indices = _mm512_srlv_epi32(words, load<__m512i>(TABLES.shifts[half / PER_INDEX]));
        __m512 w = _mm512_permutexvar_ps(indices, values[c][half % PER_INDEX]);
        for (int r = 0; r < ROWS; ++r)
          totals[c][r][half] = _mm512_fmadd_ps(w, load<__m512>(x + (unit * ROWS + r) * 32 + 16 * half), totals[c][r][half]);
      }
    }
  };
  for (i64 unit = 0, group = 0; unit < units; ++group) {
    for (int c = 0; c < COLS; ++c) {
      int zero = ASYM ? u8(zeros[c][group * weight.zeros.col_step]) % CODES : CODES / 2;
      float scale = scale_at(scales[c] + group * weight.scales.col_step);
      for (int i = 0; i < PER_INDEX; ++i) values[c][i] = load<__m512>(TABLES.levels[i][zero]) * scale;
    }
    if (GROUP_UNITS && unit + GROUP_UNITS <= units)
#pragma GCC unroll 4
      for (int i = 0; i < GROUP_UNITS; ++i) multiply_unit(unit++);
    else
      while (unit < units) multiply_unit(unit++);
  }
  for (int c = 0; c < COLS; ++c)
    for (int r = 0; r < ROWS; ++r) sums[r * MOST_TASK_COLS + c] = _mm512_reduce_add_ps(totals[c][r][0] + totals[c][r][1]);
}

static void run_task(const Arguments& a, const float* x, i64 units, i64 first, i64 cols) {
  float sums[2][ROWS * MOST_TASK_COLS], side[MOST_TASK_COLS];
  int halves = a.weights[1].codes.data ? 2 : 1;
  for (int half = 0; half < halves; ++half)
    for (i64 col = 0; col < cols; col += COLS) multiply(a.weights[half], x, units, first + col, a.n, sums[half] + col);
  for (int row = 0; row < ROWS; ++row) {
    float *values = sums[0] + row * MOST_TASK_COLS, *ups = sums[1] + row * MOST_TASK_COLS;
    for (i64 i = 0; i < cols; ++i) values[i] *= float(a.alpha);
    finish_row(a, row, first, cols, values, ups, side);
  }
}

// Returns whether memory ran out.
extern "C" int streaming(const Arguments& a, int torch_threads) {
  return on_team(torch_threads, lesser(a.threads, ceil_div(a.n, a.task_cols)), [&] {
    i64 units = ceil_div(a.k, 32);
    Buffer<float> x((ROWS + 2) * 32 * units);
    if (!x) return 1;
    for (int row = 0; row < ROWS; ++row) stage(a, row, units, x + ROWS * 32 * units, x + 32 * row);
    // Each thread has one run of columns, so that the hardware's prefetcher follows it.
    for (auto [col, end] = share_of(a.n, a.threads, a.task_cols); col < end; col += a.task_cols)
      run_task(a, x, units, col, lesser(a.task_cols, end - col));
    return 0;
  });
}
