// Runs the blocks of a launch, one after another.
#include "launch.h"

#include <cstring>

#include "memory.h"
#include "ordering.h"

namespace cuda_sim {

Index threadIdx, blockIdx, blockDim, gridDim;
int source_line;
Outcome* outcome;

namespace {

constexpr size_t kThreadStackBytes = 120 << 10;  // below the size at which malloc maps memory
constexpr int kMostPolls = 1 << 20;

simulator::Driver* driver;
const simulator::Request* request;
int64_t block_number;

void run_blocks(simulator::TaskGroup& threads) {
  const int64_t *grid = request->grid, *extent = request->threads;
  gridDim = {uint(grid[0]), uint(grid[1]), uint(grid[2])};
  blockDim = {uint(extent[0]), uint(extent[1]), uint(extent[2])};
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  clock = {};
  place_memory(*request);
  for (block_number = 0; block_number < grid[0] * grid[1] * grid[2]; ++block_number) {
    const int64_t plane = block_number / grid[0];
    blockIdx = {uint(block_number % grid[0]), uint(plane % grid[1]), uint(plane / grid[1])};
    start_block();
    poison_shared_memory();
    for (auto reset : {reset_barriers, reset_copies, reset_mbarriers, reset_tma, reset_warpgroups}) reset();
    run_threads(threads, block_number % 2, [] { request->entry(request->arguments); });
  }
}

}  // namespace

void fail(const char* kind, const char* buffer, const char* format, ...) {
  outcome->core = block_number;
  outcome->line = source_line;
  outcome->dumped_bytes = request->memory_bytes;
  std::memcpy(request->dump, dynamic_shared(), request->memory_bytes);
  va_list values;
  va_start(values, format);
  outcome->record(kind, buffer, format, values);
  va_end(values);
  driver->abandon();
}

void assertion_failed(const char* message) {
  int length = std::strlen(message);
  while (length && message[length - 1] == '\n') --length;
  fail("assertion", "", "thread %d: %.*s", thread_number(), length, message);
}

// Threads take turns only where they wait, and blocks not at all, so nobody could end such a loop.
void note_poll(const void* address) {
  static std::tuple<const void*, int, int64_t> last;
  static int repeats;
  const auto poll = std::tuple(address, thread_number(), block_number);
  repeats = std::exchange(last, poll) == poll ? repeats + 1 : 0;
  if (repeats > kMostPolls) {
    last = {};
    fail("unmodelled", buffer_of(address).name, "thread %d spins on an atomic load, which is not modelled",
         thread_number());
  }
}

SIMULATOR_EXPORT void cuda_sim_launch(const simulator::Request* launch, Outcome* result) {
  simulator::TaskGroup threads(kThreadStackBytes);
  simulator::Driver own_driver([&] { run_blocks(threads); });
  driver = &own_driver;
  request = launch;
  outcome = result;
  own_driver.run([](int) { fail("undefined", "", "integer division by zero in thread %d", thread_number()); });
  release_memory();
  std::fflush(stdout);
}

}  // namespace cuda_sim
