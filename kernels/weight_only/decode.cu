// A few rows of x by a quantized weight. decode.py explains the design and defines the macros.
//
// The weight's rows lie on mma's 16-row axis, and x's on its 8 columns. A sum does not care for the order of K, so
// each of the four lanes that share a row takes 32 neighbouring terms, of the weight and of x alike.
#include "activation.cuh"
#include "blocks.cuh"
#include "sync.cuh"

constexpr int kStep = 512;  // terms of K
constexpr int kHalves = 1 + GATED;
constexpr int kOutRows = 16 * STRIPS / kHalves;
constexpr bool kOverlaps = __CUDA_ARCH__ >= 900;
// Where the 128 terms that a row's lanes hold together share a scale, it can wait for their exact sum.
constexpr bool kScaled = GROUP % 128 != 0;

// A stage: the rows of the weight, then those of x. The padding keeps the lanes' reads on different banks.
constexpr int kRowBytes = kStep * BITS / 8, kPitch = kRowBytes + (BITS % 2 || BITS == 8 ? 16 : 16 * BITS);
constexpr int kTermsPitch = 64 + 16, kTokenPitch = kStep / 32 * kTermsPitch + 64, kTokensAt = 16 * STRIPS * kPitch;
constexpr int kStageBytes = kTokensAt + TOKENS * kTokenPitch;
static_assert(WARPS * STAGES * kStageBytes == SHARED_BYTES, "the host laid shared memory out otherwise");

struct Half {  // the weight, or the up projection
  Matrices<const u8> codes;
  Blocks blocks;
};

struct Operands {
  Matrices<const ELEMENT> x;
  Half halves[2];
  Matrices<const BIAS> bias;
  Matrices<const UP_BIAS> up_bias;
  Matrices<const RESIDUAL> residual;
  Matrices<OUT> out;
  const float* out_scale;
};

struct Shape {
  int m, n, k, row_bytes, tiles, inner_batch;
  int warm_blocks, warm_bytes;  // so many blocks fetch so much of each row into L2 while the previous grid still runs
  int last_steps;               // the next grid may start when so many steps are left
};

struct Place { int outer, inner, row; };

// Zeros unless `inside`.
DEVICE void copy_async(u32 target, const void* source, bool inside) {
  asm volatile("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip;}"
               ::"r"(target), "l"(source), "r"(u32(inside)) : "memory");
}

DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kBf16) MMA("bf16");
  else MMA("f16");
}

DEVICE void warm_bytes(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

// The previous grid may still be writing these. L2 is where its writes land, so a prefetch cannot read stale data.
DEVICE void warm(const Operands& in, const Shape& shape, const Place& at) {
  for (int i = threadIdx.x; i < 16 * STRIPS; i += 32 * WARPS) {
    const Half& half = in.halves[i / kOutRows];
    int row = at.row + i % kOutRows;
    if (row >= shape.n) continue;
    for (u32 term = 0; term < shape.k; term += Blocks::kWarmTerms) half.blocks.warm(at.outer, at.inner, row, term);
    warm_bytes(half.codes.at(at.outer, at.inner, row, 0), shape.warm_bytes);
  }
  if (at.row == 0 && threadIdx.x < shape.m) warm_bytes(in.x.at(at.outer, at.inner, threadIdx.x, 0), ceil_div(shape.k, 8) * 16);
}

DEVICE void fetch(const Operands& in, const Shape& shape, const Place& at, int step, u32 stage) {
  constexpr int kLanes = BITS == 3 ? 16 : kRowBytes / 16;  // along a row
  int lane = lane_index(), first = lane / kLanes, byte = lane % kLanes * 16, start = step * kRowBytes + byte;
  int rows_left = start < shape.row_bytes ? shape.n - at.row - first : 0;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const Matrices<const u8>& codes = in.halves[half].codes;
    const u8* source = codes.at(at.outer, at.inner, at.row + first, 0) + start;
    if (byte >= kRowBytes) break;
#pragma unroll
    for (int row = 0; row < kOutRows; row += 32 / kLanes)
      copy_async(stage + (half * kOutRows + first + row) * kPitch + byte, source + row * codes.row_stride, row < rows_left);
  }
#pragma unroll
  for (int i = 0; i < 2 * TOKENS; ++i) {
    int token = i / 2, term = i % 2 * 256 + lane * 8;
    copy_async(stage + kTokensAt + token * kTokenPitch + term / 32 * kTermsPitch + term % 32 * 2,
               in.x.at(at.outer, at.inner, token, 0) + step * kStep + term, token < shape.m && step * kStep + term < shape.k);
  }
}

// A lane's scales for one step. Unless `kScaled`, the four lanes of a row load one each, and trade them.
struct StepGroups {
  StoredGroup stored[STRIPS][2][kScaled ? 4 : 1];

