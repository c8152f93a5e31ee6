// SIMT vector functions. Each thread runs until it ends or meets others at a barrier or a warp operation.
#include "gm.h"
#include "simt_api/asc_simt.h"
#include "thread_races.h"
#include "ub.h"

namespace ascend_sim {

cce::dim3 threadIdx;

namespace {

constexpr uint32_t kMaxThreads = 2048;

// A place where the threads of a group meet. A warp does not wait for threads that have ended; a barrier does.
struct Meeting {
  int running = 0, waiting = 0, round = 0;

  void release_if_complete() {
    if (waiting && waiting == running) {
      waiting = 0;
      ++round;
    }
  }

  void leave() {
    --running;
    release_if_complete();
  }
};

struct Warp {
  Meeting meeting;
  WarpValues rounds[2];  // a thread may start the next round while others still read this one
};

Meeting all_threads;
std::vector<Warp> warps;

void meet(Meeting& meeting, const char* place) {
  const int round = meeting.round;
  ++meeting.waiting;
  meeting.release_if_complete();
  const auto waiting = std::tuple(running_thread, threadIdx, source_line);
  const bool met = thread_group().wait_until([&] { return meeting.round != round; });
  std::tie(running_thread, threadIdx, source_line) = waiting;
  if (!met) fail("deadlock", "", "only %d of %d threads reach %s", meeting.waiting, meeting.running, place);
}

}  // namespace

void run_threads(cce::dim3 extent, void (*thread)(void*), void* closure) {
  const uint32_t count = extent.x * extent.y * extent.z;
  if (count > kMaxThreads) fail("undefined", "", "%u SIMT threads are more than %u", count, kMaxThreads);
  const VectorFunction vector_function;
  outcome->simt_threads += count;
  forget_thread_accesses();
  all_threads = {.running = int(count)};
  warps.assign((count + kWarpSize - 1) / kWarpSize, {});
  for (uint32_t number = 0; number < count; ++number) ++warps[number / kWarpSize].meeting.running;
  thread_group().run(count, [&](int number) {
    running_thread = number;
    threadIdx = {number % extent.x, number / extent.x % extent.y, number / extent.x / extent.y};
    thread(closure);
    check_last_write();
    warps[number / kWarpSize].meeting.leave();
  });
  running_thread = -1;
}

void asc_syncthreads() {
  check_last_write();
  if (all_threads.waiting + 1 == all_threads.running) forget_thread_accesses();
  meet(all_threads, "asc_syncthreads");
}

int warp_round() { return warps[running_thread / kWarpSize].meeting.round; }

const WarpValues& exchange_bits(uint64_t bits, int& lane) {
  if (running_thread < 0) fail("undefined", "", "only a SIMT function has warps");
  check_last_write();
  Warp& warp = warps[running_thread / kWarpSize];
  WarpValues& round = warp.rounds[warp.meeting.round % 2];
  lane = running_thread % kWarpSize;
  if (warp.meeting.waiting == 0) round.present = 0;
  round.present |= 1u << lane;
  round.values[lane].bits = bits;
  meet(warp.meeting, "a warp operation");
  return round;
}

int laneid() { return running_thread % kWarpSize; }

uint32_t asc_ballot(bool vote) {
  int lane;
  const WarpValues& warp = exchange_bits(vote, lane);
  uint32_t votes = 0;
  for (int other = 0; other < kWarpSize; ++other) votes |= uint32_t{warp.values[other].bits != 0} << other;
  return votes & warp.present;
}

void check_atomic(const void* address, size_t bytes) {
  const bool in_ub = is_in_ub(address);
  if (in_ub && bytes > 4) unmodelled("a 64-bit atomic on UB");
  (in_ub ? check_ub_element : check_gm_element)(Access::kAtomic, address, bytes, bytes);
}

}  // namespace ascend_sim
