// Quantizes or dequantizes rows, or groups along rows. groups.py explains the design and defines the macros.
#include "codes.cuh"

constexpr int kTeams = THREADS / TEAM;

// The group that this thread's team works on.
struct Group {
  u32 row, index;
  int first, length;  // of its columns; `length` is 0 past the last group

  DEVICE Group(u32 rows, int k, int width, u32 groups_per_row) {
    u32 group = blockIdx.x * kTeams + threadIdx.x / TEAM;
    row = group / groups_per_row, index = group % groups_per_row;
    first = index * width;
    length = row < rows ? min(width, k - first) : 0;
  }

  DEVICE int place(int load) const { return (load * TEAM + threadIdx.x % TEAM) * kEach; }

  template <class T> DEVICE Eight<T>& at(const Matrices<T>& matrix, int load) const {
    return *reinterpret_cast<Eight<T>*>(matrix.at(0, 0, row, 0) + first + place(load));
  }
};

#if QUANTIZE
extern "C" __global__ void __launch_bounds__(THREADS)
convert_groups(const Matrices<WIDE> x, const Matrices<CODE> out, const Matrices<SCALE> scales,
               const Matrices<float> given, u32 rows, int k, int width, u32 groups_per_row, float floor) {
  Group group(rows, k, width, groups_per_row);
#if EARLY  // the next grid does not count on this one's wait, and has weights to fetch meanwhile
  let_next_grid_start();
#endif
  follow_previous_grid();
  Loaded loaded = {};
#pragma unroll
  for (int load = 0; load < LOADS; ++load)
    if (group.place(load) < group.length) loaded[load] = group.at(x, load);

  u32 largest = team_max<TEAM>(largest_up_to(~0u, loaded));
  bool lost = largest >= kInfinityBits;
  // Rare, so looked for once more; by all who share a barrier or a shuffle.
  if (TEAM > 32 ? lost : __any_sync(~0u, lost)) largest = team_max<TEAM>(largest_up_to(kInfinityBits - 1, loaded));
  if (group.length == 0) return;

  Scale scale(largest, lost, given.at(0, 0, group.row, group.index), floor);
  if (threadIdx.x % TEAM == 0) *scales.at(0, 0, group.row, group.index) = scale.published();
  scale.encode(loaded, [&](int load, uint2 codes) {
    if (group.place(load) < group.length) reinterpret_cast<uint2&>(group.at(out, load)) = codes;
  });
}
#else
extern "C" __global__ void __launch_bounds__(THREADS)
convert_groups(const Matrices<CODE> x, const Matrices<WIDE> out, const Matrices<SCALE> scales,
               const Matrices<float>, u32 rows, int k, int width, u32 groups_per_row, float) {
  Group group(rows, k, width, groups_per_row);
  follow_previous_grid();
  if (group.length == 0) return;
  float scale = to_float(*scales.at(0, 0, group.row, group.index));
  Eight<CODE> loaded[LOADS];
#pragma unroll
  for (int load = 0; load < LOADS; ++load)
    if (group.place(load) < group.length) loaded[load] = group.at(x, load);
#pragma unroll
  for (int load = 0; load < LOADS; ++load) {
    Eight<WIDE> wide;
#pragma unroll
    for (int i = 0; i < kEach; ++i) wide.values[i] = from_float<WIDE>(to_float(loaded[load].values[i]) * scale);
    if (group.place(load) < group.length) group.at(out, load) = wide;
  }
}
#endif
