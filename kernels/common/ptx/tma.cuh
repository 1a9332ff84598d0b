// The tensor memory accelerator: one thread moves a whole box between global and shared memory.
// Loads fill what lies outside the tensor with zeros and stores drop it, so ragged edges are free.
#pragma once
#include "matrices.cuh"

// A box's corner in a batch of matrices; `fast` runs along the contiguous axis.
struct Corner { int fast, slow, inner, outer; };

#define CORNER(at) "r"(at.fast), "r"(at.slow), "r"(at.inner), "r"(at.outer)

struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch_self() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // What is read just `Once` is the first to leave L2.
  template <bool Once = false> DEVICE void load(Corner at, u32 target, Barrier landed) const {
#define LOAD "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if constexpr (Once) {
      u64 policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
      asm volatile(LOAD ".L2::cache_hint [%5], [%0, {%1, %2, %3, %4}], [%6], %7;"
                   ::"l"(this), CORNER(at), "r"(target), "r"(landed.address), "l"(policy) : "memory");
    } else {
      asm volatile(LOAD " [%5], [%0, {%1, %2, %3, %4}], [%6];"
                   ::"l"(this), CORNER(at), "r"(target), "r"(landed.address) : "memory");
    }
#undef LOAD
  }
  // One read of L2 lands in every block named in `ranks`, and counts on each one's barrier.
  DEVICE void multicast(Corner at, u32 target, Barrier landed, u16 ranks) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%5], [%0, {%1, %2, %3, %4}], [%6], %7;"
                 ::"l"(this), CORNER(at), "r"(target), "r"(landed.address), "h"(ranks) : "memory");
  }
  // As `::warm`, for a box.
  DEVICE void warm(Corner at) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(this), CORNER(at));
  }
  DEVICE void store(Corner at, u32 source) const {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
                 "cp.async.bulk.commit_group;" ::"l"(this), CORNER(at), "r"(source) : "memory");
  }
};

// Waits until all but this thread's last `Pending` stores have left shared memory.
template <int Pending> DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}
