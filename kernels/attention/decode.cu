// One token's attention over the cache. decode.py explains the design and defines the macros.
//
// Both products are transposed, so that a group's few heads lie on mma's narrow axis. A sum does not care for the order
// of its terms, nor a product for that of its rows. So keys and values go from memory straight into mma's registers.
#include "mma.cuh"
#include "sync.cuh"

constexpr bool kScaled = sizeof(CACHED) == 1;
constexpr int kTile = 16;  // tokens that a warp takes at once
constexpr int kStride = kTile * WARPS * SPLITS;
constexpr float kLowest = -1e38f;  // from -inf, a maximum over no keys would turn NaN

struct Params {
  const ELEMENT *qkv, *q_weight, *k_weight, *sinks;
  ELEMENT* out;
  CACHED *keys, *values;
  float *key_scales, *value_scales;
  const float* rotary;
  const int* positions;
  int length, key_heads, window;
  float eps, factor;  // the scores' scale, in base 2
};

// A softmax over some of the tokens, and four terms of its weighted sum.
struct State {
  float largest, divisor;
  float4 sums;
};

template <int Count> DEVICE State merged(const State (&parts)[Count]) {
  State all{kLowest, 0.f, {}};
#pragma unroll
  for (const State& part : parts) all.largest = fmaxf(all.largest, part.largest);
#pragma unroll
  for (const State& part : parts) {
    float fade = exp2f(part.largest - all.largest);
    all.divisor += fade * part.divisor;
    all.sums.x += fade * part.sums.x, all.sums.y += fade * part.sums.y;
    all.sums.z += fade * part.sums.z, all.sums.w += fade * part.sums.w;
  }
  return all;
}

// One head's State, with all its terms.
struct HeadState {
  float4 facts, sums[SIZE / 4];

  DEVICE State at(int quad) const { return {facts.x, facts.y, sums[quad]}; }
};

struct Shared {
  ELEMENT heads[GROUP + 2][SIZE];  // the new token's queries, key and value
  HeadState of_warps[WARPS][GROUP];
  HeadState inbox[ceil_div(GROUP, SPLITS)][SPLITS];  // block h % SPLITS finishes head h
  u64 landed;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host laid shared memory out otherwise");

// One head of one sequence's keys or values.
struct Cache {
  CACHED* rows;
  float* scales;

  DEVICE Cache(CACHED* all, float* all_scales, i64 first) : rows(all + first * SIZE), scales(all_scales + first) {}

  // By value: a choice between references would put both on the stack.
  static DEVICE Cache either(bool is_first, Cache first, Cache second) {
    return {is_first ? first.rows : second.rows, is_first ? first.scales : second.scales, 0};
  }

  DEVICE void warm_tile(int first, int end) const {
    if (first >= end) return;
    warm(rows + i64(first) * SIZE, min(kTile, end - first) * SIZE * sizeof(CACHED));
    if (kScaled) warm(scales + first);
  }
};

// A lane's share of a cached row, which `Lanes` lanes read together.
template <int Lanes> struct RowShare {
  static constexpr int kTerms = SIZE / Lanes, kPiece = kTerms * sizeof(CACHED) < 16 ? kTerms : 16 / sizeof(CACHED);

  Packed<CACHED, kPiece> pieces[kTerms / kPiece];
  float scale;

  static DEVICE int place(int term, int lane) { return (term / kPiece * Lanes + lane) * kPiece + term % kPiece; }

  DEVICE void load(const Cache& cache, int row, int lane) {
#pragma unroll
    for (int term = 0; term < kTerms; term += kPiece)
      pieces[term / kPiece] = Packed<CACHED, kPiece>::read(cache.rows + i64(row) * SIZE + place(term, lane));
    if (kScaled) scale = cache.scales[row];
  }
  DEVICE float value(int term) const { return pieces[term / kPiece][term % kPiece] * scale; }
  DEVICE u32 word(int term) const { return pieces[term / kPiece].words[term % kPiece * sizeof(CACHED) / 4]; }

  // A term with the next, or with the same one of another row.
  DEVICE u32 pair(int term) const { return kScaled ? pack<ELEMENT>(value(term), value(term + 1)) : word(term); }
  DEVICE u32 pair(int term, const RowShare& other) const {
    if constexpr (kScaled) return pack<ELEMENT>(value(term), other.value(term));
    else return __byte_perm(word(term), other.word(term), term % 2 ? 0x7632 : 0x5410);
  }
};
using KeyShare = RowShare<4>;
using ValueShare = RowShare<8>;

// Volatile, so that it stays in its loop.
DEVICE uint4 load_shared(const void* at) {
  uint4 words;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(u32(__cvta_generic_to_shared(at))) : "memory");
  return words;
}

