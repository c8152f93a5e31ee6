// The state that the parts of the model share, and faults.
#pragma once

#include <span>

#include "cuda_sim/cooperation.h"
#include "driver.h"

namespace cuda_sim {

inline constexpr int kWarp = 32;
inline constexpr int kMostThreads = 1024;

struct Outcome : simulator::Verdict {
  int64_t global_read_bytes, global_written_bytes, global_accesses;
};

extern Outcome* outcome;

// Ends the launch. `kind` is that of SimulatorFault, and `buffer` may be empty.
[[noreturn, gnu::format(printf, 3, 4)]] void fail(const char* kind, const char* buffer, const char* format, ...);

// Each of these events takes the next time. An access is ordered before all that follows a later one.
struct Clock {
  uint32_t now, block_start, barrier, warp_barriers[kMostThreads / kWarp];
};

extern Clock clock;

// copies.cc
void forget_copies();

// memory.cc
void place_memory(const simulator::Request& request);
void poison_shared_memory();
void release_memory();

// threads.cc
void run_threads(simulator::TaskGroup& group, bool backwards, const std::function<void()>& body);

}  // namespace cuda_sim
