// A launch as program.py describes it, the state that all cores share, and faults.
#pragma once

#include <span>
#include <string>

#include "ascend_sim/core_api.h"
#include "tasks.h"

namespace ascend_sim {

// A tensor in GM, or a buffer in UB.
struct Region {
  const char* name;
  uint64_t begin, size, version_size;

  uint64_t end() const { return begin + size; }
};

struct Request {
  void (*entry)(const Argument*);
  const Argument* arguments;
  const Region *tensors, *buffers;
  uint8_t* ub_dump;
  int64_t tensor_count, buffer_count, ub_bytes, cores;
};

struct Outcome {
  int64_t gm_read_bytes, gm_written_bytes, copies, vector_instructions, simt_threads;
  int64_t core, line, dumped_bytes;
  const char* fault;
  char buffer[256], detail[1024];
};

extern Outcome* outcome;

// Ends the launch. `kind` is that of SimulatorFault, and `buffer` may be empty.
[[noreturn, gnu::format(printf, 3, 4)]] void fail(const char* kind, const std::string& buffer, const char* format, ...);

// Runs other cores until `ready()`. Returns false if that never happens.
[[nodiscard]] bool wait_for_cores(const std::function<bool()>& ready);

// The two kinds of task need their stacks freed even after a fault, so the launch owns both.
simulator::TaskGroup& thread_group();

}  // namespace ascend_sim
