// Cooperative tasks on one thread: the cores of a launch, or the threads of a block.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace simulator {

// A function with a stack of its own. Destroying an unfinished fiber frees the stack without unwinding it.
//
// A context only starts it: `swapcontext` would make a system call at each switch. The jumps need _FORTIFY_SOURCE off.
class Fiber {
 public:
  Fiber(size_t stack_bytes, std::function<void()> body) : stack_(new char[stack_bytes]), body_(std::move(body)) {
    getcontext(&start_);
    start_.uc_stack.ss_sp = stack_.get();
    start_.uc_stack.ss_size = stack_bytes;
    makecontext(&start_, [] { starting_->run(); }, 0);
  }
  Fiber(const Fiber&) = delete;

  // Runs the body until it returns or suspends.
  void resume() {
    if (_setjmp(caller_)) return;
    if (std::exchange(has_started_, true)) _longjmp(own_, 1);
    starting_ = this;
    setcontext(&start_);
  }

  // Returns from `resume`. It may be called from a fiber that this one started.
  void suspend() {
    if (!_setjmp(own_)) _longjmp(caller_, 1);
  }

 private:
  void run() {
    body_();
    suspend();
  }

  static inline Fiber* starting_;  // makecontext cannot portably pass a pointer
  std::unique_ptr<char[]> stack_;
  std::function<void()> body_;
  bool has_started_ = false;
  ucontext_t start_;
  jmp_buf own_, caller_;
};

// Runs tasks in order, each until it ends or waits. A further fiber is needed only when a task waits.
class TaskGroup {
 public:
  explicit TaskGroup(size_t stack_bytes) : stack_bytes_(stack_bytes) {}

  void run(int count, const std::function<void(int)>& task) {
    task_ = &task;
    count_ = count;
    next_ = 0;
    for (size_t used = 0; next_ < count; ++used) {
      if (used == workers_.size()) workers_.push_back(std::make_unique<Worker>(stack_bytes_, [this] { work(); }));
      resume(*workers_[used]);
    }
    while (Worker* stuck = resume_ready()) resume(*stuck);
  }

  // Lets other tasks run until `ready()`. Returns false if no task can make it true.
  [[nodiscard]] bool wait_until(const std::function<bool()>& ready) {
    if (!ready()) {
      running_->ready = &ready;
      running_->fiber.suspend();
    }
    return ready();
  }

 private:
  struct Worker {
    Worker(size_t stack_bytes, std::function<void()> body) : fiber(stack_bytes, std::move(body)) {}
    Fiber fiber;
    const std::function<bool()>* ready = nullptr;
  };

  // A worker outlives a run, and serves the next.
  void work() {
    for (;; running_->fiber.suspend()) {
      while (next_ < count_) (*task_)(next_++);
    }
  }

  void resume(Worker& worker) {
    running_ = &worker;
    worker.ready = nullptr;
    worker.fiber.resume();
  }

  // Runs tasks while any can go on, and returns the first that is left waiting.
  Worker* resume_ready() {
    for (bool progress = true; progress;) {
      progress = false;
      for (auto& worker : workers_) {
        if (worker->ready && (*worker->ready)()) {
          resume(*worker);
          progress = true;
        }
      }
    }
    for (auto& worker : workers_) {
      if (worker->ready) return worker.get();
    }
    return nullptr;
  }

  size_t stack_bytes_;
  std::vector<std::unique_ptr<Worker>> workers_;
  Worker* running_ = nullptr;
  const std::function<void(int)>* task_ = nullptr;
  int count_ = 0, next_ = 0;
};

}  // namespace simulator
