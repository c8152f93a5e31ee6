// The order that atomics make: what comes before a release also comes before what follows an acquire that sees it.
#pragma once

#include "launch.h"

namespace cuda_sim {

// Whether a chain of releases and acquires leads from an access, of any block, to the running thread.
bool is_handed_over(int actor, uint32_t time);

void forget_releases();

}  // namespace cuda_sim
