// A counting sort of the slots by expert. Every block counts all ids, so none waits for another, and places its share.
// The order within an expert changes no result, so atomics may decide it.
#include "sync.cuh"

struct Params {
  const i64* ids;
  int *counts, *tokens, *places;
  int* tickets;  // of the two products' schedulers
  u32 slots, share;
};

constexpr int kAtOnce = 8, kEach = ceil_div(EXPERTS, 32);

template <class Use> DEVICE void for_slots(const Params& p, u32 first, u32 end, Use use) {
  for (u32 start = first + threadIdx.x; start < end; start += kAtOnce * THREADS) {
    u64 ids[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) ids[i] = start + i * THREADS < end ? p.ids[start + i * THREADS] : EXPERTS;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      if (ids[i] < EXPERTS) use(start + i * THREADS, u32(ids[i]));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sort_slots(const __grid_constant__ Params p) {
  __shared__ int earlier[32 * kEach], later[32 * kEach];  // than this block's share begins
  for (int expert = threadIdx.x; expert < 32 * kEach; expert += THREADS) earlier[expert] = later[expert] = 0;
  u32 first = blockIdx.x * p.share;
  follow_previous_grid();
  __syncthreads();
  for_slots(p, 0, p.slots, [&](u32 slot, u32 expert) { atomicAdd((slot < first ? earlier : later) + expert, 1); });
  __syncthreads();
  if (threadIdx.x < 32) {
    int counts[kEach], own = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) own += counts[i] = earlier[kEach * threadIdx.x + i] + later[kEach * threadIdx.x + i];
    int start = sum_before(own);
#pragma unroll
    for (int i = 0, expert = kEach * threadIdx.x; i < kEach; start += counts[i++], ++expert) {
      earlier[expert] += start;
      if (blockIdx.x == 0 && expert < EXPERTS) p.counts[expert] = counts[i];
    }
    if (blockIdx.x == 0 && threadIdx.x < 2) p.tickets[threadIdx.x] = 0;
  }
  __syncthreads();
  for_slots(p, first, min(first + p.share, p.slots), [&](u32 slot, u32 expert) {
    int place = p.places[slot] = atomicAdd(earlier + expert, 1);
    p.tokens[place] = slot / CHOSEN;
  });
}
