// The threads of a block. Each runs until it ends or has to wait for others.
#include <bit>
#include <cstring>
#include <tuple>

#include "ordering.h"

namespace cuda_sim {

int thread_count;

namespace {

struct Warpgroup {
  int waiting, round;
};

// Of each thread that waits for others at an instruction.
void* parts[kMostThreads];
const char* instructions[kMostThreads];

uint waiting_lanes[kMostThreads / kWarp];
Warpgroup warpgroups[kMostThreads / kWarpgroup];

simulator::TaskGroup* tasks;
int running;
const char* stack_tops[kMostThreads];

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

uint existing_lanes(uint mask) {
  const int lanes = thread_count - (running - lane());
  return lanes < kWarp ? mask & ((1u << lanes) - 1) : mask;
}

}  // namespace

void run_threads(simulator::TaskGroup& group, bool backwards, const std::function<void()>& body) {
  tasks = &group;
  std::ranges::fill(waiting_lanes, 0);
  std::ranges::fill(warpgroups, Warpgroup{});
  group.run(thread_count, [&](int turn) {
    become(backwards ? thread_count - 1 - turn : turn);
    stack_tops[running] = (const char*)__builtin_frame_address(0);
    body();
  });
}

int thread_number() { return running; }

bool is_local(const void* address) { return address > __builtin_frame_address(0) && address < stack_tops[running]; }

bool wait_until(const std::function<bool()>& ready) {
  const auto waiting = std::tuple(running, threadIdx, source_line, has_busy_registers);
  const bool passed = tasks->wait_until(ready);
  std::tie(running, threadIdx, source_line, has_busy_registers) = waiting;
  return passed;
}

void* const* meet_in_warp(const char* instruction, uint mask, void* part) {
  const int first = running - lane();
  const uint own = 1u << lane();
  mask = existing_lanes(mask);
  if (!(mask & own)) fail("undefined", "", "thread %d is at %s under the mask %#x", running, instruction, mask);
  parts[running] = part;
  instructions[running] = instruction;
  uint& waiting = waiting_lanes[running / kWarp] |= own;
  if ((waiting & mask) != mask) {
    if (!wait_until([&waiting, own] { return !(waiting & own); })) {
      fail("deadlock", "", "the lanes %#x of warp %d never reach %s", mask & ~waiting, first / kWarp, instruction);
    }
    return nullptr;
  }
  for (uint rest = mask; rest; rest &= rest - 1) require_same_instruction(first + std::countr_zero(rest));
  waiting &= ~mask;
  return parts + first;
}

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

uint64_t shuffle(uint mask, uint64_t bits, int source) {
  if (!(existing_lanes(mask) >> source & 1)) {
    fail("undefined", "", "thread %d shuffles with lane %d under the mask %#x", running, source, mask);
  }
  struct Part {
    uint64_t offered, received;
    int source;
  } own = {bits, 0, source};
  if (Part* const* lanes = (Part* const*)meet_in_warp("a shuffle", mask, &own)) {
    for (uint rest = existing_lanes(mask); rest; rest &= rest - 1) {
      Part& part = *lanes[std::countr_zero(rest)];
      part.received = lanes[part.source]->offered;
    }
  }
  return own.received;
}

uint gather(uint mask, uint64_t bits, uint64_t* all) {
  mask = existing_lanes(mask);
  all[lane()] = bits;
  if (uint64_t* const* lanes = (uint64_t* const*)meet_in_warp("a vote or a reduction", mask, all)) {
    for (int to = 0; to < kWarp; ++to) {
      for (int from = 0; from < kWarp; ++from) {
        if (mask >> to & mask >> from & 1) lanes[to][from] = lanes[from][from];
      }
    }
  }
  return mask;
}

void sync_warp(uint mask) {
  if (meet_in_warp("a warp's barrier", mask, nullptr)) order_warp(running / kWarp);
}

bool elect() {
  meet_in_warp("the election of one lane", ~0u, nullptr);
  return lane() == 0;
}

}  // namespace cuda_sim
