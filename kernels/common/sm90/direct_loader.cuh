// The loader of operands that wgmma reads from shared memory as they are: 16-bit floats, FP8 and int8.
//
// A gives the rows and B the columns. If GATED, the later half of B's tile comes from the up projection, so each
// thread holds both factors of its outputs.
#pragma once
#include "factors.cuh"
#include "sum_stages.cuh"
#include "wgmma_instruction.cuh"

struct DirectLoader {
  using Sum = SUM;
  static constexpr int kStrips = kOutStrips, kSumCols = TILE_COLS * (1 + GATED);
  static constexpr int kTerms = 32 / sizeof(ELEMENT);  // of K, in one wgmma
  static constexpr int kLastTerms = 0, kCopiers = 0;
  static constexpr bool kElected = true;  // the producer's loop then stays in uniform registers, and keeps pace with small tiles

  using Sums = Sum[kStrips][kSumCols / 2];
  using TileA = OperandTile<ELEMENT, TILE_ROWS, TILE_K, A_K_MAJOR, CLUSTER_COLS>;
  using TileB = OperandTile<ELEMENT, kSumCols, TILE_K, B_K_MAJOR, CLUSTER_ROWS, 1 + GATED>;
  using ScalesA = Scales<Scaling::A_SCALING, false>;
  using ScalesB = Scales<Scaling::B_SCALING, true>;
  static constexpr int kStageBytes = TileA::kBytes + TileB::kBytes;

  struct Params {
    TensorMap a, b, up;
    ScalesA a_scales;
    ScalesB b_scales, up_scales;
    BatchSteps a_steps, b_steps;
    int last_k_block;
    int loaded_bytes;  // into each stage: less than it holds if an operand has fewer rows than its tile

    DEVICE void prefetch_maps() const {
      a.prefetch_self(), b.prefetch_self();
      if (GATED) up.prefetch_self();
    }
  };

  static DEVICE const Sum* chunk(const Sums& sums, int half, int strip, int col) {
    return &sums[strip][(half * TILE_COLS + col) / 2];
  }

  struct Producer {
    TileA a;
    TileB b;

    DEVICE Producer(const Params& p, const Tile& tile, Rank rank)
        : a{{&p.a}, tile.row, tile.inner * p.a_steps.inner, tile.outer * p.a_steps.outer, rank.col(), rank.same_rows()},
          b{{&p.b}, tile.col, tile.inner * p.b_steps.inner, tile.outer * p.b_steps.outer, rank.row(), rank.same_cols()} {
      if constexpr (GATED) b.maps[GATED] = &p.up;
    }

    DEVICE void warm(const Tile&, const Schedule&) const {}

    DEVICE void load(int k, u32 stage, Barrier landed) const {
      a.load(k, stage, landed);
      b.load(k, stage + TileA::kBytes, landed);
    }
  };

  // The scales that wait for the epilogue.
  struct LastScales {
    ScalesAtHand<Scaling::A_SCALING, false> a;
    ScalesAtHand<Scaling::B_SCALING, true> b[2];

    DEVICE const auto& of_rows(int, int) const { return a; }
    DEVICE const auto& of_cols(int half) const { return b[half]; }
  };

  using Factors = FACTORS<Scaling::A_SCALING, Scaling::B_SCALING, kStrips>;
  static constexpr bool kLooksAhead = Factors::kActive;  // the next tile's first scales load during the epilogue

  struct Consumer {
    // Copies: the compiler hoists nothing out of a loop that reads the parameters, once TMA has had their address.
    const ScalesA a_scales;
    const ScalesB b_scales[2];
    const Shape shape;
    int last_k_block, warp;
    Factors factors;

    DEVICE Consumer(const Params& p, const Shape& shape, const Tile&, int warp)
        : a_scales(p.a_scales), b_scales{p.b_scales, GATED ? p.up_scales : p.b_scales}, shape(shape),
          last_k_block(p.last_k_block), warp(warp) {}

    DEVICE void start(const Tile& tile) {
      factors.start(a_scales, b_scales, tile.strip(shape, warp, 0), tile.k_begin, last_k_block);
    }
    DEVICE void look_ahead(const Tile& tile) { start(tile); }

