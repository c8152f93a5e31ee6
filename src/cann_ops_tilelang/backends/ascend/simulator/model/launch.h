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
  int64_t l0_loaded_bytes, matrix_instructions, multiply_adds;
};

// A block runs on one vector core, on the Cube, or on the Cube and both its vector cores.
struct Grid {
  int blocks, vector_cores, cubes;

  bool is_mixed() const { return vector_cores && cubes; }
};

extern Outcome* outcome;
extern Grid grid;
extern int running_thread;  // of a SIMT function, or -1

// The other pipes copy, and two copies on one pipe may overlap in time.
inline bool runs_in_order(pipe_t pipe) { return pipe == PIPE_S || pipe == PIPE_V || pipe == PIPE_M; }

// Ends the launch. `kind` is that of SimulatorFault, and `buffer` may be empty.
[[noreturn, gnu::format(printf, 3, 4)]] void fail(const char* kind, const std::string& buffer, const char* format, ...);

inline const char* verb_of(Access access) {
  return access == Access::kRead ? "reads" : access == Access::kWrite ? "writes" : "updates";
}

// Returns a text such as "x[12]" for the element `offset` bytes from the start of a tensor or a buffer.
std::string element_of(const Region& region, ptrdiff_t offset);

// Runs other cores until `ready()`. Returns false if that never happens.
[[nodiscard]] bool wait_for_cores(const std::function<bool()>& ready);

// Stacks must be freed even after a fault, so the launch owns the threads.
simulator::TaskGroup& thread_group();

}  // namespace ascend_sim
