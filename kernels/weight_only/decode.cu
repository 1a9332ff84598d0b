// A few rows of x by a weight of any width. decode.py explains the design and defines the macros.
//
// The weight's rows lie on mma's 16-row axis. A sum does not care for the order of K, so each of the four lanes that
// share a row takes 32 neighbouring terms, of the weight and of x alike. mma's 8 columns hold two rows of x for each
// quarter of a step. So x is loaded just once a step, and each quarter's sums land in the lane that has its scale.
#include "activation.cuh"
#include "blocks.cuh"
#include "codes.cuh"
#include "decode_ring.cuh"
#include "mma.cuh"

// An unquantized weight has half as many quarters, and its lanes take turns by eight terms.
constexpr bool kDense = BITS == 16;
constexpr int kQuarters = kStep / 128;
constexpr int kLaneTerms = kDense ? 8 : 32, kOctetTerms = kDense ? 32 : 8;  // from one to the next
constexpr int kPasses = (TOKENS + 1) / 2;
// Where the 128 terms of a quarter share a scale, it can wait for their exact sum.
constexpr bool kScaled = GROUP % 128 != 0;
constexpr Pairing kPairing = kInteger || (kFp4 && kBf16) ? Pairing::apart : Pairing::neighbours;

// A layer's down product adds up the SLOTS of a token, each with its weight. The warps take them in turn.
constexpr bool kSumsSlots = ROUTED && !GATED;
constexpr int kSlotWarps = WARPS / SLOTS;

// Shared memory: each warp's stages, then their barriers, the partial sums, and a normed x.
constexpr int kBarriersAt = WARPS * STAGES * kStageBytes, kPartialsAt = kBarriersAt + WARPS * STAGES * 16;
using Partials = float[WARPS][MOST_ROWS / kTileRows][TOKENS][16 * STRIPS];
constexpr int kNormedAt = kPartialsAt + sizeof(Partials);
constexpr int kNormedBytes = NORMED_TERMS ? TOKENS * (2 * NORMED_TERMS + 4 * WARPS) : 0;
static_assert(kNormedAt + kNormedBytes == SHARED_BYTES, "the host laid shared memory out otherwise");

struct Operands {
  Matrices<const ELEMENT> x;
  const ELEMENT* norm_weight;
  Blocks blocks, up_blocks;
  Matrices<const BIAS> bias;
  Matrices<const UP_BIAS> up_bias;
  Matrices<const RESIDUAL> residual;
  Matrices<OUT> out;
  const float* out_scale;
  const i64* ids;  // if ROUTED, each matrix of x names its weight; one that names none is skipped
  Matrices<const SLOT_WEIGHT> slot_weights;
  float alpha, beta, norm_eps;
};

struct Shape {
  int m, n, k, steps;
  int blocks, block_rows;  // of one matrix
  int inner_batch, outer_step, inner_step;  // the last two are 0 where one weight serves a batch axis
  int experts;
  int warm_steps;  // each warp fetches so many into L2 while the previous grid still runs
};

// The rows that a block owns.
struct Share {
  int outer, inner, row, rows;
  int expert;  // in place of `inner`, for the weight and all that goes with it
  bool skipped = false;
  float slot_weight = 1.f;

  DEVICE Share(const Operands& in, const Shape& shape, int slot) {
    u32 matrix = blockIdx.x / shape.blocks * SLOTS + slot;
    outer = matrix / shape.inner_batch, expert = inner = matrix % shape.inner_batch;
    row = blockIdx.x % shape.blocks * shape.block_rows, rows = min(shape.block_rows, shape.n - row);
    if constexpr (ROUTED) {
      if (GATED) wait_for_previous_grid();  // a layer's down product starts only after that
      if (kSumsSlots) slot_weight = to_float(*in.slot_weights.at(0, 0, outer, inner));
      u64 id = __shfl_sync(~0u, in.ids[matrix], 0);
      skipped = id >= shape.experts, expert = skipped ? 0 : id;
    }
  }
};

struct Cursor {
  int tile, step;

  DEVICE void advance(const Shape& shape) {
    if (++step == shape.steps) step = 0, ++tile;
  }
  DEVICE auto corners(const Shape& shape, const Share& share) const {
    return [&](int box) -> Corner {
      return {(step * kBoxes + box) * kLineBytes, share.row + tile * kTileRows, share.expert * shape.inner_step,
              share.outer * shape.outer_step};
    };
  }
};