// A warp's running softmax. Rows past the end are read as the last one, and get no weight.
struct Walker {
  int g = lane_index() / 4, t = lane_index() % 4;
  KeyShare keys[2];
  ValueShare values[4];
  float largest[2] = {kLowest, kLowest}, divisors[2] = {}, sums[SIZE / 16][4] = {};  // of the heads 2t and 2t + 1

  DEVICE void load_keys(const Cache& cache, int first, int end) {
#pragma unroll
    for (int i = 0; i < 2; ++i) keys[i].load(cache, min(first + g + 8 * i, end - 1), t);
  }
  DEVICE void load_values(const Cache& cache, int first, int end) {
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i].load(cache, min(first + 2 * t + i % 2 + i / 2 * 8, end - 1), g);
  }

  // The queries are read anew for each tile, since registers run short.
  DEVICE void score(float (&scores)[4], const Shared& shared) const {
#pragma unroll
    for (int octet = 0; octet < KeyShare::kTerms; octet += 8) {
      uint4 q = load_shared(&shared.heads[min(g, GROUP - 1)][KeyShare::place(octet, t)]);
#pragma unroll
      for (int term = octet; term < octet + 8; term += 4) {
        u32 a[] = {keys[0].pair(term), keys[1].pair(term), keys[0].pair(term + 2), keys[1].pair(term + 2)};
        mma<ELEMENT>(scores, a, term == octet ? q.x : q.z, term == octet ? q.y : q.w);
      }
    }
  }

  // `count` of the tile's rows are real.
  DEVICE void add(float (&scores)[4], int count, float factor) {
    float fades[2];
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float &upper = scores[head], &lower = scores[head + 2];
      upper = g < count ? upper * factor : -kInfinity, lower = g + 8 < count ? lower * factor : -kInfinity;
      float top = fmaxf(largest[head], max_over_lanes<4>(fmaxf(upper, lower)));
      fades[head] = exp2f(largest[head] - top), largest[head] = top;
      upper = exp2f(upper - top), lower = exp2f(lower - top);
      divisors[head] = divisors[head] * fades[head] + upper + lower;
    }
    u32 b0 = transposed(pack<ELEMENT>(scores[0], scores[1])), b1 = transposed(pack<ELEMENT>(scores[2], scores[3]));
#pragma unroll
    for (int term = 0; term < ValueShare::kTerms; term += 2) {
      u32 a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i] = values[i / 2 * 2].pair(term + i % 2, values[i / 2 * 2 + 1]);
        sums[term / 2][i] *= fades[i % 2];
      }
      mma<ELEMENT>(sums[term / 2], a, b0, b1);
    }
  }

  DEVICE void hand_in(HeadState (&states)[GROUP]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float divisor = sum_over_lanes<4>(divisors[i]);
      if (2 * t + i >= GROUP) continue;
      HeadState& state = states[2 * t + i];
      if (g == 0) state.facts = {largest[i], divisor};
#pragma unroll
      for (int term = 0; term < ValueShare::kTerms; term += 4) {
        const auto &first = sums[term / 2], &second = sums[term / 2 + 1];
        state.sums[ValueShare::place(term, g) / 4] = {first[i], first[i + 2], second[i], second[i + 2]};
      }
    }
  }
};

