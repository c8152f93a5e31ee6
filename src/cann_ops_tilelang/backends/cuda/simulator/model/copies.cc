// The asynchronous copies that each thread has started. Each is checked as a write both at its start and at its end.
#include "cuda_sim/copies.h"

#include <cstring>
#include <vector>

#include "launch.h"

namespace cuda_sim {

namespace {

constexpr char kCopyTarget[] = "an asynchronous copy's target";

struct Copy {
  void* target;
  size_t bytes;
  int group;
  uint8_t data[16];
};

struct Queue {
  std::vector<Copy> copies;
  int committed;
};

Queue queues[kMostThreads];

}  // namespace

void forget_copies() { std::fill_n(queues, blockDim.x * blockDim.y * blockDim.z, Queue{}); }

void start_copy(void* target, const void* source, size_t bytes) {
  Queue& queue = queues[thread_number()];
  Copy copy{target, bytes, queue.committed, {}};
  if (source) {
    check(Access::kRead, "an asynchronous copy's source", source, source, bytes, nullptr);
    std::memcpy(copy.data, source, bytes);
  }
  check(Access::kWrite, kCopyTarget, target, target, bytes, target);
  queue.copies.push_back(copy);
}

void commit_copies() { ++queues[thread_number()].committed; }

void wait_for_copies(int groups_left) {
  Queue& queue = queues[thread_number()];
  if (!groups_left) commit_copies();  // TileLang then waits for all copies
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.committed - groups_left; ++copy) {
    check(Access::kWrite, kCopyTarget, copy->target, copy->target, copy->bytes, copy->data);
    std::memcpy(copy->target, copy->data, copy->bytes);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace cuda_sim
