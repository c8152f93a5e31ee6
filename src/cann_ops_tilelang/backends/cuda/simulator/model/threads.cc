// The threads of a block. Each runs until it ends or has to wait for others.
#include <bit>
#include <cstring>
#include <tuple>

#include "ordering.h"

namespace cuda_sim {

int thread_count;

namespace {

// Sets of lanes.
struct Warp {
  uint alive, waiting, asking;  // the last for the active lanes
};

struct Warpgroup {
  int waiting, round;
};

// Of each thread that waits for others at an instruction.
void* parts[kMostThreads];
const char* instructions[kMostThreads];
uint met_lanes[kMostThreads];

const std::function<bool()>* awaited[kMostThreads];
Warp warps[kMostThreads / kWarp];
Warpgroup warpgroups[kMostThreads / kWarpgroup];

simulator::TaskGroup* tasks;
int running;
const void* stack_top;

void become(int thread) {
  running = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
  has_busy_registers = false;
}

void require_same_instruction(int other) {
  if (instructions[other] != instructions[running] && std::strcmp(instructions[other], instructions[running])) {
    fail("deadlock", "", "thread %d is at %s, and thread %d at %s", running, instructions[running], other,
         instructions[other]);
  }
}

// Whether each lane of a warp has ended, asks for the active lanes, or waits for something else.
bool has_come_to_rest(int warp) {
  for (uint rest = warps[warp].alive & ~warps[warp].asking; rest; rest &= rest - 1) {
    const auto* ready = awaited[warp * kWarp + std::countr_zero(rest)];
    if (!ready || (*ready)()) return false;
  }
  return true;
}

}  // namespace

void reset_threads() {
  for (int first = 0; first < thread_count; first += kWarp) {
    warps[first / kWarp] = {.alive = ~0u >> std::max(first + kWarp - thread_count, 0)};
  }
  std::ranges::fill(warpgroups, Warpgroup{});
  std::fill_n(awaited, thread_count, nullptr);
}

void run_threads(simulator::TaskGroup& group, bool backwards, const std::function<void()>& body) {
  tasks = &group;
  group.run(thread_count, [&](int turn) {
    become(backwards ? thread_count - 1 - turn : turn);
    stack_top = __builtin_frame_address(0);
    body();
    warps[running / kWarp].alive &= ~(1u << lane());
  });
}

int thread_number() { return running; }

bool is_local(const void* address) { return address > __builtin_frame_address(0) && address < stack_top; }

bool wait_in(simulator::TaskGroup& group, const std::function<bool()>& ready) {
  const auto waiting = std::tuple(tasks, running, threadIdx, stack_top, source_line, has_busy_registers);
  awaited[running] = &ready;
  const bool passed = group.wait_until(ready);
  std::tie(tasks, running, threadIdx, stack_top, source_line, has_busy_registers) = waiting;
  awaited[running] = nullptr;
  return passed;
}

bool wait_until(const std::function<bool()>& ready) { return wait_in(*tasks, ready); }

void* const* meet_in_warp(const char* instruction, uint mask, void* part) {
  const int first = running - lane();
  const uint own = 1u << lane();
  if (!(mask & own)) fail("undefined", "", "thread %d is at %s under the mask %#x", running, instruction, mask);
  parts[running] = part;
  instructions[running] = instruction;
  Warp& warp = warps[running / kWarp];
  warp.waiting |= own;
  const auto is_over = [&warp, mask, own] { return !(warp.waiting & own) || !(mask & warp.alive & ~warp.waiting); };
  if (!is_over() && !wait_until(is_over)) {
    fail("deadlock", "", "the lanes %#x of warp %d never reach %s", mask & warp.alive & ~warp.waiting, first / kWarp,
         instruction);
  }
  if (!(warp.waiting & own)) return nullptr;
  mask &= warp.alive;
  for (uint rest = mask; rest; rest &= rest - 1) {
    require_same_instruction(first + std::countr_zero(rest));
    met_lanes[first + std::countr_zero(rest)] = mask;
  }
  warp.waiting &= ~mask;
  return parts + first;
}

uint lanes_met() { return met_lanes[running]; }

void* const* meet_in_warpgroup(const char* instruction, void* part) {
  const int first = running / kWarpgroup * kWarpgroup;
  Warpgroup& group = warpgroups[running / kWarpgroup];
  parts[running] = part;
  instructions[running] = instruction;
  if (++group.waiting < kWarpgroup) {
    if (!wait_until([&group, round = group.round] { return group.round != round; })) {
      fail("deadlock", "", "only %d of the threads %d to %d reach %s", group.waiting, first, first + 127, instruction);
    }
    return nullptr;
  }
  for (int other = first; other < first + kWarpgroup; ++other) require_same_instruction(other);
  group = {0, group.round + 1};
  return parts + first;
}

bool shuffle(uint mask, uint64_t& bits, int source, bool needs_source) {
  struct Part {
    uint64_t offered, &received;
    int source;
  } own = {bits, bits, source};
  if (Part* const* lanes = (Part* const*)meet_in_warp("a shuffle", mask, &own)) {
    for (uint rest = lanes_met(); rest; rest &= rest - 1) {
      Part& part = *lanes[std::countr_zero(rest)];
      if (lanes_met() >> part.source & 1) part.received = lanes[part.source]->offered;
    }
  }
  const bool has_source = lanes_met() >> source & 1;
  if (needs_source && !has_source) {
    fail("undefined", "", "thread %d shuffles with lane %d, which %s the mask %#x", running, source,
         mask >> source & 1 ? "is not running, under" : "lies outside", mask);
  }
  return has_source;
}

uint gather(uint mask, uint64_t bits, uint64_t* all) {
  all[lane()] = bits;
  if (uint64_t* const* lanes = (uint64_t* const*)meet_in_warp("a vote or a reduction", mask, all)) {
    for (int to = 0; to < kWarp; ++to) {
      for (int from = 0; from < kWarp; ++from) {
        if (lanes_met() >> to & lanes_met() >> from & 1) lanes[to][from] = lanes[from][from];
      }
    }
  }
  return lanes_met();
}

// A GPU may run any of a warp's lanes apart. Here, all that can come to the same line do.
uint active_lanes() {
  static int lines[kMostThreads];
  const int warp = running / kWarp;
  const uint own = 1u << lane();
  uint& asking = warps[warp].asking |= own;
  lines[running] = source_line;
  (void)wait_until([&asking, own, warp] { return !(asking & own) || has_come_to_rest(warp); });
  if (asking & own) {
    uint together = 0;
    for (int other = 0; other < kWarp; ++other) together |= uint(lines[warp * kWarp + other] == source_line) << other;
    together &= asking;
    for (uint rest = together; rest; rest &= rest - 1) met_lanes[warp * kWarp + std::countr_zero(rest)] = together;
    asking &= ~together;
  }
  return lanes_met();
}

void sync_warp(uint mask) {
  if (meet_in_warp("a warp's barrier", mask, nullptr)) order_warp(running / kWarp);
}

bool elect() {
  meet_in_warp("the election of one lane", ~0u, nullptr);
  return lane() == std::countr_zero(lanes_met());
}

}  // namespace cuda_sim
