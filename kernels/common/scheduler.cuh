// Which tile a cluster computes next.
#pragma once
#include "numbers.cuh"

// A unit of work is one cluster's tiles, for one matrix of the batch and one split of K.
struct Unit { int row, col, inner, outer, split; };

struct Schedule {
  int units, rows, cols, inner_batch, outer_batch, splits, k_tiles;
  int group;  // rows walked together, so that the units in flight form a square that L2 can hold

  DEVICE Unit operator[](u32 index) const {
    u32 per_matrix = rows * cols, per_group = group * cols;
    u32 matrix = index / per_matrix, place = index % per_matrix;
    u32 band = place / per_group, within = place % per_group;
    u32 height = min(group, rows - int(band) * group);
    u32 col = within / height, slab = matrix / inner_batch;
    // Odd bands run backwards, and so start on the columns that are still in L2.
    return {int(band * group + within % height), int(band % 2 ? cols - 1 - col : col),
            int(matrix % inner_batch), int(slab % outer_batch), int(slab / outer_batch)};
  }

  // Where one of `parts` near-equal runs of K tiles begins. A run may be empty.
  DEVICE int first_k_tile(u32 part, u32 parts) const {
    return k_tiles / parts * part + min(part, k_tiles % parts);
  }
};
