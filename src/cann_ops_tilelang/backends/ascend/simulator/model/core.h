// One vector core.
//
// Its four pipes run at once on the device, but here each operation completes in program order and takes the next
// time. What the device would guarantee is tracked apart, as a vector clock: `known[p][q]` is the time up to which
// pipe q's operations are complete before pipe p's next one starts. Only synchronisation advances it.
#pragma once

#include <array>
#include <optional>

#include "access_log.h"
#include "launch.h"

namespace ascend_sim {

inline constexpr int kPipes = PIPE_ALL;
inline constexpr int kEvents = 8;
inline constexpr int kMutexes = 32;
inline constexpr int kCoreFlags = 16;
inline constexpr const char* kPipeNames[kPipes] = {"S", "V", "MTE2", "MTE3"};
inline constexpr uint8_t kPoison = 0xff;  // NaN in every float format that has one

using Clock = std::array<Time, kPipes>;

struct Flag {
  Clock clock;
  int line;
};

struct Mutex {
  Clock clock;
  pipe_t last_pipe;
  bool held;
};

// How many barriers between cores a core has arrived at, and how many it has passed.
struct Phase {
  int arrived, passed;
};

// What starts afresh on each core.
struct Control {
  Clock known[kPipes];
  std::optional<Flag> flags[kPipes][kPipes][kEvents];
  Mutex mutexes[kMutexes];
  Phase phase, phase_of_flag[kCoreFlags];
  std::optional<uint32_t> padding;
  pipe_t scalar_pipe;  // the pipe on which plain C++ accesses run
};

// The next core reuses this. Time goes on, so the logs need no clearing.
struct Core : Control {
  Core() {}  // leaves `ub` untouched

  Time now = 0;
  AccessLog reads[kPipes], writes[kPipes];
  alignas(kVectorBytes) uint8_t ub[kUbBytes];
};

extern Core* core;

inline size_t round_up_to_block(size_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes; }

void start_core();
void finish_core();
void reset_core_barriers(int cores);

// Starts an operation on `pipe`, at the time `core->now`.
void issue(pipe_t pipe);

}  // namespace ascend_sim