// Which of eight rows a lane takes. With its bits reversed, neighbouring lanes read different banks.
DEVICE int own_row() { return __brev(lane_index() / 4) >> 29; }

// Where a lane's loads start.
struct Sources {
  const uint4* x[kPasses];
  int terms[kPasses];  // from there to the end of K; none for a row past the last
  Blocks blocks[kHalves];
  int row, term;
  u32 codes;  // in a stage
  Table table;

  DEVICE Sources(const Operands& in, const Shape& shape, const Share& share, const ELEMENT* normed) {
    int lane = lane_index(), first = lane / 8 * 128 + lane % 4 * kLaneTerms;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      int token = 2 * pass + lane / 4 % 2;
      const ELEMENT* start = NORMED_TERMS ? normed + token * NORMED_TERMS : in.x.at(share.outer, share.inner, token, 0);
      x[pass] = reinterpret_cast<const uint4*>(start + first);
      if (!NORMED_TERMS) x[pass] = kept(x[pass]);
      terms[pass] = kept(token < shape.m && first < kStep ? shape.k - first : 0);
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) blocks[half] = (half ? in.up_blocks : in.blocks).of(share.outer, share.expert);
    row = kept(share.row + own_row()), term = kept(lane % 4 * (kScaled ? 32 : 128));
    codes = own_row() * kLineBytes + lane % 4 * kLaneTerms * BITS / 8;
    codes = kept(BITS == 3 ? codes : swizzled<128>(codes));
  }

  DEVICE Codes read_codes(const u8* stage, int eight_rows, int quarter) const {
    int first = quarter * 16 * BITS, row = 8 * eight_rows;
    const u8* lines =
        stage + (row / kTileRows * kBoxes + first / kLineBytes) * kBoxBytes + row % kTileRows * kLineBytes;
    if constexpr (!kDense) return Codes::read(lines, BITS == 3 ? codes + first % kLineBytes : codes ^ first % kLineBytes);
    Codes values;
#pragma unroll
    for (int word = 0; word + 4 <= BITS; word += 4) {
      uint4 octet = *reinterpret_cast<const uint4*>(lines + word / 8 * kBoxBytes + (codes ^ word % 8 * 16));
      values.words[word] = octet.x, values.words[word + 1] = octet.y;
      values.words[word + 2] = octet.z, values.words[word + 3] = octet.w;
    }
    return values;
  }
};

// What a lane loads by itself for one step, a step ahead.
struct Inputs {
  uint4 x[kPasses][4];
  StoredGroup groups[2 * STRIPS][kScaled ? 4 : 1];
  float factors[2 * STRIPS];

  DEVICE void load_x(const Sources& from, Cursor at) {
    int start = at.step * kStep;
#pragma unroll
    for (int i = 0; i < 4 * kPasses; ++i) {
      const uint4* terms = from.x[i / 4] + u32(start) / 8 + i % 4 * kOctetTerms / 8;
      if constexpr (!NORMED_TERMS) __builtin_assume(__isGlobal(terms));
      x[i / 4][i % 4] = from.terms[i / 4] - start > i % 4 * kOctetTerms ? *terms : uint4{};
    }
  }

  DEVICE void load_groups(const Sources& from, const Shape& shape, Cursor at) {
    int start = at.step * kStep;
#pragma unroll
    for (int i = 0; !kDense && i < 2 * STRIPS; ++i) {
      int row = min(from.row + at.tile * kTileRows + 8 * i % kTileRows, shape.n - 1);
      factors[i] = from.blocks[8 * i / kTileRows].factor(row);
#pragma unroll
      for (int quarter = 0; quarter < (kScaled ? 4 : 1); ++quarter) {
        int term = min(start + quarter * 128 + from.term, shape.k - 1);
        groups[i][quarter] = from.blocks[8 * i / kTileRows].load(row, term);
      }
    }
  }

  // With x's terms paired as the codes are.
  DEVICE Inputs paired() const {
    Inputs made = *this;
#pragma unroll
    for (int i = 0; kPairing == Pairing::apart && i < 4 * kPasses; ++i) {
      const uint4& from = x[i / 4][i % 4];
      made.x[i / 4][i % 4] = {__byte_perm(from.x, from.y, 0x5410), __byte_perm(from.x, from.y, 0x7632),
                              __byte_perm(from.z, from.w, 0x5410), __byte_perm(from.z, from.w, 0x7632)};
    }
    return made;
  }

