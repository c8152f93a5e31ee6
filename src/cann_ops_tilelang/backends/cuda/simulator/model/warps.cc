// What the lanes of a warp, or the threads of a warpgroup, do together: shuffles, votes and their own barrier.
#include "warps.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "ordering.h"

namespace cuda_sim {

namespace {

// Sets of lanes.
struct Warp {
  uint alive, waiting;
  uint asking;  // for the active lanes
};

struct Warpgroup {
  int waiting, round;
};

Warp warps[kMostThreads / kWarp];
Warpgroup warpgroups[kMostThreads / kWarpgroup];

// Of each thread that waits for others at an instruction.
void* parts[kMostThreads];
const char* instructions[kMostThreads];
uint met_lanes[kMostThreads];

uint lanes_of(int warp) { return ~0u >> std::max((warp + 1) * kWarp - thread_count, 0); }

void require_same_instruction(int other) {
  const int thread = thread_number();
  if (instructions[other] != instructions[thread] && std::strcmp(instructions[other], instructions[thread])) {
    fail("deadlock", "", "thread %d is at %s, and thread %d at %s", thread, instructions[thread], other,
         instructions[other]);
  }
}

// Whether each lane of a warp has ended, asks for the active lanes, or waits for something else.
bool has_come_to_rest(int warp) {
  for (uint rest = warps[warp].alive & ~warps[warp].asking; rest; rest &= rest - 1) {
    if (!is_blocked(warp * kWarp + std::countr_zero(rest))) return false;
  }
  return true;
}

}  // namespace

void reset_warps() {
  for (int warp = 0; warp * kWarp < thread_count; ++warp) warps[warp] = {.alive = lanes_of(warp)};
  std::ranges::fill(warpgroups, Warpgroup{});
}

void leave_warp() { warps[thread_number() / kWarp].alive &= ~(1u << lane()); }

void* const* meet_in_warp(const char* instruction, uint mask, void* part) {
  const int thread = thread_number(), first = thread - lane();
  const uint own = 1u << lane();
  if (!(mask & own)) fail("undefined", "", "thread %d is at %s under the mask %#x", thread, instruction, mask);
  parts[thread] = part;
  instructions[thread] = instruction;
  Warp& warp = warps[thread / kWarp];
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

uint lanes_met() { return met_lanes[thread_number()]; }

void* const* meet_in_warpgroup(const char* instruction, void* part) {
  const int thread = thread_number(), first = thread / kWarpgroup * kWarpgroup;
  Warpgroup& group = warpgroups[thread / kWarpgroup];
  parts[thread] = part;
  instructions[thread] = instruction;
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
    fail("undefined", "", "thread %d shuffles with lane %d, which %s the mask %#x", thread_number(), source,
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
  const int thread = thread_number(), warp = thread / kWarp;
  const uint own = 1u << lane();
  uint& asking = warps[warp].asking |= own;
  lines[thread] = source_line;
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
  const int warp = thread_number() / kWarp;
  if (!meet_in_warp("a warp's barrier", mask, nullptr)) return;
  lanes_met() == lanes_of(warp) ? order_warp(warp) : order_lanes(warp, lanes_met());
}

bool elect() {
  meet_in_warp("the election of one lane", ~0u, nullptr);
  return lane() == std::countr_zero(lanes_met());
}

}  // namespace cuda_sim
