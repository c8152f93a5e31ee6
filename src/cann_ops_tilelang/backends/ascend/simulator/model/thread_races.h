// Races between the threads of one SIMT function. To all other checks, its threads are the one pipe V.
#pragma once

#include "launch.h"

namespace ascend_sim {

// Faults if another thread touched these bytes since the last barrier, unless the two may overlap.
void check_between_threads(Access access, const void* address, size_t bytes);

// A write is checked before it happens, and may repeat another thread's value. This looks at what it wrote.
void check_last_write();

// Orders all later accesses after all earlier ones.
void forget_thread_accesses();

// Returns how many collective operations the running thread's warp has completed. Each orders its threads.
int warp_round();

}  // namespace ascend_sim
