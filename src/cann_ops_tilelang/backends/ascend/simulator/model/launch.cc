// Runs the blocks of a launch and the cores of each, one after another unless they wait for each other.
#include "launch.h"

#include "gm.h"
#include "signals.h"

namespace ascend_sim {

int source_line;
int running_thread;
int64_t block_idx;
Grid grid;
Outcome* outcome;
Time now;
AiCore* ai_core;
Core* core;

namespace {

constexpr size_t kSmallStackBytes = 256 << 10;

class Launch {
 public:
  explicit Launch(const Request& request) : request_(request) {}

  void run() {
    driver_.run([](int) { fail("undefined", "", "integer division by zero"); });
  }

  // Returns from `run`, whichever core or thread is running.
  [[noreturn]] void abandon() {
    if (ai_core) {
      outcome->dumped_bytes = request_.memory_bytes;
      Memory* ub = &ai_core->ub[core && core->unit == kSecondVector];
      for (Memory* memory : {ub, &ai_core->l1, &ai_core->l0[0], &ai_core->l0[1], &ai_core->l0c, &ai_core->ss}) {
        memory->dump(request_.dump, request_.memory_bytes);
      }
    }
    driver_.abandon();
  }

  simulator::TaskGroup blocks{kSmallStackBytes}, threads{kSmallStackBytes};

 private:
  void run_blocks() {
    place_buffers({request_.buffers, size_t(request_.buffer_count)});
    place_tensors({request_.tensors, size_t(request_.tensor_count)});
    reset_barriers();
    blocks.run(grid.blocks, [this](int index) { run_block(index); });
    check_gm_reads();
  }

  void run_block(int index) {
    if (idle_.empty()) idle_.push_back(states_.emplace_back(std::make_unique<AiCore>()).get());
    AiCore* const own = ai_core = idle_.back();
    idle_.pop_back();
    start_block();
    own->tasks.run(grid.vector_cores + grid.cubes, [&](int number) {
      ai_core = own;
      block_idx = index;
      core = &own->cores[number < grid.vector_cores ? number : kCube];
      request_.entry(request_.arguments);
      finish_core();
    });
    core = nullptr;
    finish_signals();
    idle_.push_back(own);
    ai_core = nullptr;
  }

  void start_block() {
    ai_core->started = ++now;
    for (int unit = 0; unit < grid.vector_cores; ++unit) {
      start_core(Unit(unit));
      ai_core->ub[unit].poison();
    }
    if (!grid.cubes) return;
    start_core(kCube);
    ai_core->unit_flags.clear();
    for (Memory* memory : {&ai_core->l1, &ai_core->l0c, &ai_core->ss}) memory->poison();
    for (Memory& memory : ai_core->l0) memory.poison();
    for (Memory& memory : ai_core->scales) memory.poison();
  }

  const Request& request_;
  std::vector<std::unique_ptr<AiCore>> states_;
  std::vector<AiCore*> idle_;
  simulator::Driver driver_{[this] { run_blocks(); }};
};

Launch* launch;

// Says which part of the block was running.
std::string running_part() {
  std::string part = core && grid.is_mixed() ? kUnitNames[core->unit] : "";
  if (running_thread >= 0) part = "thread " + std::to_string(running_thread) + (part.empty() ? "" : " of ") + part;
  return part.empty() ? "" : " (on " + part + ")";
}

}  // namespace

void fail(const char* kind, const std::string& buffer, const char* format, ...) {
  outcome->core = block_idx;
  outcome->line = source_line;
  va_list values;
  va_start(values, format);
  outcome->record(kind, buffer.c_str(), (format + running_part()).c_str(), values);
  va_end(values);
  launch->abandon();
}

std::string element_of(const Region& region, ptrdiff_t offset) {
  const bool has_version = region.version_size < region.size && size_t(offset) < region.size;
  const ptrdiff_t bits = 8 * (has_version ? offset % region.version_size : offset);
  const ptrdiff_t index = bits / ptrdiff_t(region.element_bits) - (bits % ptrdiff_t(region.element_bits) < 0);
  return region.name + ("[" + std::to_string(index) + "]") +
         (has_version ? " of version " + std::to_string(offset / region.version_size) : "");
}

void assertion_failed(const char* message) { fail("assertion", "", "%s", message); }

void left_local_array(const char* name, ptrdiff_t index, size_t size) {
  fail("bounds", name, "an access at %s[%td] leaves the local array of %zu elements", name, index, size);
}

void unmodelled(const char* what) { fail("unmodelled", "", "%s is not modelled", what); }

bool is_on_cube() { return core->unit == kCube; }

int64_t asc_get_sub_block_id() { return core->unit == kSecondVector; }

bool wait_for_cores(const std::function<bool()>& ready) {
  const auto waiting = std::tuple(ai_core, core, block_idx, source_line);
  AiCore& own = *ai_core;
  core->awaits = &ready;
  const auto can_go_on = [](const Core& one) { return one.awaits && (*one.awaits)(); };
  const std::function<bool()> any_can_go_on = [&] { return std::any_of(own.cores, own.cores + kUnits, can_go_on); };
  // Other blocks run only when all the cores of this one wait.
  while (!own.tasks.wait_until(ready) && launch->blocks.wait_until(any_can_go_on)) {
  }
  std::tie(ai_core, core, block_idx, source_line) = waiting;
  core->awaits = nullptr;
  return ready();
}

simulator::TaskGroup& thread_group() { return launch->threads; }

SIMULATOR_EXPORT void ascend_sim_launch(const Request* request, Outcome* result) {
  Launch state(*request);
  launch = &state;
  outcome = result;
  grid = {int(request->grid[0]), int(request->threads[0]), int(request->threads[1])};
  now = 0;
  running_thread = -1;
  ai_core = nullptr;
  core = nullptr;
  state.run();
}

}  // namespace ascend_sim
