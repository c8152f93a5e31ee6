// Checked access to global memory, which is the tensors' own storage.
#pragma once

#include "core.h"

namespace ascend_sim {

inline constexpr int64_t kMaxGmStride = (int64_t{1} << 40) - 1;

void place_tensors(std::span<const Region> tensors);

// Returns null if the launch has no tensors.
const Region* nearest_tensor(uint64_t address);

// Counts the bytes. Faults unless they lie in one tensor and are ordered after the last write to them.
void check_gm(Access access, pipe_t pipe, const void* address, size_t bytes);

// Checks and writes for a copy, or updates if the core is in an atomic mode.
void store_to_gm(pipe_t pipe, uint8_t* dst, const uint8_t* src, size_t bytes);

// Faults if a core read bytes that another wrote with no barrier between. It runs after the last core.
void check_gm_reads();

}  // namespace ascend_sim
