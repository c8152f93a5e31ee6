// Barriers in shared memory, as the units that copy see them.
#pragma once

#include "launch.h"

namespace cuda_sim {

// The actor of the copies that complete on a barrier.
int actor_of(const void* mbarrier);

// Counts bytes as arrived.
void complete_bytes(const void* mbarrier, size_t bytes);

}  // namespace cuda_sim
