// Writes accumulators to global memory, by way of shared memory so that whole lines leave together.
//
// Each warp has its own ring of `Slots` chunks, each 16 rows by `Cols`, so no warp waits for another.
// With TMA the chunks drain while the next tile's main loop runs. Otherwise the warp itself copies them out.
#pragma once
#include "addends.cuh"
#include "tma.cuh"

// `Transposed`: the output is contiguous along the rows of the accumulator, not its columns.
// `Aligned`: its lines start and end on 16 bytes.
template <class T, int Cols, int Slots, bool Transposed, bool Aligned> struct StripWriter {
  static constexpr bool kByTma = Aligned && kArch == 90;
  static constexpr int kLine = Transposed ? 16 : Cols;
  static constexpr int kLineBytes = kLine * sizeof(T);
  static constexpr int kChunkBytes = 16 * Cols * sizeof(T);
  static constexpr int kWarpBytes = Slots * kChunkBytes;

  const TensorMap& map;
  const Matrices<T>& out;
  u32 ring;
  u32 slot = 0;

  DEVICE void write(const float* sums, const Strip& strip) {
    u32 chunk = ring + slot * kChunkBytes;
    slot = slot + 1 == Slots ? 0 : slot + 1;
    if (kByTma && lane_index() == 0) wait_for_stores<Slots - 1>();
    __syncwarp();
    stage(sums, chunk);
    if constexpr (kByTma) fence_async_proxy();
    __syncwarp();
    if constexpr (!kByTma && Aligned && kLineBytes >= 16) copy_vectors(chunk, strip);
    else if constexpr (!kByTma) copy_out(chunk, strip);
    else if (lane_index() == 0)
      map.store({Transposed ? strip.row : strip.col, Transposed ? strip.col : strip.row, strip.inner, strip.outer}, chunk);
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() const {
    if (kByTma && lane_index() == 0) wait_for_stores<0>();
  }

 private:
  static DEVICE u32 offset(int row, int col) {
    return swizzled<kLineBytes>((Transposed ? col * kLine + row : row * kLine + col) * sizeof(T));
  }

  static DEVICE void stage(const float* sums, u32 chunk) {
    int lane = lane_index();
#pragma unroll
    for (int col = 0; col < Cols; col += 8) {
      const float* four = sums + col / 2;
      if constexpr (sizeof(T) == 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32 target = chunk + offset(lane / 4 + i / 2 * 8, col + lane % 4 * 2 + i % 2);
          asm volatile("st.shared.f32 [%0], %1;" ::"r"(target), "f"(four[i]) : "memory");
        }
      } else if constexpr (sizeof(T) == 1) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32 target = chunk + offset(lane / 4 + i / 2 * 8, col + lane % 4 * 2 + i % 2);
          u32 pair = pack<T>(four[i & 2], four[i | 1]);
          if (Transposed) asm volatile("st.shared.u8 [%0], %1;" ::"r"(target), "r"(pair >> i % 2 * 8) : "memory");
          else if (i % 2 == 0) asm volatile("st.shared.u16 [%0], %1;" ::"r"(target), "h"(u16(pair)) : "memory");
        }
      } else {
        // Two 8x8 blocks; each of the first 16 lanes names one 16-byte line of them.
        u32 pairs[] = {pack<T>(four[0], four[1]), pack<T>(four[2], four[3])};
        store_matrices<Transposed>(chunk + (Transposed ? offset(lane & 8, col + lane % 8) : offset(lane % 16, col)), pairs);
      }
    }
  }

  DEVICE void copy_vectors(u32 chunk, const Strip& strip) const {
#pragma unroll
    for (int first = 0; first < kChunkBytes; first += 512) {
      int byte = first + 16 * lane_index(), line = byte / kLineBytes, place = byte % kLineBytes / sizeof(T);
      int row = strip.row + (Transposed ? place : line), col = strip.col + (Transposed ? line : place);
      if (byte < kChunkBytes && row < strip.rows && col < strip.cols)
        write_vector(out.at(strip.outer, strip.inner, row, col), read_vector(chunk + swizzled<kLineBytes>(byte)));
    }
  }

  // Lanes run along the output's contiguous axis. A lane keeps its place in the line and steps down
  // the lines, so that each element costs one load, one add and one store.
  DEVICE void copy_out(u32 chunk, const Strip& strip) const {
    constexpr int kLanes = kLine < 32 ? kLine : 32, kStep = 32 / kLanes, kLines = 16 * Cols / kLine;
    const T* staged = static_cast<const T*>(__cvta_shared_to_generic(chunk));
    int first_line = lane_index() / kLanes;
    int lines = (Transposed ? strip.cols - strip.col : strip.rows - strip.row) - first_line;
    int length = Transposed ? strip.rows - strip.row : strip.cols - strip.col;
    i64 step = kStep * (Transposed ? out.col_stride : out.row_stride);
#pragma unroll
    for (int start = 0; start < kLine; start += kLanes) {
      int place = start + lane_index() % kLanes;
      int row = Transposed ? place : first_line, col = Transposed ? first_line : place;
      T* target = out.at(strip.outer, strip.inner, strip.row + row, strip.col + col);
      T values[kLines / kStep];
#pragma unroll
      for (int line = 0; line < kLines; line += kStep)
        values[line / kStep] = staged[(Transposed ? offset(row, col + line) : offset(row + line, col)) / sizeof(T)];
#pragma unroll
      for (int line = 0; line < kLines; line += kStep, target += step)
        if (place < length && line < lines) *target = values[line / kStep];
    }
  }
};
