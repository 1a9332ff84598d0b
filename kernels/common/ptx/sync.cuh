// Lanes that work together, and Hopper's ways to wait: mbarriers, the cluster barrier, and the order between grids.
// Shared memory is named by its 32-bit address throughout, as PTX wants it.
#pragma once
#include "numbers.cuh"

DEVICE int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that the value is the same across the warp, so whatever is computed from it can stay in uniform
// registers. It also hides how the value was made: ptxas would work a shared address out afresh in each lap of a loop.
DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

// Every lane gets the same bits. With `First` above 1, only lanes that are a multiple of it apart take part.
template <int First = 1> DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int step = First; step < 32; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}
template <int First = 1> DEVICE float max_over_lanes(float value) {
#pragma unroll
  for (int step = First; step < 32; step *= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

// Over the lanes before this one; or `most`, if that is less.
DEVICE u32 sum_before(u32 value, u32 most = ~0u) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    u32 earlier = __shfl_up_sync(~0u, value, step);
    if (lane_index() >= step) value = min(value + earlier, most);
  }
  value = __shfl_up_sync(~0u, value, 1);
  return lane_index() ? value : 0;
}

// One lane of the warp, chosen so that the compiler knows it is just one.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

// The same place in the shared memory of another block of the cluster.
DEVICE u32 in_block(u32 address, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

struct Barrier {
  u32 address;

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  DEVICE void arrive_in_block(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address, rank)) : "memory");
  }
  // Arrives, and holds the phase open until asynchronous copies have delivered this many bytes.
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  DEVICE bool has_passed(u32 phase) const {
    u32 done;
    asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
                 : "=r"(done) : "r"(address), "r"(phase) : "memory");
    return done;
  }
  DEVICE void wait(u32 phase) const {
    asm volatile("{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY;}"
                 ::"r"(address), "r"(phase) : "memory");
  }
};

// Sends 16 bytes to another block's shared memory, where they count on its barrier. Both addresses are `in_block`.
DEVICE void send(u32 target, u32 barrier, float4 values) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(target), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier) : "memory");
}

// Makes ordinary writes to shared memory visible to TMA and the tensor cores.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Relaxed, since data only ever crosses blocks under an mbarrier; a release would flush to L2.
DEVICE void cluster_sync() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// For data that `store_in_block` sent.
DEVICE void cluster_sync_with_data() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;" ::: "memory");
}
DEVICE void store_in_block(u32 address, u32 rank, u64 value) {
  asm volatile("st.shared::cluster.u64 [%0], %1;" ::"r"(in_block(address, rank)), "l"(value) : "memory");
}

// Programmatic dependent launch. A grid launched with `overlap` may start while the one before it
// still runs, and must neither read nor write global memory until it has waited.
DEVICE void wait_for_previous_grid() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}
DEVICE void let_next_grid_start() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.launch_dependents;");
}
DEVICE void follow_previous_grid() { wait_for_previous_grid(), let_next_grid_start(); }

// Fetches into L2. Unlike a load, this may come before the wait: L2 is where the previous grid's writes land, so
// nothing stale can be read. Memory then stays busy while one grid ends and the next begins.
DEVICE void warm(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
DEVICE void warm(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Stops the compiler from moving uses of the accumulators across a wait.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
DEVICE void pin(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
DEVICE void pin(u32& word) { asm volatile("" : "+r"(word)::"memory"); }
template <class T, int Count> DEVICE void pin(T (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) pin(sums[i]);
}

// A warpgroup hands registers back to its block, or takes those that another has handed back.
template <int Count> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }
template <int Count> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }
