// Quantizes a contiguous tensor with one scale. whole.py explains the design and defines the macros.
#include "codes.cuh"

constexpr int kChunk = THREADS * LOADS;  // eights that a block holds at once

DEVICE i64 place(i64 chunk, int load) { return chunk * kChunk + load * THREADS + threadIdx.x; }

DEVICE void load_chunk(Loaded& loaded, const Eight<WIDE>* x, i64 chunk, i64 eights) {
#pragma unroll
  for (int load = 0; load < LOADS; ++load) loaded[load] = place(chunk, load) < eights ? x[place(chunk, load)] : Eight<WIDE>{};
}

// `partials` has a pair for each measuring block: its largest finite magnitude, and its largest of all.
extern "C" __global__ void __launch_bounds__(THREADS)
convert_whole(const Eight<WIDE>* x, uint2* out, SCALE* scale_out, const float* given, uint2* partials, i64 eights,
              int parts, float floor) {
  i64 chunks = (eights + kChunk - 1) / kChunk;
  Loaded loaded;
  u32 finite = 0, any = 0;
#if MEASURING
  follow_previous_grid();
  for (i64 chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) {
    load_chunk(loaded, x, chunk, eights);
    u32 largest = largest_up_to(~0u, loaded);
    any = max(any, largest);
    if (largest >= kInfinityBits) largest = largest_up_to(kInfinityBits - 1, loaded);
    finite = max(finite, largest);
  }
  finite = team_max<THREADS>(finite), any = team_max<THREADS>(any);
  if (threadIdx.x == 0) partials[blockIdx.x] = {finite, any};
#else
  // Backwards, since what was measured last is still in L2. The measuring grid has already waited for x.
  i64 chunk = chunks - 1 - blockIdx.x;
  if (parts == 0) follow_previous_grid();
  load_chunk(loaded, x, chunk, eights);
  if (parts > 0) follow_previous_grid();
  for (int part = threadIdx.x; part < parts; part += THREADS) {
    uint2 found = partials[part];
    finite = max(finite, found.x), any = max(any, found.y);
  }
  Scale scale(team_max<THREADS>(finite), team_max<THREADS>(any) >= kInfinityBits, given, floor);
  if (blockIdx.x == 0 && threadIdx.x == 0) *scale_out = scale.published();
  while (true) {
    scale.encode(loaded, [&](int load, uint2 codes) {
      if (place(chunk, load) < eights) out[place(chunk, load)] = codes;
    });
    if ((chunk -= gridDim.x) < 0) break;
    load_chunk(loaded, x, chunk, eights);
  }
#endif
}