// A warp makes one head of the new token ready. Terms that rotate together lie in one lane.
struct NewHead {
  static constexpr int kTerms = SIZE / 32;
  float terms[kTerms];

  static DEVICE int place(int term) { return 32 * term + lane_index(); }

  template <class T> DEVICE NewHead(const T* from) {
#pragma unroll
    for (int i = 0; i < kTerms; ++i) terms[i] = to_float(from[place(i)]);
  }

  DEVICE void norm(const NewHead& weight, float eps) {
    float squares = 0.f;
#pragma unroll
    for (float term : terms) squares += term * term;
    float factor = rsqrtf(sum_over_lanes(squares) / SIZE + eps);
#pragma unroll
    for (int i = 0; i < kTerms; ++i) terms[i] *= factor * weight.terms[i];
  }

  DEVICE void rotate(const NewHead& rotary) {
#pragma unroll
    for (int low = 0, high = kTerms / 2; high < kTerms; ++low, ++high) {
      float cos = rotary.terms[low], sin = rotary.terms[high], before = terms[low];
      terms[low] = before * cos - terms[high] * sin, terms[high] = terms[high] * cos + before * sin;
    }
  }

  DEVICE void round_into(ELEMENT* to) {
#pragma unroll
    for (int i = 0; i < kTerms; ++i) terms[i] = to_float(to[place(i)] = from_float<ELEMENT>(terms[i]));
  }

  DEVICE void append(const Cache& cache, int row) const {
    float scale = 0.f;
    if constexpr (kScaled) {
#pragma unroll
      for (float term : terms) scale = fmaxf(scale, fabsf(term));
      scale = fmaxf(max_over_lanes(scale) / 448.f, 0x1p-126f);
      if (lane_index() == 0) cache.scales[row] = scale;
    }
#pragma unroll
    for (int i = 0; i < kTerms; ++i)
      cache.rows[i64(row) * SIZE + place(i)].bits = pack<CACHED>(kScaled ? terms[i] / scale : terms[i], 0.f);
  }
};

// The new token's own share of the softmax. A head's threads are neighbours.
DEVICE State own_state(const Shared& shared, int head, int quad, float factor) {
  using Quad = Packed<ELEMENT, 4>;
  Quad q = Quad::read(&shared.heads[head][4 * quad]), k = Quad::read(&shared.heads[GROUP][4 * quad]);
  Quad v = Quad::read(&shared.heads[GROUP + 1][4 * quad]);
  float score = q[0] * k[0] + q[1] * k[1] + q[2] * k[2] + q[3] * k[3];
#pragma unroll
  for (int step = 1; step < SIZE / 4; step *= 2) score += __shfl_xor_sync(~0u, score, step);
  return {score * factor, 1.f, {v[0], v[1], v[2], v[3]}};
}

// Adds up the warps, the blocks and the new token, in a fixed order. A thread has four terms of one head.
DEVICE void finish(Shared& shared, Barrier landed, int rank, float factor, const ELEMENT* sinks, ELEMENT* out) {
  int head = threadIdx.x / (SIZE / 4), quad = threadIdx.x % (SIZE / 4);
  State of_warps[WARPS], parts[SPLITS + 1 + SINKS];
  parts[SPLITS] = own_state(shared, min(head, GROUP - 1), quad, factor);
  if constexpr (SINKS) parts[SPLITS + SINKS] = {to_float(sinks[min(head, GROUP - 1)]) * 1.44269504f, 1.f, {}};
  __syncthreads();
  if (head >= GROUP) return;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) of_warps[warp] = shared.of_warps[warp][head].at(quad);
  parts[0] = merged(of_warps);
  if constexpr (SPLITS > 1) {
    u32 owner = head % SPLITS, barrier = in_block(landed.address, owner);
    u32 slot = in_block(__cvta_generic_to_shared(&shared.inbox[head / SPLITS][rank]), owner);
    if (quad == 0) send(slot, barrier, {parts[0].largest, parts[0].divisor});
    send(slot + 16 * (1 + quad), barrier, parts[0].sums);
    if (owner != rank) return;
    landed.wait(0);
#pragma unroll
    for (int sender = 0; sender < SPLITS; ++sender) parts[sender] = shared.inbox[head / SPLITS][sender].at(quad);
  }
  State all = merged(parts);
  float share = __fdividef(1.f, all.divisor), sums[] = {all.sums.x, all.sums.y, all.sums.z, all.sums.w};
  Packed<ELEMENT, 4>::of([&](int i) { return sums[i] * share; }).write(out + head * SIZE + 4 * quad);
}

