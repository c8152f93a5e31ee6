// Warps, as the other units see them.
#pragma once

#include "launch.h"

namespace cuda_sim {

// The running thread ends, so its warp no longer waits for it.
void leave_warp();

// The lanes in `mask` that have not ended meet at an instruction, each with its `part` in it. One gets the parts by
// lane, and does the work of all before any goes on. The others get null.
void* const* meet_in_warp(const char* instruction, uint mask, void* part);

// Those that were at the running thread's last meeting.
uint lanes_met();

// The same for four whole warps.
void* const* meet_in_warpgroup(const char* instruction, void* part);

}  // namespace cuda_sim
