// The threads of a block. Each runs until it ends or has to wait for others.
#include <bit>
#include <tuple>

#include "launch.h"

namespace cuda_sim {

namespace {

constexpr int kBarriers = 16;

struct Barrier {
  int waiting, round, line;
};

// A lane's part in a shuffle.
struct Lane {
  uint64_t offered, received;
  int source;
};

// A lane's part in a product of tiles.
struct Operands {
  uint a[4], b[2];
  float sums[4];
};

Barrier barriers[kBarriers];
Lane lanes[kMostThreads];
Operands operands[kMostThreads];
uint waiting_lanes[kMostThreads / kWarp];
uint64_t exchanged_words[kMostThreads];

simulator::TaskGroup* tasks;
int thread_count, running;

void become(int thread) {
  running = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
}

bool wait_until(const std::function<bool()>& ready) {
  const auto waiting = std::tuple(running, threadIdx, source_line);
  const bool passed = tasks->wait_until(ready);
  std::tie(running, threadIdx, source_line) = waiting;
  return passed;
}

// The last lane to come hands out the values. Returns whether that is this one.
bool meet_in_warp(uint mask, uint64_t bits, int source) {
  const int first = running - lane();
  const uint own = 1u << lane();
  if (thread_count - first < kWarp) mask &= (1u << (thread_count - first)) - 1;
  if (!(mask & own) || !(mask >> source & 1)) {
    fail("undefined", "", "thread %d shuffles with lane %d under the mask %#x", running, source, mask);
  }
  lanes[running] = {bits, 0, source};
  uint& waiting = waiting_lanes[running / kWarp] |= own;
  if ((waiting & mask) != mask) {
    if (!wait_until([&waiting, own] { return !(waiting & own); })) {
      fail("deadlock", "", "the lanes %#x of warp %d never reach a warp operation", mask & ~waiting, first / kWarp);
    }
    return false;
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    if (mask >> lane & 1) lanes[first + lane].received = lanes[first + lanes[first + lane].source].offered;
  }
  waiting &= ~mask;
  return true;
}

// Element `k` of a row of a tile, whose pairs go round four lanes and then on to their next words.
template <int kWords>
double element(const Operands* quad, uint (Operands::*words)[kWords], int first, int k) {
  const uint pair = (quad[k / 2 % 4].*words)[first + k / 8 * kWords / 2];
  return std::bit_cast<float>(pair >> k % 2 * 16 << 16);
}

}  // namespace

void run_threads(simulator::TaskGroup& group, bool backwards, const std::function<void()>& body) {
  tasks = &group;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  std::fill_n(barriers, kBarriers, Barrier{});
  std::fill_n(waiting_lanes, kMostThreads / kWarp, 0);
  group.run(thread_count, [&](int turn) {
    become(backwards ? thread_count - 1 - turn : turn);
    body();
  });
}

int thread_number() { return running; }

uint64_t& exchanged(int thread) { return exchanged_words[thread]; }

void barrier(int number, int count) {
  Barrier& state = barriers[number % kBarriers];
  if (!count) count = thread_count;
  if (number == 0 && state.waiting && state.line != source_line) {
    fail("deadlock", "", "thread %d is at this barrier, and others at that of line %d", running, state.line);
  }
  state.line = source_line;
  if (++state.waiting == count) {
    state = {.round = state.round + 1};
    clock.barrier = ++clock.now;
  } else if (!wait_until([&state, round = state.round] { return state.round != round; })) {
    fail("deadlock", "", "only %d of %d threads reach a barrier", state.waiting, count);
  }
}

uint64_t shuffle(uint mask, uint64_t bits, int source) {
  meet_in_warp(mask, bits, source);
  return lanes[running].received;
}

// Each sum is rounded once, to nearest. The hardware truncates, so its last bits may differ.
void multiply_tiles(float* sums, const uint* a, const uint* b) {
  Operands &own = operands[running], *warp = &own - lane();
  if (thread_count - (running - lane()) < kWarp) fail("undefined", "", "a product of tiles needs a whole warp");
  own = {{a[0], a[1], a[2], a[3]}, {b[0], b[1]}, {sums[0], sums[1], sums[2], sums[3]}};
  if (meet_in_warp(~0u, 0, lane())) {
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const Operands *left = warp + lane / 4 * 4, *right = warp + (lane % 4 * 2 + i % 2) * 4;
        double sum = warp[lane].sums[i];
        for (int k = 0; k < 16; ++k) sum += element(left, &Operands::a, i / 2, k) * element(right, &Operands::b, 0, k);
        warp[lane].sums[i] = sum;
      }
    }
  }
  std::copy_n(own.sums, 4, sums);
}

void sync_warp(uint mask) {
  if (meet_in_warp(mask, 0, lane())) clock.warp_barriers[running / kWarp] = ++clock.now;
}

}  // namespace cuda_sim
