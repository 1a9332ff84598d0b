// The ends of a layer of experts: sorts the tokens' slots by expert, and afterwards adds up each token's.

struct Arguments {
  Matrices tokens, slots;  // x and its sorted copies; or the output, and the experts' sorted results
  Matrices weights, residual;  // only to add up
  const i64* ids;
  int* counts;
  i64* places;  // of each slot among the sorted ones; -1 if it is skipped
  i64 m, chosen, width, experts;
};

// A counting sort. Returns whether memory ran out.
static int sort(const Arguments& a) {
  Buffer<i64> next(a.experts);
  auto is_expert = [&](i64 id) { return next && id >= 0 && id < a.experts; };
  for (i64 expert = 0; expert < a.experts; ++expert) a.counts[expert] = 0;
  for (i64 slot = 0; slot < a.m * a.chosen; ++slot)
    if (is_expert(a.ids[slot])) ++a.counts[a.ids[slot]];
  for (i64 expert = 0, start = 0; next && expert < a.experts; start += a.counts[expert++]) next[expert] = start;
  for (i64 slot = 0; slot < a.m * a.chosen; ++slot) a.places[slot] = is_expert(a.ids[slot]) ? next[a.ids[slot]]++ : -1;
  return !next;
}

static void gather(const Arguments& a, i64 token, float* values) {
  a.tokens.read(token, 0, a.width, values);
  for (i64 slot = token * a.chosen; slot < (token + 1) * a.chosen; ++slot)
    if (a.places[slot] >= 0) a.slots.write(a.places[slot], 0, a.width, values);
}

static void add_up(const Arguments& a, i64 token, float* __restrict sums, float* __restrict values) {
  for (i64 i = 0; i < a.width; ++i) sums[i] = 0;
  for (i64 choice = 0; choice < a.chosen; ++choice) {
    i64 place = a.places[token * a.chosen + choice];
    if (place < 0) continue;
    float weight;
    a.weights.read(token, choice, 1, &weight), a.slots.read(place, 0, a.width, values);
    for (i64 i = 0; i < a.width; ++i) sums[i] += weight * values[i];
  }
  if (a.residual.data) a.residual.read(token, 0, a.width, values);
  for (i64 i = 0; a.residual.data && i < a.width; ++i) sums[i] += values[i];
  a.tokens.write(token, 0, a.width, sums);
}

// Returns whether memory ran out.
extern "C" int route(const Arguments& a, int torch_threads) {
  return on_team(torch_threads, a.m * a.chosen * a.width / VALUES_WORTH_A_THREAD, [&] {
    int failed = !a.weights.data && omp_get_thread_num() == 0 && sort(a);
#pragma omp barrier
    Buffer<float> values(2 * a.width);
    for (auto [token, end] = share_of(a.m); values && token < end; ++token)
      a.weights.data ? add_up(a, token, values, values + a.width) : gather(a, token, values);
    return failed || !values;
  });
}
