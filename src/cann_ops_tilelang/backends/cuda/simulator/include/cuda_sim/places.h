// Where a thread and a block lie in the grid, its barrier, and the order of launches.
#pragma once

#include "cuda_sim/threads.h"

namespace cuda_sim {

// The blocks go through panels of `width` lines, across each panel first, and through every second one backwards.
// Returns the place along the panels, and the line.
inline Index place_in_panels(uint width, uint length, uint lines) {
  const uint number = blockIdx.y * gridDim.x + blockIdx.x, panel = number / (width * length);
  const uint first = panel * width, own_width = lines - first < width ? lines - first : width;
  const uint inside = number - first * length, along = inside / own_width;
  return {panel % 2 ? length - 1 - along : along, first + inside % own_width, blockIdx.z};
}

// Waits for all threads of all blocks, and orders their memory accesses.
void sync_grid();

}  // namespace cuda_sim

namespace cooperative_groups {

struct this_grid {
  void sync() const { cuda_sim::sync_grid(); }
};

}  // namespace cooperative_groups

// One kernel ends before the next starts.
inline void cudaGridDependencySynchronize() {}
inline void cudaTriggerProgrammaticLaunchCompletion() {}

namespace tl {

inline int get_lane_idx(int lanes = 32) { return cuda_sim::thread_number() % lanes; }
inline int get_warp_idx(int lanes = 32) { return cuda_sim::thread_number() / lanes; }
inline int get_warp_idx_sync(int lanes = 32) { return get_warp_idx(lanes); }
inline int get_warp_group_idx(int lanes = 32, int warps = 4) { return get_warp_idx(lanes) / warps; }

// True for one thread in each run of `kThreads`, or with 0 in the block.
template <int kThreads>
bool tl_shuffle_elect() {
  return cuda_sim::elect() && get_warp_idx() % (kThreads ? (kThreads + 31) / 32 : 32) == 0;
}

// The model has no limit on registers.
template <int kRegisters>
void warpgroup_reg_alloc() {}
template <int kRegisters>
void warpgroup_reg_dealloc() {}

template <int kWidth>
dim3 rasterization2DRow() {
  return cuda_sim::place_in_panels(kWidth, gridDim.x, gridDim.y);
}

template <int kWidth>
dim3 rasterization2DColumn() {
  const dim3 place = cuda_sim::place_in_panels(kWidth, gridDim.y, gridDim.x);
  return {place.y, place.x, place.z};
}

}  // namespace tl
