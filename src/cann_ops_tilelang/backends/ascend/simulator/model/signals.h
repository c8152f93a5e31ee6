// Flags between cores: inside an AI core, and as barriers of the whole grid.
#pragma once

#include "core.h"

namespace ascend_sim {

void reset_barriers();

// Tells whether a clock is, through a barrier, after what a pipe of any block did at `time`.
bool is_after_barrier(const Clock& clock, int block, Agent agent, Time time);

// Faults if one of the block's cores sent a flag that no core awaited.
void finish_signals();

}  // namespace ascend_sim
