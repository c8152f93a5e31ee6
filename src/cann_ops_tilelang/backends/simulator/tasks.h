// Cooperative tasks on one thread: the cores of a launch, or the threads of a block.
#pragma once

#include <ucontext.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

namespace simulator {

// A function with a stack of its own. Destroying an unfinished fiber frees the stack without unwinding it.
class Fiber {
 public:
  Fiber(size_t stack_bytes, std::function<void()> body) : stack_(new char[stack_bytes]), body_(std::move(body)) {
    getcontext(&own_);
    own_.uc_stack.ss_sp = stack_.get();
    own_.uc_stack.ss_size = stack_bytes;
    own_.uc_link = &caller_;
    makecontext(&own_, [] { resumed_->body_(); }, 0);
  }
  Fiber(const Fiber&) = delete;

  // Runs the body until it returns or suspends.
  void resume() {
    resumed_ = this;
    swapcontext(&caller_, &own_);
  }

  // Returns from `resume`. It may be called from a fiber that this one started.
  void suspend() { swapcontext(&own_, &caller_); }

 private:
  static inline Fiber* resumed_;  // makecontext cannot portably pass a pointer
  std::unique_ptr<char[]> stack_;
  std::function<void()> body_;
  ucontext_t own_, caller_;
};

// Runs tasks in order, each until it ends or waits. A new fiber is needed only when a task waits.
class TaskGroup {
 public:
  explicit TaskGroup(size_t stack_bytes) : stack_bytes_(stack_bytes) {}

  void run(int count, const std::function<void(int)>& task) {
    int next = 0;
    while (next < count) {
      workers_.push_back(std::make_unique<Worker>(stack_bytes_, [&] {
        while (next < count) task(next++);
      }));
      resume(*workers_.back());
    }
    while (Worker* stuck = resume_ready()) resume(*stuck);
    workers_.clear();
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
};

}  // namespace simulator
