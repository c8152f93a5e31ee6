// Runs the cores of a launch, one after another unless they wait for each other.
#include "launch.h"

#include <algorithm>
#include <cstring>

#include "core.h"
#include "gm.h"
#include "ub.h"

namespace ascend_sim {

int source_line;
int64_t block_idx;
Outcome* outcome;
Core* core;

namespace {

// Unoptimised code keeps every register of an unrolled vector function on the stack.
constexpr size_t kCoreStackBytes = 64 << 20;
constexpr size_t kThreadStackBytes = 256 << 10;

class Launch {
 public:
  explicit Launch(const Request& request) : request_(request) {}

  void run() {
    driver_.run([](int) { fail("undefined", "", "integer division by zero"); });
  }

  // Returns from `run`, whichever core or thread is running.
  [[noreturn]] void abandon() {
    if (core) {
      outcome->dumped_bytes = request_.memory_bytes;
      std::memcpy(request_.dump, core->ub, request_.memory_bytes);
    }
    driver_.abandon();
  }

  simulator::TaskGroup cores{kCoreStackBytes}, threads{kThreadStackBytes};

 private:
  void run_cores() {
    place_buffers({request_.buffers, size_t(request_.buffer_count)});
    place_tensors({request_.tensors, size_t(request_.tensor_count)});
    reset_core_barriers(request_.grid[0]);
    cores.run(request_.grid[0], [this](int index) { run_core(index); });
    check_gm_reads();
  }

  void run_core(int index) {
    if (idle_.empty()) idle_.push_back(states_.emplace_back(std::make_unique<Core>()).get());
    core = idle_.back();
    idle_.pop_back();
    block_idx = index;
    // Only buffers can be written, so poison beyond them lasts from one core to the next.
    std::memset(core->ub, kPoison, core->now ? round_up_to_block(request_.memory_bytes) : sizeof core->ub);
    start_core();
    request_.entry(request_.arguments);
    finish_core();
    idle_.push_back(core);
    core = nullptr;
  }

  const Request& request_;
  std::vector<std::unique_ptr<Core>> states_;
  std::vector<Core*> idle_;
  simulator::Driver driver_{[this] { run_cores(); }};
};

Launch* launch;

}  // namespace

void fail(const char* kind, const std::string& buffer, const char* format, ...) {
  outcome->core = block_idx;
  outcome->line = source_line;
  va_list values;
  va_start(values, format);
  outcome->record(kind, buffer.c_str(), format, values);
  va_end(values);
  launch->abandon();
}

void assertion_failed(const char* message) { fail("assertion", "", "%s", message); }

void unmodelled(const char* what) { fail("unmodelled", "", "%s is not modelled", what); }

uint8_t* ub_base() { return core->ub; }

bool wait_for_cores(const std::function<bool()>& ready) {
  const auto waiting = std::tuple(core, block_idx, source_line);
  const bool passed = launch->cores.wait_until(ready);
  std::tie(core, block_idx, source_line) = waiting;
  return passed;
}

simulator::TaskGroup& thread_group() { return launch->threads; }

SIMULATOR_EXPORT void ascend_sim_launch(const Request* request, Outcome* result) {
  Launch state(*request);
  launch = &state;
  outcome = result;
  core = nullptr;
  state.run();
}

}  // namespace ascend_sim
