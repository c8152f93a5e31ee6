// Runs the blocks of a launch, one after another.
#include "launch.h"

#include <cstring>

namespace cuda_sim {

Index threadIdx, blockIdx, blockDim, gridDim;
int source_line;
Outcome* outcome;
Clock clock;

namespace {

constexpr size_t kThreadStackBytes = 120 << 10;  // below the size at which malloc maps memory

simulator::Driver* driver;
const simulator::Request* request;
int64_t block_number;

void run_blocks(simulator::TaskGroup& threads) {
  const int64_t *grid = request->grid, *extent = request->threads;
  gridDim = {uint(grid[0]), uint(grid[1]), uint(grid[2])};
  blockDim = {uint(extent[0]), uint(extent[1]), uint(extent[2])};
  clock = {};
  place_memory(*request);
  for (block_number = 0; block_number < grid[0] * grid[1] * grid[2]; ++block_number) {
    const int64_t plane = block_number / grid[0];
    blockIdx = {uint(block_number % grid[0]), uint(plane % grid[1]), uint(plane / grid[1])};
    clock.block_start = clock.barrier = ++clock.now;
    poison_shared_memory();
    forget_copies();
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

void assertion_failed(const char* message) { fail("assertion", "", "%s", message); }

SIMULATOR_EXPORT void cuda_sim_launch(const simulator::Request* launch, Outcome* result) {
  simulator::TaskGroup threads(kThreadStackBytes);
  simulator::Driver own_driver([&] { run_blocks(threads); });
  driver = &own_driver;
  request = launch;
  outcome = result;
  own_driver.run([](int) { fail("undefined", "", "integer division by zero in thread %d", thread_number()); });
  release_memory();
}

}  // namespace cuda_sim
