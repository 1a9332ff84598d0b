// The main loop in which the tensor cores keep the sums from first term to last.
#pragma once
#include "pipeline.cuh"
#include "wgmma.cuh"

// `issue` starts the products of the ring's present stage. The caller releases the last one, `ring.previous()`.
template <class Sums, class Issue> DEVICE void sum_stages(Sums& sums, const Tile& tile, Ring& ring, Issue issue) {
  pin(sums);
#pragma unroll 1
  for (int k = tile.k_begin; k < tile.k_end; k += TILE_K, ring.advance()) {
    ring.wait_until_full();
    wgmma_fence();
    issue();
    wgmma_commit();
    // This stage's products stay in flight, so the tensor cores never drain between stages.
    wgmma_wait<1>();
    if (k > tile.k_begin) ring.release(ring.previous());
  }
  wgmma_wait<0>();
  pin(sums);
}
