// Attention's forward pass. Lanes are queries, so a softmax never crosses them, and keys and values need no transposing.

struct Arguments {
  Matrices q, k, v, out;
  float* log_sums;
  double scale;
  i64 sequences, heads, group, m, n, size, shift, window;  // query i sees a window of keys, up to i + shift
};

constexpr int VECTORS = 3, ROWS = 4;  // of a register tile
constexpr int QUERIES = VECTORS * LANES, KEYS = 64;
constexpr float LOWEST = -1e38f;  // from -inf, a query whose keys are all masked so far would turn NaN

union Line {  // one value for each query
  Floats vectors[VECTORS];
  float lanes[QUERIES];
};

// to[row] = to[row] · fade + Σ factors[row · row_step + term · term_step] · lines[term], in whole tiles of rows.
static void multiply(const float* factors, i64 row_step, i64 term_step, const Line* lines, i64 terms, i64 rows,
                     const Line* fade, Line* to) {
  for (i64 first = 0; first < rows; first += ROWS, factors += ROWS * row_step, to += ROWS) {
    Floats sums[ROWS][VECTORS] = {};
    for (i64 term = 0; term < terms; ++term) {
#pragma GCC unroll 16
      for (int i = 0; i < ROWS * VECTORS; ++i) {
        Floats &sum = sums[i / VECTORS][i % VECTORS], factor = splat<Floats>(factors[i / VECTORS * row_step + term * term_step]);
        sum = multiply_add(factor, lines[term].vectors[i % VECTORS], sum);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < ROWS * VECTORS; ++i) {
      Floats &target = to[i / VECTORS].vectors[i % VECTORS], sum = sums[i / VECTORS][i % VECTORS];
      target = fade ? multiply_add(target, fade->vectors[i % VECTORS], sum) : sum;
    }
  }
}

// One thread's scratch.
struct Worker {
  i64 width;  // the head's size, in whole tiles
  Buffer<Line> queries, sums, scores;
  Buffer<float> rows;

  explicit Worker(i64 size)
      : width(ceil_div(size, ROWS) * ROWS), queries(width), sums(width), scores(KEYS), rows(KEYS * width) {}

  void read(const Matrices& from, i64 first, i64 count, i64 size) {
    for (i64 row = 0; row < count; ++row) from.read(first + row, 0, size, rows + row * width);
  }

  void attend(const Arguments& a, i64 sequence, i64 head, i64 first) {
    i64 count = lesser<i64>(QUERIES, a.m - first), end = lesser(a.n, first + count + a.shift);
    Matrices k = a.k.one(sequence, head / a.group), v = a.v.one(sequence, head / a.group);
    read(a.q.one(sequence, head), first, count, a.size);
    for (i64 term = 0; term < width; ++term) {
      sums[term] = queries[term] = {};
      for (i64 i = 0; term < a.size && i < count; ++i) queries[term].lanes[i] = rows[i * width + term];
    }
    Line largest, divisor = {};
    for (float& each : largest.lanes) each = LOWEST;
    for (i64 start = greater<i64>(first + a.shift - a.window + 1, 0); start < end; start += KEYS) {
      i64 keys = lesser<i64>(KEYS, end - start);
      read(k, start, keys, a.size);
      multiply(rows, width, 1, queries, a.size, keys, nullptr, scores);
      Line top = largest, fade, added = {}, *__restrict weights = scores;
      for (i64 key = 0; key < keys; ++key) {
        auto among_queries = [&](i64 more) { return int(lesser<i64>(greater<i64>(start + key - a.shift - first + more, 0), QUERIES)); };
        int first_seeing = among_queries(0), end_of_seeing = among_queries(a.window);
#pragma GCC unroll 3
        for (int i = 0; i < VECTORS; ++i) {
          Floats& score = weights[key].vectors[i];
          auto query = LANE_INDICES + i * LANES;
          score = (query >= first_seeing) & (query < end_of_seeing) ? score * float(a.scale) : splat<Floats>(-__builtin_inff());
          top.vectors[i] = score > top.vectors[i] ? score : top.vectors[i];
        }
      }
      for (i64 key = 0; key < keys; ++key)
        for (int i = 0; i < QUERIES; ++i) added.lanes[i] += weights[key].lanes[i] = exp_of(weights[key].lanes[i] - top.lanes[i]);
      for (int i = 0; i < QUERIES; ++i) {
        fade.lanes[i] = exp_of(largest.lanes[i] - top.lanes[i]);
        divisor.lanes[i] = divisor.lanes[i] * fade.lanes[i] + added.lanes[i];
      }
      largest = top;
      read(v, start, keys, a.size);
      multiply(rows, 1, width, weights, keys, a.size, &fade, sums);
    }
    for (i64 i = 0; i < count; ++i) {
      bool sees = first + i + a.shift >= 0;
      float share = 1 / divisor.lanes[i];
      for (i64 term = 0; term < a.size; ++term) rows[term] = sees ? sums[term].lanes[i] * share : 0;
      a.out.one(sequence, head).write(first + i, 0, a.size, rows);
      a.log_sums[(sequence * a.heads + head) * a.m + first + i] = sees ? largest.lanes[i] + __builtin_logf(divisor.lanes[i]) : 0;
    }
  }
};

// Returns whether memory ran out.
extern "C" int attention(const Arguments& a, int torch_threads) {
  i64 tiles = ceil_div(a.m, QUERIES), tasks = a.sequences * a.heads * tiles;
  return on_team(torch_threads, tasks, [&] {
    Worker worker(a.size);
    if (!worker.queries || !worker.sums || !worker.scores || !worker.rows) return 1;
    __builtin_memset(worker.rows, 0, sizeof(float) * KEYS * worker.width);  // a last tile reads past what is filled
    // In turns, since later queries see more keys.
    for (i64 task = omp_get_thread_num(); task < tasks; task += omp_get_num_threads())
      worker.attend(a, task / tiles / a.heads, task / tiles % a.heads, task % tiles * QUERIES);
    return 0;
  });
}
