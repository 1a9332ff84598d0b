// The loops around the register tiles: rows of x in blocks, then tasks of columns, then blocks of K.

struct Arguments {
  Matrices x, x_scales;
  Weight weights[2];  // the second only if gated
  Matrices out, residual;
  const int *order, *counts;
  double alpha, beta;
  Activation activation;
  i64 outer_batch, inner_batch, m, n, k, row_bytes, block_m, block_n, block_k, threads;

  int halves() const { return weights[1].codes.data ? 2 : 1; }
};

// One thread's scratch, and its work on one task: `cols` columns of the output, for a block of rows.
struct Worker {
  Buffer<u32> words, decoded, scales, zeros;
  Buffer<Sum> sums;
  Buffer<float> values;
  Buffer<Term> line;

  explicit Worker(const Arguments& a)
      : words((a.block_k * greater(BITS, 2) / 32 + 4) * COLS), decoded(a.block_k / 32 * DECODED_PER_UNIT * COLS),
        scales(a.block_k / SPAN * COLS), zeros(a.block_k / SEGMENT * COLS), sums(a.halves() * a.block_m * a.block_n),
        values(3 * a.block_n), line(2 * (a.k + SEGMENT)) {}

  bool allocated() const { return words && decoded && scales && zeros && sums && values && line; }

  static void prefetch_rows(const Matrices& blocks, i64 row, i64 rows) {
    if (!PREFETCH || WEIGHT_BLOCK_ROWS != 1 || blocks.row_step > 4096) return;
    for (i64 byte = 0; byte < rows * blocks.row_step; byte += 64) __builtin_prefetch(blocks.at(row, 0) + byte, 0, 2);
  }

  // `next` is the weight, and `next_col` the column, that this thread turns to afterwards.
  void multiply(const Arguments& a, const Activations& x, int half, i64 first_col, i64 cols, const Weight& next, i64 next_col) {
    const Weight& weight = a.weights[half];
    Sum* task_sums = sums + half * a.block_m * a.block_n;
    __builtin_memset(task_sums, 0, sizeof(Sum) * x.rows * a.block_n);
    prefetch_rows(next.scales, next_col, cols);
    prefetch_rows(next.zeros, next_col, cols);
    Ahead ahead(next.codes.at(next_col, 0), a.block_n * next.codes.row_step);
    i64 groups = group_of(ceil_div(a.k, SPAN) - 1) + 1;
    i64 prefetches = greater(PREFETCHES_PER_UNIT, 1) * greater<i64>(x.rows / ROWS, 1);
    i64 fetch_step = ceil_div(4 * BITS * (COLS - FETCHED_IN_STAGING), prefetches);
    for (i64 term = 0; term < a.k; term += a.block_k) {
      i64 first = term / SEGMENT, segments = ceil_div(lesser(a.block_k, a.k - term), SEGMENT);
      i64 bytes = segments * SEGMENT * BITS / 8;
      for (i64 col = 0; col < cols; col += COLS) {
        i64 present = lesser<i64>(COLS, cols - col);
        i64 row = first_col + col;
        if (!WHOLE_SUMS) stage_scales(weight.scales, groups, row, present, first * SPANS, segments * SPANS, words, scales);
        if (weight.zeros.data) stage_blocks<u8>(weight.zeros, groups, row, present, first, segments, words, zeros);
        stage_words<16 * FETCHED_IN_STAGING>(weight.codes, row, present, term * BITS / 8, bytes, a.row_bytes, words, &ahead);
        Block block{words, scales, zeros, x.terms + first * x.rows * SEGMENT, x.summaries + first * x.rows,
                    x.rows, segments, task_sums + col, a.block_n, fetch_step};
        if (DECODED_PER_UNIT) decode(block, decoded, ahead), block.words = decoded;
        for (i64 left = x.rows, rows; left > 0; left -= rows) {
          rows = multiply_rows(block, left, ahead);
          block.x += rows * SEGMENT, block.summaries += rows, block.sums += rows * a.block_n;
        }
      }
    }
  }

  void finish(const Arguments& a, const Activations& x, i64 first_row, i64 col, i64 cols) {
    float* side = values + 2 * a.block_n;
    for (i64 row = 0; row < x.rows; ++row) {
      for (int half = 0; half < a.halves(); ++half) {
        float *to = values + half * a.block_n, factor = a.alpha * x.factors[row];
        const Sum* from = sums + (half * a.block_m + row) * a.block_n;
        if (WHOLE_SUMS) a.weights[half].scales.transposed().read(0, col, cols, side);
        for (i64 i = 0; i < cols; ++i) to[i] = float(from[i]) * factor * (WHOLE_SUMS ? side[i] : 1.f);
      }
      finish_row(a, first_row + row, col, cols, values, values + a.block_n, side);
    }
  }
};

// What the threads have in common.
struct Staging {
  Buffer<Term> terms;
  Buffer<Summary> summaries;
  Buffer<float> factors;
  alignas(64) i64 unclaimed;

  Staging(i64 rows, i64 segments) : terms(rows * segments * SEGMENT), summaries(rows * segments), factors(rows) {}
};

// Returns whether memory ran out.
static int work(const Arguments& all, i64 tasks) {
  Worker worker(all);
  i64 me = omp_get_thread_num(), working = lesser<i64>(omp_get_num_threads(), all.threads);
  Staging own(all.block_m, ceil_div(all.k, SEGMENT)), *common;
#pragma omp single copyprivate(common)
  common = &own;
  bool failed = !worker.allocated() || !common->terms || !common->summaries || !common->factors;
  each_product(all, [&](const Arguments& a) {
    for (i64 first_row = 0; first_row < a.m; first_row += a.block_m) {
      Activations x{lesser(a.block_m, a.m - first_row), common->terms, common->summaries, common->factors};
      if (me == 0) common->unclaimed = working;
      for (auto [row, end] = share_of(x.rows, working); row < end && !failed; ++row)
        x.stage(a.x, a.x_scales, a.order, a.k, first_row + row, row, worker.line);
#pragma omp barrier
      // Tasks go to whoever is free, so a slow core holds nobody up. Each is claimed one early, to prefetch it.
      for (i64 task = me < working && !failed ? me : tasks, next; task < tasks; task = next) {
        next = __atomic_fetch_add(&common->unclaimed, 1, __ATOMIC_RELAXED);
        i64 col = task * a.block_n, cols = lesser(a.block_n, a.n - col);
        if (a.halves() == 2) worker.multiply(a, x, 0, col, cols, a.weights[1], col);
        worker.multiply(a, x, a.halves() - 1, col, cols, a.weights[0], (next < tasks ? next : task) * a.block_n);
        worker.finish(a, x, first_row, col, cols);
      }
#pragma omp barrier
    }
  });
  return failed;
}

extern "C" int product(const Arguments& a, int torch_threads) {
  i64 tasks = ceil_div(a.n, a.block_n);
  return on_team(torch_threads, lesser(a.threads, tasks), [&] { return work(a, tasks); });
}
