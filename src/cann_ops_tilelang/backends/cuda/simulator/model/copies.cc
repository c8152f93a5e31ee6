// cp.async. The bytes move at once, but any access to them before their thread has waited for them is a race.
#include "cuda_sim/copies.h"

#include <cstring>
#include <vector>

#include "mbarriers.h"
#include "memory.h"
#include "ordering.h"

namespace cuda_sim {

namespace {

struct Copy {
  void* target;
  size_t bytes;
  int group;
};

struct Queue {
  std::vector<Copy> copies;
  int committed;
};

Queue queues[kMostThreads];

void hand_over_copies(int actor, int end_group) {
  std::erase_if(queues[thread_number()].copies, [&](const Copy& copy) {
    if (copy.group < end_group) take_over(actor, copy.target, copy.bytes);
    return copy.group < end_group;
  });
}

}  // namespace

void reset_copies() { std::fill_n(queues, thread_count, Queue{}); }

void start_copy(void* target, const void* source, size_t bytes) {
  uint8_t data[16] = {};
  if (source) {
    check(Access::kRead, source, bytes, nullptr);
    std::memcpy(data, source, bytes);
  }
  const Buffer buffer = buffer_of(target);
  require_alignment(buffer, target, bytes);
  touch(kCopies, Access::kWrite, buffer, target, bytes, data);
  std::memcpy(target, data, bytes);
  Queue& queue = queues[thread_number()];
  queue.copies.push_back({target, bytes, queue.committed});
}

void commit_copies() { ++queues[thread_number()].committed; }

void wait_for_copies(int groups_left) {
  if (!groups_left) commit_copies();  // TileLang then waits for all copies
  hand_over_copies(thread_number(), queues[thread_number()].committed - groups_left);
}

void complete_copies_on(const void* mbarrier) {
  hand_over_copies(actor_of(mbarrier), queues[thread_number()].committed + 1);
}

}  // namespace cuda_sim
