// A ring of shared-memory stages between the producer and the consumer warps.
#pragma once
#include "tile.cuh"

// `Sharers` blocks, with consecutive ranks, multicast into each other's stages. A stage is free
// only when the consumers of all of them have released it, which `Releasers` lanes of each warp do.
template <int Stages, int Sharers, int Releasers> struct Pipeline {
  static_assert(Sharers == 1 || Releasers == Sharers);
  static constexpr int kBarrierBytes = 16 * Stages;

  u32 barriers, first_sharer;
  u32 stage = 0, phase = 0;  // each role walks the ring with its own copy

  DEVICE Barrier full(u32 index) const { return {barriers + 8 * index}; }
  DEVICE Barrier empty(u32 index) const { return {barriers + 8 * (Stages + index)}; }

  // Called by a whole warp. A stage is full once TMA is done, and so many threads that copy by themselves.
  DEVICE void init(int consumer_warps, int copiers) const {
    for (int index = lane_index(); index < Stages; index += 32) {
      full(index).init(1 + copiers);
      empty(index).init(consumer_warps * Releasers);
    }
  }

  DEVICE void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }

  // Producer. On the first lap the wait passes at once: a new barrier counts as past phase 1.
  DEVICE Barrier acquire(u32 bytes, bool drives_tma) const {
    WB_MARK("waiting for a free stage");
    empty(stage).wait(phase ^ 1);
    WB_MARK("loading");
    if (drives_tma) full(stage).arrive_expecting(bytes);
    return full(stage);
  }

  // Consumers.
  DEVICE void wait_until_full() const {
    WB_MARK("waiting for loads");
    full(stage).wait(phase);
    WB_MARK("multiplying");
  }

  DEVICE bool is_full() const { return full(stage).has_passed(phase); }

  DEVICE u32 previous() const { return stage == 0 ? Stages - 1 : stage - 1; }

  DEVICE void release(u32 index) const {
    Barrier barrier = empty(index);
    if (lane_index() >= Releasers) return;
    if constexpr (Sharers == 1) barrier.arrive();
    else barrier.arrive_in_block(first_sharer + lane_index());
  }
};

#ifndef RELEASERS
#define RELEASERS kSharers
#endif
using Ring = Pipeline<STAGES, kSharers, RELEASERS>;