    DEVICE LastScales multiply(Sums& sums, const Tile& tile, Ring& ring, const u8* shared) {
      Strip corner = tile.strip(shape, warp, 0);
      LastScales scales{{a_scales, corner}, {{b_scales[0], corner}, {b_scales[1], corner}}};
#pragma unroll
      for (int half = 0; half <= GATED; ++half) b_scales[half].prefetch<TILE_COLS>(corner);
      for (int strip = 0; strip < kStrips; ++strip) a_scales.prefetch<16>(tile.strip(shape, warp, strip));
      if constexpr (PROMOTED) sum_and_promote(sums, tile, ring, operand_address(shared));
      else sum_in_place(sums, tile, ring, operand_address(shared));
      return scales;
    }

   private:
    struct Operands { TileA::Start a; TileB::Start b; };

    // This warpgroup's, in the ring's present stage.
    DEVICE Operands operands(u32 stages, const Ring& ring) const {
      u32 stage = stages + ring.stage * kStageBytes;
      return {TileA::start(stage, warp / 4 * 64 * kStrips), TileB::start(stage + TileA::kBytes, 0)};
    }

    // sums (+)= `Terms` terms of the stage, from `first_term` on.
    template <int Terms, bool Add>
    static DEVICE void issue(Sum (&sums)[kSumCols / 2], Operands stage, int strip, int first_term) {
#pragma unroll
      for (int term = 0; term < Terms; term += kTerms) {
        u64 a = TileA::descriptor(stage.a, 64 * strip, first_term + term), b = TileB::descriptor(stage.b, 0, first_term + term);
        if (Add || term > 0) wgmma<true, !A_K_MAJOR, !B_K_MAJOR>(sums, a, b);
        else wgmma<false, !A_K_MAJOR, !B_K_MAJOR>(sums, a, b);
      }
    }

    DEVICE void sum_in_place(Sums& sums, const Tile& tile, Ring& ring, u32 stages) const {
      sum_stages(sums, tile, ring, [&] {
#pragma unroll
        for (int term = 0; term < TILE_K; term += kTerms) {
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) issue<kTerms, true>(sums[strip], operands(stages, ring), strip, term);
        }
      });
      if (tile.k_end > tile.k_begin) ring.release(ring.previous());
    }

    // The tensor cores sum 128 terms at a time, and one multiply-add scales that part and adds it in fp32. Meanwhile
    // they work for another warpgroup, whose products last just about as long. So all else that the next step needs
    // is done while this warpgroup's own products run.
    template <class Total> DEVICE void sum_and_promote(Total& sums, const Tile& tile, Ring& ring, u32 stages) {
      // A lap is the factors' round of four steps, if there are any, so that each step knows its place in it.
      constexpr int kLapTerms = Factors::kActive ? 512 : TILE_K;
      Sum part[kSumCols / 2];
      Operands stage = operands(stages, ring);
      if (tile.k_begin == tile.k_end) return;
      ring.wait_until_full();
#pragma unroll 1
      for (int lap = tile.k_begin;; lap += kLapTerms) {
#pragma unroll
        for (int step = 0; step < kLapTerms / 128; ++step) {
          int next_k = lap + step * 128 + 128, term = step * 128 % TILE_K;
          bool goes_on = true;
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            pin(part);
            wgmma_fence();
            issue<128, false>(part, stage, strip, term);
            wgmma_commit();
            factors.prepare(step, strip, lap, tile.k_end, last_k_block);
            bool ends_stage = term + 128 == TILE_K && strip == kStrips - 1;
            u32 used = ring.stage;
            if (ends_stage) {
              ring.advance();
              stage = operands(stages, ring), pin(stage.a.word), pin(stage.b.word);
              goes_on = ring.is_full() & (next_k < tile.k_end);
            }
            wgmma_wait<0>();
            pin(part);
            if (ends_stage) ring.release(used);
#pragma unroll
            for (int i = 0; i < kSumCols / 2; ++i) sums[strip][i] += part[i] * factors.of_sum(strip, i);
          }
          if (__builtin_expect(goes_on, true)) continue;
          if (next_k >= tile.k_end) return;
          ring.wait_until_full();
        }
      }
    }
  };
};
