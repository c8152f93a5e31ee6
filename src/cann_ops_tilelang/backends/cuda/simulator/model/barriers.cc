// The 16 barriers of a block. One that fewer than all threads use orders only the accesses of those.
#include "ordering.h"

namespace cuda_sim {

namespace {

constexpr int kBarriers = 16;

struct Barrier {
  int arrived, count, round, line;
  std::unique_ptr<Signal> signal;
  std::vector<int> waiting;
};

Barrier barriers[kBarriers];
uint64_t exchanged_words[kMostThreads];

}  // namespace

void reset_barriers() {
  for (Barrier& state : barriers) state = {};
}

uint64_t& exchanged(int thread) { return exchanged_words[thread]; }

void barrier(int number, int count, bool waits) {
  const int thread = thread_number();
  if (number < 0 || number >= kBarriers || (count % kWarp && count != thread_count)) {
    fail("undefined", "", "thread %d uses barrier %d for %d threads, but there are 16, for whole warps", thread, number,
         count);
  }
  Barrier& state = barriers[number];
  if (!count) count = thread_count;
  if (state.arrived && state.count != count) {
    fail("undefined", "", "thread %d expects %d threads at barrier %d, and others %d", thread, count, number,
         state.count);
  }
  if (number == 0 && state.arrived && state.line != source_line) {
    fail("deadlock", "", "thread %d is at this barrier, and others at that in line %d", thread, state.line);
  }
  state.line = source_line;
  state.count = count;
  if (waits) state.waiting.push_back(thread);
  if (number || count < thread_count || !waits) {
    if (!state.signal) state.signal = std::make_unique<Signal>();
    state.signal->arrive();
  }
  if (++state.arrived == count) {
    if (std::ssize(state.waiting) == thread_count) {
      order_block();
    } else if (state.signal) {
      const View view = state.signal->view();
      for (int other : state.waiting) learn(other, view);
    }
    state.arrived = 0;
    ++state.round;
    state.signal.reset();
    state.waiting.clear();
  } else if (waits && !wait_until([&state, round = state.round] { return state.round != round; })) {
    fail("deadlock", "", "only %d of %d threads reach a barrier", state.arrived, count);
  }
}

}  // namespace cuda_sim
