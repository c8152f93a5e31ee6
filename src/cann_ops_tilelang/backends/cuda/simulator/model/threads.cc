// The threads of a block. Each runs until it ends or has to wait for others.
#include <algorithm>
#include <tuple>

#include "warps.h"

namespace cuda_sim {

int thread_count;

namespace {

const std::function<bool()>* awaited[kMostThreads];

simulator::TaskGroup* tasks;
int running;
const void* stack_top;

void become(int thread) {
  running = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
  has_busy_registers = false;
}

}  // namespace

void reset_threads() { std::fill_n(awaited, thread_count, nullptr); }

void run_threads(simulator::TaskGroup& group, bool backwards, const std::function<void()>& body) {
  tasks = &group;
  group.run(thread_count, [&](int turn) {
    become(backwards ? thread_count - 1 - turn : turn);
    stack_top = __builtin_frame_address(0);
    body();
    leave_warp();
  });
}

int thread_number() { return running; }

bool is_local(const void* address) { return address > __builtin_frame_address(0) && address < stack_top; }

bool wait_in(simulator::TaskGroup& group, const std::function<bool()>& ready) {
  const auto waiting = std::tuple(tasks, running, threadIdx, stack_top, source_line, has_busy_registers);
  awaited[running] = &ready;
  const bool passed = group.wait_until(ready);
  std::tie(tasks, running, threadIdx, stack_top, source_line, has_busy_registers) = waiting;
  awaited[running] = nullptr;
  return passed;
}

bool wait_until(const std::function<bool()>& ready) { return wait_in(*tasks, ready); }

bool is_blocked(int thread) { return awaited[thread] && !(*awaited[thread])(); }

}  // namespace cuda_sim
