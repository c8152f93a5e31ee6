// Barriers in shared memory. A phase ends when all expected arrivals and all expected bytes have come.
#include "mbarriers.h"

#include "cuda_sim/mbarriers.h"
#include "memory.h"
#include "ordering.h"

namespace cuda_sim {

namespace {

constexpr int kLargestCount = (1 << 20) - 1;

struct Mbarrier {
  const void* address;
  int initialiser;
  uint32_t initialised_at;
  int expected, pending, phase;
  int64_t bytes;  // expected, and not yet there
  Signal signal;
  View last_phase;
};

std::vector<Mbarrier> mbarriers;

Mbarrier& mbarrier_at(const void* address) {
  const auto found = std::ranges::find(mbarriers, address, &Mbarrier::address);
  if (found == mbarriers.end() || !is_ordered(found->initialiser, found->initialised_at)) {
    fail("race", "", "thread %d uses an mbarrier with no barrier after its initialisation", thread_number());
  }
  return *found;
}

int number_of(const Mbarrier& state) { return &state - mbarriers.data(); }

void end_phase_if_complete(Mbarrier& state) {
  if (state.pending || state.bytes) return;
  state.signal.complete(kLoads + number_of(state));
  state.last_phase = state.signal.view();
  state.pending = state.expected;
  ++state.phase;
}

}  // namespace

void reset_mbarriers() {
  mbarriers.clear();
  mbarriers.reserve(kMostMbarriers);  // a thread that waits holds a reference
}

std::function<void()> set_mbarriers_aside() {
  return [kept = mbarriers] { mbarriers.assign(kept.begin(), kept.end()); };
}

int actor_of(const void* mbarrier) { return kLoads + number_of(mbarrier_at(mbarrier)); }

void mbarrier_init(const void* address, uint count) {
  shared_offset(buffer_of(address), address);
  if (!count || count > kLargestCount) fail("undefined", "", "an mbarrier cannot expect %u arrivals", count);
  auto state = std::ranges::find(mbarriers, address, &Mbarrier::address);
  if (state == mbarriers.end()) {
    if (mbarriers.size() == kMostMbarriers) fail("unmodelled", "", "a block has over %d mbarriers", kMostMbarriers);
    state = mbarriers.emplace(state);
  }
  *state = {address, thread_number(), clock.now, int(count), int(count)};
}

void mbarrier_expect(const void* address, uint bytes) {
  Mbarrier& state = mbarrier_at(address);
  state.bytes += bytes;
  end_phase_if_complete(state);
}

void complete_bytes(const void* address, size_t bytes) {
  Mbarrier& state = mbarrier_at(address);
  state.bytes -= bytes;
  end_phase_if_complete(state);
}

void mbarrier_arrive(const void* address) {
  Mbarrier& state = mbarrier_at(address);
  if (!state.pending) {
    fail("undefined", "",
         "thread %d arrives at mbarrier %d, which has all %d arrivals but is %lld bytes from its count",
         thread_number(), number_of(state), state.expected, (long long)state.bytes);
  }
  state.signal.arrive();
  --state.pending;
  end_phase_if_complete(state);
}

// Only the parity names a phase, so the one before the first counts as ended.
void mbarrier_wait(const void* address, uint parity) {
  Mbarrier& state = mbarrier_at(address);
  if (state.phase % 2 == int(parity % 2) &&
      !wait_until([&state, phase = state.phase] { return state.phase != phase; })) {
    // Wrong bytes on one barrier leave threads waiting at others too.
    const auto cause = std::ranges::find_if(mbarriers, [](const Mbarrier& other) { return !other.pending; });
    const Mbarrier& stuck = cause == mbarriers.end() ? state : *cause;
    fail("deadlock", "",
         "thread %d waits at mbarrier %d for ever: phase %d of mbarrier %d lacks %d of %d arrivals and %lld bytes",
         thread_number(), number_of(state), stuck.phase, number_of(stuck), stuck.pending, stuck.expected,
         (long long)stuck.bytes);
  }
  learn(thread_number(), state.last_phase);
}

}  // namespace cuda_sim
