// How a thread of either shell reads 32 codes of each of its rows from a stage, and decodes its share of them.
#pragma once
#include "bytes.cuh"
#include "codes.cuh"
#include "group_feed.cuh"
#include "matrices.cuh"

constexpr int kCodesAt = TILE_COLS * TILE_K * sizeof(ELEMENT);  // a stage holds x, and then the codes
constexpr int kLineBytes = TILE_K * BITS / 8;                   // of one row's codes
constexpr int kStepTerms = 32 / sizeof(ELEMENT);                // of one product

// Where the codes of this lane's first row start within a stage. Rows that are 8 apart are swizzled alike.
DEVICE u32 first_line(int warp) {
  u32 offset = (staged_row(warp, 0) + lane_index() / 4) * kLineBytes;
  return kCodesAt + (BITS == 3 ? offset : swizzled<kLineBytes>(offset));
}

// From there to the upper or lower half of a strip.
DEVICE int lines_to(int half_strip) { return (staged_row(0, half_strip / 2) + half_strip % 2 * 8) * kLineBytes; }

// Four lanes read the same 32 codes, and each decodes its own pairs of them.
struct SharedReader {
  Pair pair{lane_index() % 4, Pairing::by_lane};
  u32 first;

  DEVICE SharedReader(int warp) : first(kept(first_line(warp))) {
    pair.selector = kept(pair.selector);
    if (kFp4 || (kTable && BITS == 4)) pair.lift = kept(pair.lift);
#pragma unroll
    for (int odd = 0; odd < (BITS < 4 ? 2 : BITS == 4); ++odd) {
      if (kInteger) pair.masks[odd] = kept(pair.masks[odd]), pair.factors[odd] = kept(pair.factors[odd]);
      if (kTable) pair.shifts[odd] = kept(pair.shifts[odd]);
    }
  }

  DEVICE void read(Codes (&codes)[2 * kStrips], const u8* stage, int term) const {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i)
      codes[i] = Codes::read(stage + lines_to(i), BITS == 3 ? first + term * BITS / 8 : first ^ term * BITS / 8);
  }

  DEVICE u32 decoded(const Codes& codes, int octet, const Group& group) const {
    return decode<kScaled, kFolded>(codes, octet, pair, group);
  }
};

// For 4-bit codes, where x's terms were INTERLEAVED to match: each lane reads one word of the four, and
// decodes all of it. That takes a quarter of the loads and of the permutes.
struct WordReader {
  u32 own_row;  // that this lane names to ldmatrix

  DEVICE WordReader(int warp)
      : own_row(kept(kCodesAt + swizzled<kLineBytes>((staged_row(warp, lane_index() / 16) + lane_index() % 16) * kLineBytes))) {}

  DEVICE void read(Codes* codes, const u8* stage, int term) const {
    int words[2 * kStrips];
    load_matrices<2 * kStrips>(words, u32(__cvta_generic_to_shared(stage)) + (own_row ^ term / 2));
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) codes[i].words[0] = words[i];
  }

  DEVICE u32 decoded(const Codes& codes, int octet, const Group& group) const {
    return decode<kScaled, kFolded>(codes, octet / 4 * 4, {octet % 4, Pairing::apart}, group);
  }
};

// For an x of 8 bits, a register holds four neighbours: a nibble of each byte of one word.
struct ByteReader {
  Nibble nibble{lane_index() % 2};
  u32 first;

  DEVICE ByteReader(int warp) : first(kept(first_line(warp) + lane_index() % 4 / 2 * 4)) {
    nibble.lift = kept(nibble.lift), nibble.drop = kept(nibble.drop);
  }

  DEVICE void read(Codes (&codes)[2 * kStrips], const u8* stage, int term) const {
#pragma unroll
    for (int i = 0; i < 4 * kStrips; ++i)
      codes[i / 2].words[i % 2] = *reinterpret_cast<const u32*>(stage + lines_to(i / 2) + (first ^ term / 2) + i % 2 * 8);
  }

  DEVICE u32 decoded(const Codes& codes, int half, const Group& group) const {
    return decode_bytes(codes.words[half % 2], nibble, group);
  }
};

// The BATCH of terms from `start` of the stage at `k`, as the tensor cores take them. `codes` are read 32 terms ahead.
template <class Reader>
DEVICE void decode_batch(int (&weights)[kStrips][BATCH / kStepTerms][4], Codes (&codes)[2 * kStrips], GroupFeed& feed,
                         const Reader& reader, const Shape& shape, const u8* stage, int k, int start) {
#pragma unroll
  for (int term = 0; term < BATCH; term += 32) {
    if ((start + term) % GroupFeed::kSpan == 0) feed.advance(shape, k, start + term);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
#pragma unroll
      for (int own = 0; own < 2 * sizeof(ELEMENT); ++own)
        weights[i / 2][term / kStepTerms + own / 2][own % 2 * 2 + i % 2] =
            reader.decoded(codes[i], (start + term) / 8 + own, feed.now[i]);
    }
    if (start + term + 32 < TILE_K) reader.read(codes, stage, start + term + 32);
  }
  feed.scale_late(weights, start);
}
