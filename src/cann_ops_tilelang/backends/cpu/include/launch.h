// Runs a kernel's tasks on PyTorch's threads.
#pragma once
#include <fenv.h>

#include "registers.h"

namespace tl {

// One argument as the Python launcher packs it, converting to the type of the parameter that receives it.
union Argument {
  void* pointer;
  int64_t integer;
  double real;

  template <class Element>
  operator Element*() const {
    return (Element*)pointer;
  }
  operator int64_t() const { return integer; }
  operator float() const { return real; }
};

// What the launcher passes. The kernel's arguments follow it in memory.
struct Request {
  // GOMP_parallel of the OpenMP runtime that PyTorch loaded, so there is one thread pool and nothing to link.
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
  int64_t threads;
  int64_t tasks;
};

using Task = void (*)(const Argument* arguments, int64_t task);

struct Team {
  const Request* request;
  int64_t next_task;
};

template <Task kTask>
void work(void* data) {
  Team& team = *(Team*)data;
  const int64_t tasks = team.request->tasks, threads = team.request->threads;

  // Results must not depend on a caller's rounding mode or torch.set_flush_denormal.
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);

  // Runs of tasks are long at first, so that prefetching pays, and shrink, so that uneven cores finish together.
  int64_t first = __atomic_load_n(&team.next_task, __ATOMIC_RELAXED);
  while (first < tasks) {
    const int64_t end = first + 1 + (tasks - first - 1) / (2 * threads);
    if (!__atomic_compare_exchange_n(&team.next_task, &first, end, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
    for (; first < end; ++first) kTask((const Argument*)(team.request + 1), first);
  }
  reg::finish_streams();
  fesetenv(&callers);
}

template <Task kTask>
void launch(const Request* request) {
  Team team{request, 0};
  if (request->threads > 1) {
    request->parallel(work<kTask>, &team, request->threads, 0);
  } else {
    work<kTask>(&team);
  }
}

}  // namespace tl
