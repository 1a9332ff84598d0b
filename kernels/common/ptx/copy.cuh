// Asynchronous copies of a few bytes by each thread, from global to shared memory. Unlike TMA, they can gather.
#pragma once
#include "sync.cuh"

// Of 16 bytes, past L1. With `zeros`, the source is not read.
DEVICE void copy_vector(u32 target, const void* source, bool zeros) {
  asm volatile("{.reg .pred zeros; setp.ne.u32 zeros, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, zeros;}"
               ::"r"(target), "l"(source), "r"(u32(zeros)) : "memory");
}

DEVICE void copy_word(u32 target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// Arrives once this thread's copies so far have landed.
DEVICE void arrive_after_copies(Barrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
