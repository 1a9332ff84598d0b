// The half of a gathering loader that brings in weights which wgmma reads as they are: 16-bit floats, FP8 and int8.
//
// The weight's rows lie on wgmma's 64-row axis. If GATED, a warpgroup's later strips come from the up projection.
//
// With scales in blocks, that costs two products for each sum at every 128 terms, and registers for each column's scale.
// So if UNSWAPS, a tile of the full width puts x's rows on that axis: a thread then has two of x's scales, and one of
// the weight's for each strip of 128 columns.
#pragma once
#include "scales.cuh"
#include "sum_stages.cuh"
#include "wgmma_instruction.cuh"

struct PlainWeights {
  using Sum = float;
  static constexpr int kHalves = 1 + GATED, kStrips = kOutStrips * kHalves, kSumCols = TILE_COLS;
  static constexpr int kTerms = 32 / sizeof(ELEMENT);  // of K, in one wgmma
  static constexpr int kLastTerms = 512;
  static constexpr bool kLooksAhead = false;

  using TileX = OperandTile<ELEMENT, TILE_COLS, TILE_K, true, 1>;
  using TileWeight = OperandTile<ELEMENT, TILE_ROWS, TILE_K, K_MAJOR, 1>;
  using RowScales = Scales<Scaling::SCALING, false>;
  static constexpr int kScalesAt = TileX::kBytes + kHalves * TileWeight::kBytes;
  static constexpr int kStageBytes = kScalesAt + (sizeof(ELEMENT) == 1) * TILE_K / 128 * 1024;

  // Of x's scales in a stage. The four that a thread needs of each 16 columns lie together.
  static DEVICE int scale_at(int panel, int col) {
    return kScalesAt + 1024 * panel + 4 * (col / 16 * 16 + col % 8 / 2 * 4 + col % 16 / 8 * 2 + col % 2);
  }

  struct Params {
    TensorMap weight, up;
    RowScales scales, up_scales;
    Shape weight_shape;
    int warm_terms, loaded_bytes;

    DEVICE void prefetch_maps() const {
      weight.prefetch_self();
      if (GATED) up.prefetch_self();
    }

    // The first scale of the tile's earlier or later 128 rows, or if GATED, of its gate or its up projection.
    DEVICE const float* first_scale(const Tile& tile, int later) const {
      return (GATED && later ? up_scales : scales).at(tile.strip(weight_shape, 0, 0), GATED ? 0 : 128 * later, 0);
    }
  };

  struct Producer {
    const Params& p;
    int row, inner;

    DEVICE Producer(const Params& p, const Tile& tile) : p(p), row(tile.row), inner(tile.inner) {}

    DEVICE TileWeight of(int half) const { return {{half ? &p.up : &p.weight}, row, inner}; }

    DEVICE void warm(int k) const {
      for (int half = 0; half < kHalves; ++half) of(half).warm(k);
    }
    DEVICE void warm_scales(const Tile& tile, int thread, int) const {
      if (RowScales::kAlongK && thread < 2) asm volatile("prefetch.global.L1 [%0];" ::"l"(p.first_scale(tile, thread)));
    }

    DEVICE void load(int k, u32 stage, Barrier landed) const {
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        of(half).load<READ_ONCE>(k, stage + TileX::kBytes + half * TileWeight::kBytes, landed);
    }
  };

  struct LastScales {
    RowScales halves[kHalves];

    DEVICE const RowScales& of_rows(int half, int) const { return halves[half]; }
  };

  struct Consumer {
    const Params& p;
    const Shape shape;
    int warp;

    DEVICE Consumer(const Params& p, const Shape& shape, const Tile&, int warp) : p(p), shape(shape), warp(warp) {}

    DEVICE void start(const Tile&) const {}

    template <int Count>
    DEVICE LastScales multiply(float (&sums)[kStrips][Count], const Tile& tile, Ring& ring, const u8* shared) const {
      LastScales scales;
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        scales.halves[i / kOutStrips] = i / kOutStrips ? p.up_scales : p.scales;
        scales.halves[i / kOutStrips].template prefetch<16>(tile.strip(shape, warp, i % kOutStrips));
      }
      if constexpr (UNSWAPS && 2 * Count == TILE_COLS) sum_unswapped(sums, tile, ring, shared);
      else if constexpr (PROMOTED) sum_and_promote(sums, scales, tile, ring, shared);
      else sum_in_place(sums, tile, ring, shared);
      return scales;
    }

   private:
    template <bool Add, class Sums> DEVICE void issue(Sums& sums, u32 x, int strip, int term) const {
      u32 weight = x + TileX::kBytes + strip / kOutStrips * TileWeight::kBytes;
      u64 rows = TileWeight::descriptor(weight, (warp / 4 * kOutStrips + strip % kOutStrips) * 64, term);
      wgmma<Add, !K_MAJOR, false>(sums, rows, TileX::descriptor(x, 0, term));
    }

    // Those of a thread's columns.
    template <int Count> struct ColScales {
      float values[ceil_div(Count, 8) * 4];

      DEVICE void load(const u8* stage, int term) {
        auto* own = reinterpret_cast<const float4*>(stage + scale_at(term / 128, 0)) + lane_index() % 4;
#pragma unroll
        for (int i = 0; i < Count / 2; i += 4) {
          float4 four = sizeof(ELEMENT) == 1 ? own[i] : float4{1.f, 1.f, 1.f, 1.f};
          values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
        }
        if (sizeof(ELEMENT) == 1) pin(values), __syncwarp();  // so the stage may be released
      }
      DEVICE float of_sum(int i) const { return values[i / 4 * 2 + i % 2]; }
    };

