// The state that all cores share, and faults.
#pragma once

#include <span>
#include <string>

#include "ascend_sim/core_api.h"
#include "driver.h"

namespace ascend_sim {

using simulator::Region, simulator::Request;

struct Outcome : simulator::Verdict {
  int64_t gm_read_bytes, gm_written_bytes, copies, vector_instructions, simt_threads;
};

extern Outcome* outcome;

// Ends the launch. `kind` is that of SimulatorFault, and `buffer` may be empty.
[[noreturn, gnu::format(printf, 3, 4)]] void fail(const char* kind, const std::string& buffer, const char* format, ...);

// Runs other cores until `ready()`. Returns false if that never happens.
[[nodiscard]] bool wait_for_cores(const std::function<bool()>& ready);

// The two kinds of task need their stacks freed even after a fault, so the launch owns both.
simulator::TaskGroup& thread_group();

}  // namespace ascend_sim
