// The state that the parts of the model share, and faults.
#pragma once

#include <span>
#include <string>

#include "cuda_sim/threads.h"
#include "driver.h"

namespace cuda_sim {

inline constexpr int kWarp = 32, kWarpgroup = 128;
inline constexpr int kMostThreads = 1024;

struct Outcome : simulator::Verdict {
  int64_t global_read_bytes, global_written_bytes, global_accesses, matrix_instructions;
};

extern Outcome* outcome;

// Ends the launch. `kind` is that of SimulatorFault, and `buffer` may be empty.
[[noreturn, gnu::format(printf, 3, 4)]] void fail(const char* kind, const char* buffer, const char* format, ...);

// Each unit forgets the last block.
void reset_barriers();
void reset_copies();
void reset_mbarriers();
void reset_threads();
void reset_tma();
void reset_warpgroups();
void reset_warps();

// grid.cc
extern int64_t block_number;
void run_grid(const simulator::Request& request);
void release_grid();

// threads.cc
extern int thread_count;
void run_threads(simulator::TaskGroup& group, bool backwards, const std::function<void()>& body);

// Lets other threads run until `ready()`. Returns false if none can make it true.
[[nodiscard]] bool wait_until(const std::function<bool()>& ready);

// The same among the tasks of another group: the blocks.
[[nodiscard]] bool wait_in(simulator::TaskGroup& group, const std::function<bool()>& ready);

// Whether a thread waits for something that is not yet true.
bool is_blocked(int thread);

}  // namespace cuda_sim