  // Of this step alone, whose sums are added up by themselves.
  DEVICE Range range(int eight_rows) const {
    if constexpr (kScaled && Range::kNeeded) {
      const auto& own = groups[eight_rows];
      return fmaxf(fmaxf(own[0].size(), own[1].size()), fmaxf(own[2].size(), own[3].size()));
    } else return {};
  }

  DEVICE bool can_fold() const {
    if constexpr (!kScaled || !kFoldable) return false;
    u32 all = 0;
#pragma unroll
    for (int i = 0; i < 8 * STRIPS; ++i) all |= groups[i / 4][i % 4 * kScaled].bits;
    return !is_too_large_to_fold(StoredGroup{all}.pair());
  }

  // The zero point belongs to the quarter, and the scale, unless `kScaled`, to the lane.
  template <bool Folded> DEVICE Group group(int eight_rows, int quarter, Range range) const {
    if constexpr (kDense) return {1.f, 1.f, 0};
    const StoredGroup& stored = groups[eight_rows][quarter * kScaled];
    Group own = stored.ready(range);
    if (Folded) own.fold(stored.pair());
    if (ZEROS && !kScaled) own.minus_zero = __shfl_sync(~0u, own.minus_zero, quarter, 4);
    return own;
  }

  // What the sums of that group still lack.
  template <bool Folded> DEVICE float last_factor(int eight_rows, const Group& group, Range range) const {
    return (Folded ? kFoldedRegrow : kScaled ? range.up() : group.scale) * (kDense ? 1.f : factors[eight_rows]);
  }
};

using Sums = float[STRIPS][kPasses][4];

template <bool Folded> DEVICE void multiply(Sums& sums, const u8* stage, const Sources& from, const Inputs& inputs) {
  Range ranges[STRIPS][2];
#pragma unroll
  for (int i = 0; i < 2 * STRIPS; ++i) ranges[i / 2][i % 2] = inputs.range(i);
#pragma unroll
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      Codes codes[] = {from.read_codes(stage, 2 * strip, quarter), from.read_codes(stage, 2 * strip + 1, quarter)};
      Group groups[] = {inputs.group<Folded>(2 * strip, quarter, ranges[strip][0]),
                        inputs.group<Folded>(2 * strip + 1, quarter, ranges[strip][1])};
      float part[kPasses][4] = {};
#pragma unroll
      for (int pair = 0; pair < 16; pair += 2) {
        u32 a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          a[i] = kDense ? codes[i % 2].words[(pair + i / 2) % BITS]
                        : decode<kScaled, Folded>(codes[i % 2], pair / 4, {pair % 4 + i / 2, kPairing, from.table}, groups[i % 2]);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const uint4& x = inputs.x[pass][pair / 4];
          mma<ELEMENT>(part[pass], a, pair % 4 ? x.z : x.x, pair % 4 ? x.w : x.y);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kPasses; ++i) {
        int lower = i / 2 % 2;
        float factor = inputs.last_factor<Folded>(2 * strip + lower, groups[lower], ranges[strip][lower]);
        if (from.term == quarter * (kScaled ? 32 : 128)) sums[strip][i / 4][i % 4] += part[i / 4][i % 4] * factor;
      }
    }
  }
}