    template <int Count>
    DEVICE void sum_in_place(float (&sums)[kStrips][Count], const Tile& tile, Ring& ring, const u8* shared) const {
      if (FILLS && tile.k_end == 0) return;
      const u32 stages = operand_address(shared);
      SUM exact[kStrips][Count] = {};
      sum_stages(exact, tile, ring, [&] {
#pragma unroll
        for (int i = 0; i < TILE_K / kTerms * kStrips; ++i)
          issue<true>(exact[i % kStrips], stages + ring.stage * kStageBytes, i % kStrips, i / kStrips * kTerms);
      });
      ColScales<Count> cols;
      cols.load(shared + ring.previous() * kStageBytes, 0);
      ring.release(ring.previous());
#pragma unroll
      for (int i = 0; i < kStrips * Count; ++i)
        sums[i / Count][i % Count] = float(exact[i / Count][i % Count]) * cols.of_sum(i % Count);
    }

    // The tensor cores sum 128 terms of one strip at a time. While a warpgroup scales those, they work for another.
    template <class Sums>
    DEVICE void sum_and_promote(Sums& sums, const LastScales& scales, const Tile& tile, Ring& ring, const u8* shared) const {
      constexpr int kCount = sizeof(sums[0]) / 4, kLapTerms = RowScales::kAlongK ? 512 : TILE_K;
      const int last_k_block = u32(shape.k - 1) / 128;
      const u32 stages = operand_address(shared);
      Strip corner = tile.strip(shape, warp, 0);
      ScaleFeed<Scaling::SCALING, false, kOutStrips> feeds[kHalves];
#pragma unroll
      for (int half = 0; half < kHalves; ++half) feeds[half].aim(scales.halves[half], corner), feeds[half].load(0, last_k_block);
#pragma unroll 1
      for (int lap = 0; lap < tile.k_end; lap += kLapTerms) {
#pragma unroll
        for (int step = 0; step < kLapTerms / 128; ++step) {
          int term = step * 128 % TILE_K;
          if (term == 0 && lap + step * 128 >= tile.k_end) break;
          if (term == 0) ring.wait_until_full();
          const u8* stage = shared + ring.stage * kStageBytes;
          const u32 x = stages + ring.stage * kStageBytes;
          ColScales<kCount> cols;
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            SUM part[kCount];
            wgmma_fence();
            issue<false>(part, x, strip, term);
#pragma unroll
            for (int later = kTerms; later < 128; later += kTerms) issue<true>(part, x, strip, term + later);
            wgmma_commit();
            auto& feed = feeds[strip / kOutStrips];
            if (strip % kOutStrips == 0) feed.advance(step, u32(lap) / 128, last_k_block);  // while the products run
            if (strip == 0) cols.load(stage, term);
            wgmma_wait<0>();
            pin(part);
            if (term + 128 == TILE_K && strip == kStrips - 1) ring.release(ring.stage), ring.advance();
#pragma unroll
            for (int i = 0; i < kCount; ++i)
              sums[strip][i] += float(part[i]) * (feed.factor(strip % kOutStrips, i / 2 % 2) * cols.of_sum(i));
            pin(sums[strip]);
          }
        }
      }
    }

    template <class Sums> DEVICE void sum_unswapped(Sums& sums, const Tile& tile, Ring& ring, const u8* shared) const {
      const float* of_weight[2] = {p.first_scale(tile, 0), p.first_scale(tile, 1)};
      float next[2] = {*of_weight[0], *of_weight[1]};
      const int step = p.scales.matrices.col_stride, of_x = scale_at(0, 16 * warp + lane_index() / 4);
      const u32 stages = operand_address(shared);
#pragma unroll 1
      for (int left = tile.k_end; left > 0; left -= 128, ring.advance()) {
        const u8* stage = shared + ring.stage * kStageBytes;
        u32 x = stages + ring.stage * kStageBytes;
        ring.wait_until_full();
        float upper = *reinterpret_cast<const float*>(stage + of_x);
        float lower = *reinterpret_cast<const float*>(stage + of_x + scale_at(0, 8) - scale_at(0, 0));
#pragma unroll
        for (int strip = 0; strip < 2; ++strip) {
          SUM part[64];
          wgmma_fence();
#pragma unroll
          for (int term = 0; term < 128; term += kTerms) {
            u64 rows = TileX::descriptor(x, warp / 4 * 64, term);
            u64 cols = TileWeight::descriptor(x + TileX::kBytes, 128 * strip, term);
            if (term == 0) wgmma<false, false, false>(part, rows, cols);
            else wgmma<true, false, false>(part, rows, cols);
          }
          wgmma_commit();
          float factors[2] = {upper * next[strip], lower * next[strip]};
          pin(factors);
          if (left > 128) next[strip] = *(of_weight[strip] += step);
          wgmma_wait<0>();
          pin(part);
          if (strip == 1) ring.release(ring.stage);
#pragma unroll
          for (int i = 0; i < 64; ++i) sums[strip][i] += float(part[i]) * factors[i / 2 % 2];
          pin(sums[strip]);
        }
      }
    }
  };
};
