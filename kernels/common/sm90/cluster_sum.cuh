// Split-K inside a cluster: no workspace, no counter and no second kernel.
//
// Every block holds partial sums of the same tile. Warp w of block w % Blocks owns that warp's
// rows; the same warp of each other block sends its registers to the owner's shared memory. The owner
// adds them in the order of K, so equal terms give equal bits in any row, and goes on to the epilogue.
#pragma once
#include "sync.cuh"

DEVICE float& as_word(float& sum) { return sum; }
DEVICE float& as_word(int& sum) { return reinterpret_cast<float&>(sum); }

// `T` is float or int; either travels as four bytes.
template <class T, int Blocks, int Warps, int Strips, int Count> struct ClusterSum {
  static constexpr int kWarpBytes = Strips * Count * 32 * 4;

  Barrier landed;
  u32 inbox;      // may reuse the pipeline's stages: `reduce` follows a cluster_sync
  int part;       // this block's place among the `Blocks`
  int rank;       // and in the cluster, where the blocks of consecutive parts are `rank_step` apart
  int rank_step;

  // One thread calls both. The block's barrier goes between them, or racecheck sees a hazard.
  DEVICE void init() const { landed.init(1); }
  DEVICE void expect() const { landed.arrive_expecting(ceil_div(Warps - part, Blocks) * (Blocks - 1) * kWarpBytes); }

  // Returns whether this warp now holds the whole sums.
  DEVICE bool reduce(T (&sums)[Strips][Count], int warp) const {
    int owner = warp % Blocks;
    u32 slots = inbox + warp / Blocks * (Blocks - 1) * kWarpBytes + lane_index() * 16;
    if (part != owner) {
      u32 owner_rank = rank + (owner - part) * rank_step;
      u32 target = in_block(slots + (part - (part > owner)) * kWarpBytes, owner_rank);
      u32 barrier = in_block(landed.address, owner_rank);
#pragma unroll
      for (int i = 0; i < Strips * Count; i += 4) {
        T* four = &sums[i / Count][i % Count];
        send(target + i * 128, barrier, {as_word(four[0]), as_word(four[1]), as_word(four[2]), as_word(four[3])});
      }
      return false;
    }
    landed.wait(0);
#pragma unroll
    for (int i = 0; i < Strips * Count; i += 4) {
      T sent[Blocks][4];
#pragma unroll
      for (int sender = 0; sender < Blocks - 1; ++sender) {
        T* four = sent[sender];
        asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(as_word(four[0])), "=f"(as_word(four[1])), "=f"(as_word(four[2])), "=f"(as_word(four[3]))
                     : "r"(slots + sender * kWarpBytes + i * 128) : "memory");
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        T &own = sums[i / Count][i % Count + j], total = sent[0][j];
#pragma unroll
        for (int place = 1; place < Blocks; ++place) {
          if (Blocks == 2 || place == max(part, 1)) total += own;  // the first two commute
          if (place < Blocks - 1) total += sent[place][j];
        }
        pin(own = total);
      }
    }
    return true;
  }
};