#if SPLITS > 1
#define CLUSTER_DIMS __cluster_dims__(SPLITS, 1, 1)
#else
#define CLUSTER_DIMS
#endif

extern "C" __global__ void __launch_bounds__(32 * WARPS, PER_SM) CLUSTER_DIMS
decode_attention(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(bytes);
  Barrier landed{u32(__cvta_generic_to_shared(&shared.landed))};
  int warp = warp_index(), rank = blockIdx.x % SPLITS, unit = blockIdx.x / SPLITS;
  int sequence = unit / p.key_heads, key_head = unit % p.key_heads;

  // All this runs beside the projection that makes qkv.
  int end = min(max(p.positions[sequence], 0), p.length - 1);
  int first = max(end + 1 - p.window, 0) + kTile * (warp * SPLITS + rank);
  Cache keys(p.keys, p.key_scales, i64(unit) * p.length), values(p.values, p.value_scales, i64(unit) * p.length);
  Cache mine = Cache::either(lane_index() % 2, keys, values);  // to prefetch
  Walker walker;
  if (first < end) walker.load_keys(keys, first, end), walker.load_values(values, first, end);
  if (lane_index() < 2 * AHEAD) mine.warm_tile(first + (1 + lane_index() / 2) * kStride, end);
  NewHead rotary(p.rotary + i64(end) * SIZE);
  if constexpr (SPLITS > 1) {
    if (threadIdx.x == 0) landed.init(1), fence_barrier_init();
    cluster_sync();
    if (threadIdx.x == 0) landed.arrive_expecting(ceil_div(GROUP - rank, SPLITS) * SPLITS * sizeof(HeadState));
  }
  follow_previous_grid();

  const ELEMENT* token = p.qkv + i64(sequence) * p.key_heads * (GROUP + 2) * SIZE;
#pragma unroll
  for (int round = 0; round < GROUP + 2; round += WARPS) {
    int head = round + warp;
    if (head >= GROUP + 2) break;
    NewHead made(token + (head < GROUP ? key_head * GROUP + head : head * p.key_heads + key_head) * SIZE);
    if (NORMED && head <= GROUP) made.norm(head < GROUP ? p.q_weight : p.k_weight, p.eps);
    if (head <= GROUP) made.rotate(rotary);
    made.round_into(shared.heads[head]);
    if (head >= GROUP && rank == SPLITS - 1) made.append(Cache::either(head == GROUP, keys, values), end);
  }
  __syncthreads();

#pragma unroll 1
  for (int next = first + kStride; first < end; first = next, next += kStride) {
    if (AHEAD && lane_index() < 2) mine.warm_tile(next + AHEAD * kStride, end);
    float scores[4] = {};
    walker.score(scores, shared);
    if (next < end) walker.load_keys(keys, next, end);
    walker.add(scores, end - first, p.factor);
    if (next < end) walker.load_values(values, next, end);
  }
  walker.hand_in(shared.of_warps[warp]);
  finish(shared, landed, rank, p.factor, p.sinks + key_head * GROUP, p.out + i64(unit) * GROUP * SIZE);
}
