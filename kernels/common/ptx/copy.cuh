// Asynchronous copies of a few bytes by each thread, from global to shared memory. Unlike TMA, they can gather.
#pragma once
#include "sync.cuh"

// Of 16 bytes, past L1. With `zeros`, the source is not read. With `WholeLine`, a miss brings 128 bytes into L2.
template <bool WholeLine = false> DEVICE void copy_vector(u32 target, const void* source, bool zeros) {
#define COPY(hint)                                                                                                 \
  asm volatile("{.reg .pred zeros; setp.ne.u32 zeros, %2, 0; cp.async.cg.shared.global" hint " [%0], [%1], 16, zeros;}" \
               ::"r"(target), "l"(source), "r"(u32(zeros)) : "memory")
  if constexpr (WholeLine) COPY(".L2::128B");
  else COPY("");
#undef COPY
}

DEVICE void copy_word(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// Arrives once this thread's copies so far have landed.
DEVICE void arrive_after_copies(Barrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Ends a group of this thread's copies. A wait is for all but the last `Pending` groups.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> DEVICE void wait_for_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }
