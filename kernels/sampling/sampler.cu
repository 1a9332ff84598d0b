// Draws a token from each row of logits. sampler.py explains the design and defines the macros.
#include "sync.cuh"

constexpr int kWarps = THREADS / 32, kSlots = BLOCKS * kWarps;

struct Params {
  const float *logits, *settings;
  const u64* seed;
  const int* positions;
  i64* out;
  int n;
};

// Floats in the order of unsigned integers, with NaN on top.
DEVICE u32 key_of(float value) {
  u32 bits = __float_as_uint(value + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE float value_of(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// Of two that tie, the earlier token is larger.
DEVICE u64 entry(float score, int token) { return u64(key_of(score)) << 32 | ~u32(token); }
DEVICE int token_of(u64 entry) { return ~u32(entry); }

// SplitMix64's output for this state.
DEVICE u64 mixed(u64 state) {
  state += 0x9e3779b97f4a7c15;
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
  state = (state ^ state >> 27) * 0x94d049bb133111eb;
  return state ^ state >> 31;
}

// The tokens from some key up, in one word.
struct Tally {
  int count;
  float weight;

  DEVICE Tally(u64 word = 0) : count(word >> 32), weight(__uint_as_float(word)) {}
  DEVICE Tally(int count, float weight) : count(count), weight(weight) {}
  DEVICE u64 word() const { return u64(count) << 32 | __float_as_uint(weight); }
};

// The threads of a row. Each reduction gives all of them the same bits, so they all take the same branches.
struct Team {
  u64 (&slots)[2][kSlots];  // in turns, so that one barrier does for a reduction
  const float* logits;
  int n, rank, turn = 0;

  template <class Combine> static DEVICE u64 over_lanes(u64 value, Combine combine) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
    return value;
  }

  // 0 must be neutral to `combine`.
  template <class Map, class Combine> DEVICE u64 reduce(Map map, Combine combine) {
    u64 value = 0;
#pragma unroll 8
    for (int token = rank * THREADS + threadIdx.x; token < n; token += BLOCKS * THREADS)
      value = combine(value, map(logits[token], token));
    value = over_lanes(value, combine);
    u64* slot = &slots[turn ^= 1][rank * kWarps + threadIdx.x / 32];
#if BLOCKS > 1
    if (lane_index() < BLOCKS) store_in_block(__cvta_generic_to_shared(slot), lane_index(), value);
    cluster_sync_with_data();
#else
    if (lane_index() == 0) *slot = value;
    __syncthreads();
#endif
    value = 0;
    for (int i = lane_index(); i < kSlots; i += 32) value = combine(value, slots[turn][i]);
    return over_lanes(value, combine);
  }

  template <class Map> DEVICE u64 largest(Map map) {
    return reduce(map, [](u64 a, u64 b) { return max(a, b); });
  }

  template <class Weigh> DEVICE Tally from(u32 key, Weigh weigh) {
    return reduce([&](float logit, int) { return key_of(logit) >= key ? Tally(1, weigh(logit)).word() : 0; },
                  [](Tally a, Tally b) { return Tally(a.count + b.count, a.weight + b.weight).word(); });
  }
};

// Bisects for the highest cut above which the tokens are `enough`. `kept` is the tally from `low` up, before and after.
template <class Weigh, class Enough> DEVICE void raise(Team& team, u32& low, Tally& kept, u32 top, Weigh weigh, Enough enough) {
  u64 high = u64(top) + 1;
  for (int above = 0; kept.count - above > 1 && high - low > 1;) {
    u32 middle = (low + high) / 2;
    Tally found = team.from(middle, weigh);
    if (enough(found)) low = middle, kept = found;
    else high = middle, above = found.count;
  }
}

#if BLOCKS > 1
#define CLUSTER_DIMS __cluster_dims__(BLOCKS, 1, 1)
#else
#define CLUSTER_DIMS
#endif

extern "C" __global__ void __launch_bounds__(THREADS) CLUSTER_DIMS sample(const __grid_constant__ Params p) {
  __shared__ u64 slots[2][kSlots];
  int row = blockIdx.x / BLOCKS;
  Team team{slots, p.logits + i64(row) * p.n, p.n, int(blockIdx.x % BLOCKS)};
#if BLOCKS > 1
  cluster_sync();  // a block's shared memory exists only once it runs
#endif
  follow_previous_grid();
  float temperature = p.settings[0], top_k = p.settings[1], top_p = p.settings[2];
  u64 best = team.largest(entry);
  if (temperature > 0.f) {
    u32 top = best >> 32, low = 0;
    float peak = value_of(top), sharpness = fminf(1.f / temperature, 1e38f);
    auto weigh = [&](float logit) { return __expf((logit - peak) * sharpness); };
    Tally kept = top_p < 1.f ? team.from(low, weigh) : Tally(p.n, 0.f);
    if (top_k > 0.f && top_k < p.n) raise(team, low, kept, top, weigh, [&](Tally found) { return found.count >= top_k; });
    float goal = top_p * kept.weight;
    if (top_p < 1.f) raise(team, low, kept, top, weigh, [&](Tally found) { return found.weight >= goal; });

    u64 start = mixed(mixed(*p.seed) + (u64(row) << 32) + p.positions[row]);
    best = team.largest([&](float logit, int token) {
      if (key_of(logit) < low) return u64(0);
      float uniform = (u32(mixed(start + token) >> 32) + 0.5f) * 0x1p-32f;
      return entry(__fdividef(weigh(logit), -log1pf(-fminf(uniform, 1.f - 0x1p-24f))), token);
    });
  }
  if (team.rank == 0 && threadIdx.x == 0) p.out[row] = token_of(best);
}