  DEVICE void load(const Operands& in, const Shape& shape, const Place& at, int step) {
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) {
      int row = min(at.row + 8 * i % kOutRows + lane_index() / 4, shape.n - 1);
#pragma unroll
      for (int quarter = 0; quarter < (kScaled ? 4 : 1); ++quarter) {
        int term = min(step * kStep + quarter * 128 + lane_index() % 4 * (kScaled ? 32 : 128), shape.k - 1);
        stored[i / 2][i % 2][quarter] = in.halves[8 * i / kOutRows].blocks.load(at.outer, at.inner, row, term);
      }
    }
  }

  DEVICE Group at(int strip, int side, int quarter) const {
    if constexpr (kScaled) return stored[strip][side][quarter].ready();
    else return stored[strip][side][0].ready().from_neighbour<false>(quarter);
  }
};

DEVICE void multiply(float (&sums)[STRIPS][4], const u8* stage, const StepGroups& groups) {
  int row = lane_index() / 4, turn = lane_index() % 4;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    struct alignas(16) Terms { u32 pairs[16]; };
    Terms x = *reinterpret_cast<const Terms*>(stage + kTokensAt + row % TOKENS * kTokenPitch + (4 * quarter + turn) * kTermsPitch);
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      const u8* rows = stage + (16 * strip + row) * kPitch;
      Codes upper = reinterpret_cast<const Codes*>(rows)[4 * quarter + turn];
      Codes lower = reinterpret_cast<const Codes*>(rows + 8 * kPitch)[4 * quarter + turn];
      Group group[] = {groups.at(strip, 0, quarter), groups.at(strip, 1, quarter)};
      float part[4] = {};
#pragma unroll
      for (int pair = 0; pair < 16; pair += 2) {
        u32 a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = decode<kScaled>(i % 2 ? lower : upper, pair / 4, pair % 4 + i / 2, group[i % 2]);
        mma(part, a, x.pairs[pair], x.pairs[pair + 1]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[strip][i] += part[i] * (kScaled ? 1.f : group[i / 2].scale);
    }
  }
}

template <class T> DEVICE float addend(const Matrices<const T>& values, const Place& at, int token, int row) {
  return values.data ? to_float(*values.at(at.outer, at.inner, token, row)) : 0.f;
}

template <class T> DEVICE void store(T* target, float value, const float* out_scale) {
  // 0 * infinity is NaN, which survives the saturation.
  if constexpr (sizeof(T) == 1) *target = {u8(pack<T>(value / *out_scale + 0.f * value, 0.f))};
  else *target = from_float<T>(value);
}

// Adds the warps' sums in a fixed order. Each warp left [token][row] of them where its stages were.
DEVICE void finish(const Operands& in, const Shape& shape, const Place& at, const u8* shared, float alpha, float beta) {
  for (int i = threadIdx.x; i < shape.m * kOutRows; i += 32 * WARPS) {
    int token = i / kOutRows, row = at.row + i % kOutRows;
    if (row >= shape.n) continue;
    float totals[kHalves] = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const float* sums = reinterpret_cast<const float*>(shared + warp * STAGES * kStageBytes);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) totals[half] += sums[token * 16 * STRIPS + half * kOutRows + i % kOutRows];
    }
    float value = alpha * totals[0] + addend(in.bias, at, token, row) + beta * addend(in.residual, at, token, row);
    value = activate<Activation::ACTIVATION>(value);
    if constexpr (GATED) value *= alpha * totals[GATED] + addend(in.up_bias, at, token, row);
    store(in.out.at(at.outer, at.inner, token, row), value, in.out_scale);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, PER_SM)
decode_gemm(const __grid_constant__ Operands in, const Shape shape, float alpha, float beta) {
  extern __shared__ __align__(128) u8 shared[];
  int warp = warp_index(), steps = ceil_div(shape.k, kStep), matrix = blockIdx.x / shape.tiles;
  Place at{matrix / shape.inner_batch, matrix % shape.inner_batch, int(blockIdx.x % shape.tiles) * kOutRows};
  u8* ring = shared + warp * STAGES * kStageBytes;
  if constexpr (kOverlaps) {
    if (blockIdx.x < shape.warm_blocks) warm(in, shape, at);
    wait_for_previous_grid();
  }

  auto refill = [&](int step, int slot) {
    if (step < steps) fetch(in, shape, at, step, __cvta_generic_to_shared(ring) + slot * kStageBytes);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  StepGroups next;
  next.load(in, shape, at, warp);
#pragma unroll 1
  for (int slot = 0; slot < STAGES; ++slot) refill(warp + slot * WARPS, slot);

  float sums[STRIPS][4] = {};
#pragma unroll 1
  for (int step = warp, slot = 0; step < steps; step += WARPS, slot = slot + 1 == STAGES ? 0 : slot + 1) {
    if (kOverlaps && steps - step <= shape.last_steps) let_next_grid_start();
    StepGroups groups = next;
    if (step + WARPS < steps) next.load(in, shape, at, step + WARPS);
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncwarp();
    multiply(sums, ring + slot * kStageBytes, groups);
    __syncwarp();
    refill(step + STAGES * WARPS, slot);
  }

#pragma unroll
  for (int i = 0; i < 4 * STRIPS; ++i) {
    int token = lane_index() % 4 * 2 + i % 2, row = i / 2 * 8 + lane_index() / 4;
    if (token < TOKENS) reinterpret_cast<float*>(ring)[token * 16 * STRIPS + row] = sums[i / 4][i % 4];
  }
  __syncthreads();
  finish(in, shape, at, shared, alpha, beta);
}
