// The loader of operands that wgmma reads from shared memory as they are: 16-bit floats, FP8 and int8.
//
// A gives the rows and B the columns. If GATED, the later half of B's tile comes from the up projection, so each
// thread holds both factors of its outputs.
#pragma once
#include "scales.cuh"
#include "sum_stages.cuh"
#include "wgmma_instruction.cuh"

struct DirectLoader {
  using Sum = SUM;
  static constexpr int kStrips = kOutStrips, kSumCols = TILE_COLS * (1 + GATED);
  static constexpr int kTerms = 32 / sizeof(ELEMENT);  // of K, in one wgmma
  static constexpr int kLastTerms = 0, kCopiers = 0;
  static constexpr bool kLooksAhead = false;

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
    ScalesA a;
    ScalesB b, up;

    DEVICE const ScalesA& of_rows(int, int) const { return a; }
    DEVICE const ScalesB& of_cols(int half) const { return half ? up : b; }
  };

  struct Consumer {
    // Copies: the compiler hoists nothing out of a loop that reads the parameters, once TMA has had their address.
    const LastScales scales;
    const Shape shape;
    int last_k_block, warp, first_row;

    DEVICE Consumer(const Params& p, const Shape& shape, const Tile&, int warp)
        : scales{p.a_scales, p.b_scales, p.up_scales}, shape(shape), last_k_block(p.last_k_block), warp(warp),
          first_row(warp / 4 * 64 * kStrips) {}

    DEVICE void start(const Tile&) const {}

    DEVICE LastScales multiply(Sums& sums, const Tile& tile, Ring& ring, const u8* shared) const {
#pragma unroll
      for (int half = 0; half <= GATED; ++half) scales.of_cols(half).prefetch<TILE_COLS>(tile.strip(shape, warp, 0));
      for (int strip = 0; strip < kStrips; ++strip) scales.a.prefetch<16>(tile.strip(shape, warp, strip));
      if constexpr (PROMOTED) sum_and_promote(sums, tile, ring, __cvta_generic_to_shared(shared));
      else sum_in_place(sums, tile, ring, __cvta_generic_to_shared(shared));
      return scales;
    }

   private:
    // sums (+)= `Terms` terms of the stage, from `first_term` on.
    template <int Terms, bool Add> DEVICE void issue(Sum (&sums)[kSumCols / 2], u32 stage, int strip, int first_term) const {
#pragma unroll
      for (int term = 0; term < Terms; term += kTerms) {
        u64 a = TileA::descriptor(stage, first_row + 64 * strip, first_term + term);
        u64 b = TileB::descriptor(stage + TileA::kBytes, 0, first_term + term);
        if (Add || term > 0) wgmma<true, !A_K_MAJOR, !B_K_MAJOR>(sums, a, b);
        else wgmma<false, !A_K_MAJOR, !B_K_MAJOR>(sums, a, b);
      }
    }

    DEVICE void sum_in_place(Sums& sums, const Tile& tile, Ring& ring, u32 stages) const {
      sum_stages(sums, tile, ring, [&] {
#pragma unroll
        for (int term = 0; term < TILE_K; term += kTerms) {
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip)
            issue<kTerms, true>(sums[strip], stages + ring.stage * kStageBytes, strip, term);
        }
      });
      if (tile.k_end > tile.k_begin) ring.release(ring.previous());
    }

    // The tensor cores sum 128 terms at a time, and one multiply-add scales that part and adds it in fp32.
    // While one warpgroup adds, the tensor cores work for another.
    template <class Total>
    DEVICE void sum_and_promote(Total& sums, const Tile& tile, Ring& ring, u32 stages) const {
      Sum part[kSumCols / 2];
      Strip corner = tile.strip(shape, warp, 0);
      ScaleFeed<Scaling::A_SCALING, false, kStrips> row_feed;
      ScaleFeed<Scaling::B_SCALING, true, TILE_COLS / 8> col_feeds[1 + GATED];
      row_feed.load(scales.a, corner, tile.k_begin / 128, last_k_block);
#pragma unroll
      for (int half = 0; half <= GATED; ++half)
        col_feeds[half].load(scales.of_cols(half), corner, tile.k_begin / 128, last_k_block);
      // A lap is the feeds' round of four steps, if there are any, so that each step knows its place in it.
      constexpr int kLapTerms = ScalesA::kAlongK || ScalesB::kAlongK ? 512 : TILE_K;
#pragma unroll 1
      for (int lap = tile.k_begin; lap < tile.k_end; lap += kLapTerms) {
#pragma unroll
        for (int step = 0; step < kLapTerms / 128; ++step) {
          int term = step * 128 % TILE_K;
          if (term == 0 && lap + step * 128 >= tile.k_end) break;
          if (term == 0) ring.wait_until_full();
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            pin(part);
            wgmma_fence();
            issue<128, false>(part, stages + ring.stage * kStageBytes, strip, term);
            wgmma_commit();
            if (strip == 0) {  // in the shadow of the products
              row_feed.advance(scales.a, corner, step, u32(lap) / 128, last_k_block);
#pragma unroll
              for (int half = 0; half <= GATED; ++half)
                col_feeds[half].advance(scales.of_cols(half), corner, step, u32(lap) / 128, last_k_block);
            }
            wgmma_wait<0>();
            pin(part);
            if (term + 128 == TILE_K && strip == kStrips - 1) ring.release(ring.stage), ring.advance();
#pragma unroll
            for (int i = 0; i < kSumCols / 2; ++i) {
              float col_factor = col_feeds[i / (TILE_COLS / 2)].factor(i % (TILE_COLS / 2) / 4, i % 2);
              sums[strip][i] += part[i] * (row_feed.factor(strip, i / 2 % 2) * col_factor);
            }
          }
        }
      }
    }
  };
};
