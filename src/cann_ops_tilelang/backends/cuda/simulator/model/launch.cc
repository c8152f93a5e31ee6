// A launch's way in and out.
#include "launch.h"

#include <cstring>

#include "memory.h"

namespace cuda_sim {

int source_line;
Outcome* outcome;

namespace {

simulator::Driver* driver;
const simulator::Request* request;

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
  const bool has_words = length && *message != '\n';  // TileLang adds a line with the place
  fail("assertion", "", "thread %d: %s%.*s", thread_number(), has_words ? "" : "a device assertion failed", length,
       message);
}

SIMULATOR_EXPORT void cuda_sim_launch(const simulator::Request* launch, Outcome* result) {
  simulator::Driver own_driver([launch] {
    place_memory(*launch);
    run_grid(*launch);
  });
  driver = &own_driver;
  request = launch;
  outcome = result;
  own_driver.run([](int) { fail("undefined", "", "integer division by zero in thread %d", thread_number()); });
  release_grid();
  release_memory();
  std::fflush(stdout);
}

}  // namespace cuda_sim
