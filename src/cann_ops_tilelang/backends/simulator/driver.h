// A launch as driver.py describes it, and its way back there at a fault.
#pragma once

#include <csignal>
#include <cstdarg>
#include <cstdio>

#include "interface.h"
#include "tasks.h"

namespace simulator {

// A tensor, or a buffer on the chip.
struct Region {
  const char* name;
  uint64_t begin, size, version_size, element_bits;

  uint64_t end() const { return begin + size; }
};

struct Request {
  void (*entry)(const Argument*);
  const Argument* arguments;
  const Region *tensors, *buffers;
  uint8_t* dump;  // receives the on-chip memory at a fault
  int64_t tensor_count, buffer_count, memory_bytes;
  int64_t grid[3], threads[3];
};

// A model's outcome is this, and then its counts.
struct Verdict {
  int64_t core, line, dumped_bytes;
  const char* fault;
  char buffer[256], detail[1024];

  void record(const char* kind, const char* name, const char* format, va_list values) {
    fault = kind;
    std::snprintf(buffer, sizeof buffer, "%s", name);
    std::vsnprintf(detail, sizeof detail, format, values);
  }
};

// Runs a launch on a fiber, so that any of its tasks can end it.
class Driver {
 public:
  explicit Driver(std::function<void()> launch) : fiber_(1 << 20, std::move(launch)) {}

  // A division by zero in a kernel's index arithmetic would end the process, so it goes to `at_division_by_zero`.
  void run(void (*at_division_by_zero)(int)) {
    struct sigaction handler = {}, previous;
    handler.sa_handler = at_division_by_zero;
    handler.sa_flags = SA_NODEFER;  // it does not return
    sigaction(SIGFPE, &handler, &previous);
    fiber_.resume();
    sigaction(SIGFPE, &previous, nullptr);
  }

  // Returns from `run`.
  [[noreturn]] void abandon() {
    fiber_.suspend();
    __builtin_unreachable();
  }

 private:
  Fiber fiber_;
};

}  // namespace simulator
