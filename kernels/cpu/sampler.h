// Draws a token from each row of logits, as ops/sample.py defines it. Threads share the rows.

using u64 = unsigned long long;

struct Arguments {
  const float *logits, *settings;
  const u64* seed;
  const int* positions;
  i64* out;
  i64 m, n;
};

// Floats in the order of integers, with NaN on top.
INLINE int key_of(float value) {
  int bits = bits_as<int>(value + 0.f);
  return value != value ? 0x7fffffff : bits ^ (bits >> 31 & 0x7fffffff);
}

// SplitMix64's output for this state.
INLINE u64 mixed(u64 state) {
  state += 0x9e3779b97f4a7c15;
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
  state = (state ^ state >> 27) * 0x94d049bb133111eb;
  return state ^ state >> 31;
}

struct Tally {
  int count;
  float weight;
};

// A row's keys and weights.
struct Row {
  const int* keys;
  const float* weights;
  i64 n;

  Tally from(int low) const {
    int count = 0;
    float weight = 0;
#pragma omp simd reduction(+ : count, weight)
    for (i64 i = 0; i < n; ++i) {
      float own = weights[i];
      count += keys[i] >= low, weight += keys[i] >= low ? own : 0.f;
    }
    return {count, weight};
  }

  // Bisects for the highest cut above which the tokens are `enough`. `kept` is the tally from `low` up, before and after.
  template <class Enough> void raise(int& low, Tally& kept, int top, Enough enough) const {
    i64 high = i64(top) + 1;
    for (int above = 0; kept.count - above > 1 && high - low > 1;) {
      int middle = (low + high) >> 1;
      Tally found = from(middle);
      if (enough(found)) low = middle, kept = found;
      else high = middle, above = found.count;
    }
  }
};

static i64 draw(const Arguments& a, i64 row, int* __restrict keys, float* __restrict weights) {
  const float* logits = a.logits + row * a.n;
  float temperature = a.settings[0], top_k = a.settings[1], top_p = a.settings[2];
  int low = -0x7fffffff - 1, top = low;
  for (i64 i = 0, n = a.n; i < n; ++i) top = greater(top, keys[i] = key_of(logits[i]));
  i64 token = 0;
  while (keys[token] != top) ++token;
  if (!(temperature > 0)) return token;

  float peak = logits[token], sharpness = lesser(1 / temperature, 1e38f), best = 0;
  for (i64 i = 0, n = a.n; i < n; ++i) weights[i] = exp_of((logits[i] - peak) * sharpness);
  Row all{keys, weights, a.n};
  Tally kept = all.from(low);
  if (top_k > 0 && top_k < a.n) all.raise(low, kept, top, [&](Tally found) { return found.count >= top_k; });
  float goal = top_p * kept.weight;
  if (top_p < 1) all.raise(low, kept, top, [&](Tally found) { return found.weight >= goal; });

  u64 start = mixed(mixed(*a.seed) + (u64(row) << 32) + a.positions[row]);
  for (i64 i = 0; i < a.n; ++i) {
    if (keys[i] < low) continue;
    float uniform = lesser((u32(mixed(start + i) >> 32) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
    if (weights[i] <= best * uniform) continue;  // the draw is never below `uniform`, so most need no logarithm
    if (float score = weights[i] / -__builtin_log1pf(-uniform); score > best) best = score, token = i;
  }
  return token;
}

// Returns whether memory ran out.
extern "C" int sample(const Arguments& a, int torch_threads) {
  return on_team(torch_threads, a.m, [&] {
    for (auto [row, end] = share_of(a.m); row < end; ++row) {
      Buffer<int> keys(a.n);
      Buffer<float> weights(a.n);
      if (!keys || !weights) return 1;
      a.out[row] = draw(a, row, keys, weights);
    }
    return 0;
  });
}
