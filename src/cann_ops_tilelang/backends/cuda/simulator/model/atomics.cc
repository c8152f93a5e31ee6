// Atomics. Their releases and acquires form a graph, which is searched only for an access that nothing else orders.
#include "atomics.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "memory.h"
#include "ordering.h"

namespace cuda_sim {

namespace {

// The values of cuda::memory_order.
enum Order { kRelaxed, kConsume, kAcquire, kRelease, kAcquireAndRelease, kSequential };

constexpr int kMostPolls = 1 << 20, kNone = -1;

struct Release {
  Standpoint standpoint;
  int previous;  // at the same address, if only updates came between
  uint64_t last_search;
};

struct Acquire {
  int thread;
  uint32_t time;
  int release;
};

std::vector<Release> releases;
std::vector<Acquire> acquires;                       // by time
std::unordered_map<const void*, int> last_releases;  // by address

int last_release_at(const void* address) {
  const auto found = last_releases.find(address);
  if (found == last_releases.end()) return kNone;
  const bool is_of_this_block = releases[found->second].standpoint.clock.block_start == clock.block_start;
  return is_of_this_block || !is_shared(address) ? found->second : kNone;
}

// Threads take turns only where they wait, so nobody could end such a loop.
void refuse_spinning(const void* address) {
  static std::tuple<const void*, int, int64_t> last;
  static int repeats;
  const auto poll = std::tuple(address, thread_number(), block_number);
  repeats = std::exchange(last, poll) == poll ? repeats + 1 : 0;
  if (repeats > kMostPolls) {
    last = {};
    fail("unmodelled", buffer_of(address).name,
         "thread %d spins on an atomic load that no earlier block satisfies, which is not modelled", thread_number());
  }
}

}  // namespace

void check_atomic(Atomic kind, const void* address, size_t bytes, int order) {
  const Buffer buffer = buffer_of(address);
  if (kind == Atomic::kLoad) refuse_spinning(address);
  if (kind == Atomic::kUpdate) require_written(buffer, address, bytes);
  check(Access::kAtomic, buffer, address, bytes, nullptr);

  const int seen = kind == Atomic::kStore ? kNone : last_release_at(address);
  if (seen != kNone && order != kRelaxed && order != kRelease) acquires.push_back({thread_number(), clock.now, seen});
  if (kind != Atomic::kLoad && order >= kRelease) {
    if (!clock.remembered) clock.remembered = clock.block_start;
    last_releases[address] = releases.size();
    releases.push_back({take_standpoint(), seen});
  } else if (kind == Atomic::kStore) {
    last_releases.erase(address);
  }
}

bool is_handed_over(int actor, uint32_t time) {
  if (acquires.empty()) return false;
  static uint64_t search;
  ++search;
  std::vector<Release*> open;
  const auto reach = [&](int number) {
    if (number == kNone || releases[number].standpoint.clock.now <= time) return;
    if (std::exchange(releases[number].last_search, search) != search) open.push_back(&releases[number]);
  };
  const auto reach_acquired = [&](const Standpoint& from) {
    auto acquire = std::ranges::lower_bound(acquires, from.clock.block_start, {}, &Acquire::time);
    for (; acquire != acquires.end() && acquire->time < from.clock.now; ++acquire) {
      if (from.follows(acquire->thread, acquire->time)) reach(acquire->release);
    }
  };
  for (reach_acquired(take_standpoint()); !open.empty();) {
    const Release& release = *open.back();
    open.pop_back();
    if (release.standpoint.follows(actor, time)) return true;
    reach(release.previous);
    reach_acquired(release.standpoint);
  }
  return false;
}

void forget_releases() {
  releases.clear();
  acquires.clear();
  last_releases.clear();
}

}  // namespace cuda_sim
