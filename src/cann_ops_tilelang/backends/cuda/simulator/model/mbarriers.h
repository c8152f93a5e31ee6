// Barriers in shared memory, as the other units see them.
#pragma once

#include "launch.h"

namespace cuda_sim {

// The actor of the copies that complete on a barrier.
int actor_of(const void* mbarrier);

// Returns what brings the running block's mbarriers back, once other blocks have run.
std::function<void()> set_mbarriers_aside();

// Counts bytes as arrived.
void complete_bytes(const void* mbarrier, size_t bytes);

}  // namespace cuda_sim
