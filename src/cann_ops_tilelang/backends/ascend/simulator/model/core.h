// An AI core: the Cube, two vector cores, and their memories. A launch has one for each block of its grid.
//
// All their pipes run at once on the device, but here each operation completes in its core's program order and takes
// the next time. What the device would guarantee is tracked apart, as a vector clock: `known[p][q]` is the time up to
// which the operations of pipe q, on any of the three cores, are complete before pipe p's next one starts. Only
// synchronisation advances it.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <optional>

#include "ascend_sim/cube_api.h"
#include "launch.h"
#include "memory.h"

namespace ascend_sim {

enum Unit { kFirstVector, kSecondVector, kCube, kUnits };

inline constexpr int kPipes = PIPE_ALL;
inline constexpr int kMutexes = 32;
inline constexpr int kCoreFlags = 16;
inline constexpr const char* kPipeNames[kPipes] = {"S", "V", "MTE2", "MTE3", "M", "MTE1", "FIX"};
inline constexpr const char* kUnitNames[kUnits] = {"vector core 0", "vector core 1", "the Cube"};

// A clock ends with the last barriers that are known to be passed: that of all vector cores, and that of all Cubes.
inline constexpr int kAgents = kUnits * kPipes;
using Clock = std::array<Time, kAgents + 2>;

inline void merge(Clock& clock, const Clock& other) {
  for (size_t entry = 0; entry < clock.size(); ++entry) clock[entry] = std::max(clock[entry], other[entry]);
}

struct Flag {
  Clock clock;
  int line;
};

struct Mutex {
  Clock clock, before_last_pipe;  // what its unlocks have waited for: all, and those before `last_pipe` took over
  pipe_t last_pipe;
  asc_mutex_execute_mode mode;
  bool held;
};

// How many barriers of the whole grid a core has arrived at, and how many it has passed.
struct Phase {
  int arrived, passed;
};

struct AtomicMode {
  Combination combination;
  Type type;
};

// The layout that copies from GM give their matrices in L1.
struct NzLayout {
  int64_t matrices, row_stride, panel_stride, matrix_stride;
};

// The state of the Cube or of one vector core. It starts afresh with each block.
struct Core {
  Unit unit;
  Clock known[kPipes];
  std::map<std::tuple<pipe_t, pipe_t, int>, Flag> flags;
  Mutex mutexes[kMutexes];
  Phase phase_of_flag[kCoreFlags];
  pipe_t scalar_pipe;                   // the pipe on which plain C++ accesses run
  const std::function<bool()>* awaits;  // while it waits for another core

  // What a kernel sets for later instructions.
  std::optional<uint32_t> padding;
  std::optional<AtomicMode> atomic_mode;
  std::optional<NzLayout> nz_layout;
  bool is_fixpipe_configured, uses_hf32;
  asc_hf32_round_mode hf32_rounding;

  Agent agent(pipe_t pipe) const { return unit * kPipes + pipe; }
};

// The three ways of signalling inside an AI core have separate counters.
enum class Scope { kSubblock, kBlock, kIntra };

// Says whether a fractal of L0C awaits the fixpipe, and what was complete when that last changed.
struct UnitFlag {
  bool is_full;
  Clock clock;
};

// The next block reuses this. Time goes on, so the memories' logs need no clearing.
struct AiCore {
  // Unoptimised code keeps every register of an unrolled vector function on the stack.
  simulator::TaskGroup tasks{64 << 20};
  Time started;
  Core cores[kUnits];
  std::map<std::tuple<Scope, Unit, Unit, int>, std::deque<Flag>> signals;  // by sender, receiver and number
  std::map<size_t, UnitFlag> unit_flags;                                   // by fractal

  Memory ub[2] = {Memory(kUb), Memory(kUb)};
  Memory l1{kL1}, l0[2] = {Memory(kL0A), Memory(kL0B)}, l0c{kL0C}, ss{kSs};
  Memory scales[2] = {Memory(kL0AScales), Memory(kL0BScales)};
};

extern Time now;
extern AiCore* ai_core;
extern Core* core;

// Returns the name of a pipe, with its core if that is not the running one.
std::string name_of(Agent agent);

void start_core(Unit unit);
void finish_core();

// Starts an operation on `pipe`, at the time `now`.
void issue(pipe_t pipe);

// Returns what is complete once everything issued to `pipe` so far is.
Clock after_all_of(pipe_t pipe);

// Faults unless the running core has that pipe.
void require_pipe(pipe_t pipe);

}  // namespace ascend_sim