// Adds up the four lanes of each row, and starts the sums afresh.
DEVICE void hand_in(Sums& sums, float (&slot)[TOKENS][16 * STRIPS], float factor) {
#pragma unroll
  for (int i = 0; i < 2 * STRIPS * TOKENS; ++i) {
    int token = i % TOKENS, eight_rows = i / TOKENS;
    float& sum = sums[eight_rows / 2][token / 2][eight_rows % 2 * 2 + token % 2];
    sum += __shfl_xor_sync(~0u, sum, 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    if (lane_index() % 4 == 0) slot[token][8 * eight_rows + own_row()] = sum * factor;
    sum = 0.f;
  }
}

template <class T> DEVICE float addend(const Matrices<const T>& values, const Share& at, int token, int row) {
  return values.data ? to_float(*values.at(at.outer, at.expert, token, row)) : 0.f;
}

DEVICE float bias_of(const Operands& in, const Shape& shape, const Share& at, int token, int row) {
  if constexpr (!kSumsSlots) return addend(in.bias, at, token, row);
  float total = 0.f;
#pragma unroll
  for (int slot = 0; in.bias.data && slot < SLOTS; ++slot) {
    if (u64 id = in.ids[at.outer * SLOTS + slot]; id < shape.experts)
      total += to_float(*in.slot_weights.at(0, 0, at.outer, slot)) * to_float(*in.bias.at(0, id, 0, row));
  }
  return total;
}

template <class T> DEVICE void store(T* target, float value) {
  if constexpr (sizeof(T) == 1) *target = {u8(pack<T>(value, 0.f))};
  else *target = from_float<T>(value);
}

// Adds the warps' sums in a fixed order, and runs the epilogue.
DEVICE void finish(const Operands& in, const Shape& shape, const Share& share, const Partials& partials) {
#pragma unroll 1
  for (int i = threadIdx.x; i < share.rows * TOKENS; i += 32 * WARPS) {
    int token = i % TOKENS, tile = i / TOKENS / kTileRows, row = share.row + i / TOKENS;
    if (token >= shape.m) break;
    float totals[kHalves] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        totals[half] += partials[warp][tile][token][half * kTileRows + i / TOKENS % kTileRows];
    }
    float value = in.alpha * totals[0] + bias_of(in, shape, share, token, row) +
                  in.beta * addend(in.residual, share, token, row);
    if constexpr (!GATED) value = activate<Activation::ACTIVATION>(value);
    else value = gated<Activation::ACTIVATION>(value, in.alpha * totals[GATED] + addend(in.up_bias, share, token, row));
    store(in.out.at(share.outer, share.inner, token, row), for_output<OUT>(value, in.out_scale));
  }
}

// All but the codes is small, so all of it is fetched.
DEVICE void warm_side_inputs(const Operands& in, const Sources& from, const Shape& shape, const Share& share) {
  int sectors = (shape.k - 1) / Blocks::kWarmTerms + 1;
#pragma unroll 1
  for (u32 i = threadIdx.x / 32 / SLOTS * 32 + threadIdx.x % 32; i < share.rows * sectors; i += 32 * kSlotWarps) {
    int row = share.row + i / sectors;
    for (int half = 0; !kDense && half < kHalves; ++half) from.blocks[half].warm(row, i % sectors * Blocks::kWarmTerms);
    if (in.bias.data) warm(in.bias.at(0, ROUTED * share.expert, 0, row));
    if (in.up_bias.data) warm(in.up_bias.at(0, ROUTED * share.expert, 0, row));
  }
  u32 token = threadIdx.x % TOKENS, term = (blockIdx.x % shape.blocks + threadIdx.x / TOKENS * shape.blocks) * 16;
  if (token < shape.m && term < shape.k) warm(in.x.at(share.outer, share.inner, token, 0) + term);
  if (NORMED_TERMS && token == 0 && term < shape.k) warm(in.norm_weight + term);
}

// Every block norms all of x for itself, while its first stages load. That saves a launch, and a trip through L2.
DEVICE void norm_x(const Operands& in, const Shape& shape, const Share& share, ELEMENT* normed) {
  using Octet = Packed<ELEMENT, 8>;
  constexpr int kOctets = NORMED_TERMS ? ceil_div(NORMED_TERMS, 8 * 32 * WARPS) : 1;  // of each thread
  auto term_of = [](int octet) { return 8 * (octet * 32 * WARPS + int(threadIdx.x)); };
  float* squares = reinterpret_cast<float*>(normed + TOKENS * NORMED_TERMS);  // [token][warp]
  Octet weights[kOctets] = {}, x[TOKENS][kOctets] = {};
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
    if (term_of(octet) >= shape.k) continue;
#pragma unroll
    for (int token = 0; token < TOKENS; ++token)
      if (token < shape.m) x[token][octet] = Octet::read(in.x.at(share.outer, share.inner, token, 0) + term_of(octet));
    weights[octet] = Octet::read(in.norm_weight + term_of(octet));
  }
