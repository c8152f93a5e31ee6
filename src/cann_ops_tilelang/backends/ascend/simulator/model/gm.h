// Checked access to global memory, which is the tensors' own storage.
#pragma once

#include "core.h"

namespace ascend_sim {

void place_tensors(std::span<const Region> tensors);

// Counts the bytes. Faults unless they lie in one tensor and are ordered after the last write to them.
void check_gm(Access access, pipe_t pipe, const void* address, size_t bytes);

// Faults if a core read bytes that another wrote with no barrier between. It runs after the last core.
void check_gm_reads();

}  // namespace ascend_sim