#pragma unroll
  for (int token = 0; token < TOKENS; ++token) {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < 8 * kOctets; ++i) sum += x[token][i / 8][i % 8] * x[token][i / 8][i % 8];
    sum = sum_over_lanes(sum);
    if (lane_index() == 0) squares[token * WARPS + threadIdx.x / 32] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int token = 0; token < TOKENS; ++token) {
    float sum = 0.f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) sum += squares[token * WARPS + warp];
    float factor = rsqrtf(__fdividef(sum, shape.k) + in.norm_eps);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      Octet made = Octet::of([&](int i) { return x[token][octet][i] * factor * weights[octet][i]; });
      if (term_of(octet) < shape.k) made.write(normed + token * NORMED_TERMS + term_of(octet));
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, PER_SM)
decode_gemm(const __grid_constant__ CodeMap map_codes, const __grid_constant__ CodeMap map_up,
            const __grid_constant__ Operands in, const Shape shape) {
  extern __shared__ __align__(1024) u8 shared[];
  if (ROUTED && GATED && threadIdx.x == 0) WarpRing::prefetch_maps(map_codes, map_up), warm(in.ids);
  int warp = warp_index();
  Share share(in, shape, warp % SLOTS);
  int steps = ceil_div(share.rows, kTileRows) * shape.steps, run = ceil_div(steps, kSlotWarps);
  u32 first = warp / SLOTS * run;
  int count = share.skipped ? 0 : min(run, steps - int(first));
  Cursor next{int(first / shape.steps), int(first % shape.steps)}, fetched = next;
  const u8* stages = shared + warp * STAGES * kStageBytes;
  Partials& partials = *reinterpret_cast<Partials*>(shared + kPartialsAt);
  u32 barriers = u32(__cvta_generic_to_shared(shared)) + kBarriersAt + 8 * warp * STAGES;
  WarpRing ring(map_codes, map_up, __cvta_generic_to_shared(stages), barriers, shape.n);
  auto fetch = [&](int slot) { ring.fetch(slot, fetched.corners(shape, share)), fetched.advance(shape); };

  ring.init([&] {
    Cursor at = next;
#pragma unroll 1
    for (int step = 0; step < min(count, shape.warm_steps); ++step, at.advance(shape)) ring.warm(at.corners(shape, share));
  });
  __syncwarp();
#pragma unroll 1
  for (int slot = 0; CHAINED && slot < min(count, STAGES); ++slot) fetch(slot);
  for (int i = lane_index(); i < sizeof(Partials) / WARPS / 16; i += 32)
    reinterpret_cast<float4*>(partials[warp])[i] = {};
  __syncwarp();
  ELEMENT* normed = reinterpret_cast<ELEMENT*>(shared + kNormedAt);
  Sources sources(in, shape, share, normed);
  warm_side_inputs(in, sources, shape, share);
  WB_MARK("waiting for the last kernel");
  wait_for_previous_grid();
  WB_MARK("setting up");
  if (CHAINED) let_next_grid_start();  // it is spread, and so starts on each SM as that falls free

  Inputs coming;
  if (count > 0) {
    if (!CHAINED) fetch(0);
    if (!NORMED_TERMS) coming.load_x(sources, next);
    coming.load_groups(sources, shape, next);
  }
#pragma unroll 1
  for (int slot = 1; !CHAINED && slot < min(count, STAGES); ++slot) fetch(slot);
  if (count > 0) ring.skip(STAGES - count);
  if constexpr (NORMED_TERMS > 0) {
    norm_x(in, shape, share, normed);
    if (count > 0) coming.load_x(sources, next);
  }

  Sums sums = {};
#pragma unroll 1
  for (int left = count, slot = 0, phase = 0; left > 0; --left) {
    if (!CHAINED && left < STAGES) let_next_grid_start();  // any sooner, and its prefetches would hold up our loads
    Inputs inputs = coming.paired();
    int tile = next.tile;
    next.advance(shape);
    if (left > 1) coming.load_x(sources, next), coming.load_groups(sources, shape, next);
    WB_MARK("waiting for loads");
    ring.wait(slot, phase);
    WB_MARK("multiplying");
    if (inputs.can_fold()) multiply<true>(sums, stages + slot * kStageBytes, sources, inputs);
    else multiply<false>(sums, stages + slot * kStageBytes, sources, inputs);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) pin(sums[strip][0][0]);  // so the stage has been read
    __syncwarp();
    WB_MARK("loading");
    if (left > STAGES) fetch(slot);
    else ring.skip(1);
    if (++slot == STAGES) slot = 0, phase ^= 1;
    if (left == 1 || next.tile != tile) hand_in(sums, partials[warp][tile], share.slot_weight);
  }
  WB_MARK("waiting for other warps");
  __syncthreads();
  WB_MARK("epilogue");
  finish(in, shape, share, partials);
}
