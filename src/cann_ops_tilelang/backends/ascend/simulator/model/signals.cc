#include "signals.h"

namespace ascend_sim {
namespace {

constexpr size_t kMostSignals = 15;  // a flag is a counter of four bits

// One use of a flag as the barrier of all vector cores, or of all Cubes.
struct Arrivals {
  std::vector<Clock> clocks;  // by block
  int count;
  Time number;  // in the order in which they completed, from 1
};

struct Barriers {
  std::deque<Arrivals> uses[kCoreFlags];
  std::vector<std::vector<Clock>> complete;  // what each block had done before each of them
};

Barriers grid_barriers[2];

int kind_of_barrier() { return core->unit == kCube; }

int cores_at_barrier() { return grid.blocks * (core->unit == kCube ? 1 : grid.vector_cores); }

Arrivals& arrivals_at(int flag, size_t use) {
  auto& uses = grid_barriers[kind_of_barrier()].uses[flag];
  while (use >= uses.size()) uses.push_back({std::vector<Clock>(grid.blocks)});
  return uses[use];
}

void complete_barrier(Arrivals& arrivals) {
  auto& complete = grid_barriers[kind_of_barrier()].complete;
  arrivals.number = complete.size() + 1;
  Clock barriers = {};
  for (const Clock& clock : arrivals.clocks) merge(barriers, clock);
  std::fill_n(barriers.begin(), kAgents, 0);
  barriers[kAgents + kind_of_barrier()] = arrivals.number;
  for (int block = 0; block < grid.blocks; ++block) {
    merge(arrivals.clocks[block], barriers);
    if (!complete.empty()) merge(arrivals.clocks[block], complete.back()[block]);
  }
  complete.push_back(std::move(arrivals.clocks));
}

std::deque<Flag>& signals_of(Scope scope, Unit from, Unit to, int64_t flag) {
  if (!grid.is_mixed()) fail("undefined", "", "only a kernel with a Cube and two vector cores has flags between them");
  return ai_core->signals[{scope, from, to, flag & (kCoreFlags - 1)}];
}

void send(Scope scope, pipe_t pipe, Unit to, int64_t flag) {
  auto& signals = signals_of(scope, core->unit, to, flag);
  if (!wait_for_cores([&] { return signals.size() < kMostSignals; })) {
    fail("undefined", "", "flag %d is sent to %s more than %zu times with no wait", int(flag), kUnitNames[to],
         kMostSignals);
  }
  signals.push_back({after_all_of(pipe), source_line});
}

void receive(Scope scope, pipe_t pipe, Unit from, int64_t flag) {
  require_pipe(pipe);
  auto& signals = signals_of(scope, from, core->unit, flag);
  if (!wait_for_cores([&] { return !signals.empty(); })) {
    fail("deadlock", "", "%s waits for flag %d, which %s does not send", kPipeNames[pipe], int(flag), kUnitNames[from]);
  }
  merge(core->known[pipe], signals.front().clock);
  signals.pop_front();
}

// Calls `exchange` with each core at the other end of a flag.
void with_partners(Scope scope, pipe_t pipe, int64_t flag, void (*exchange)(Scope, pipe_t, Unit, int64_t)) {
  if (core->unit == kCube && scope == Scope::kSubblock) fail("undefined", "", "only vector cores have subblock flags");
  if (core->unit != kCube && scope != Scope::kSubblock) return exchange(scope, pipe, kCube, flag);
  // The Cube's flags from 16 on are those of the second vector core.
  if (scope == Scope::kIntra) return exchange(scope, pipe, flag & kCoreFlags ? kSecondVector : kFirstVector, flag);
  for (Unit unit : {kFirstVector, kSecondVector}) exchange(scope, pipe, unit, flag);
}

}  // namespace

void reset_barriers() { std::fill_n(grid_barriers, std::size(grid_barriers), Barriers{}); }

bool is_after_barrier(const Clock& clock, int block, Agent agent, Time time) {
  for (size_t kind = 0; kind < std::size(grid_barriers); ++kind) {
    const Time passed = clock[kAgents + kind];
    if (passed && time <= grid_barriers[kind].complete[passed - 1][block][agent]) return true;
  }
  return false;
}

void finish_signals() {
  for (const auto& [key, signals] : ai_core->signals) {
    if (signals.empty()) continue;
    const auto [scope, from, to, flag] = key;
    source_line = signals.front().line;
    fail("undefined", "", "flag %d from %s to %s is never awaited", flag, kUnitNames[from], kUnitNames[to]);
  }
}

void asc_sync_inter_arrive(pipe_t pipe, int64_t flag) {
  if (pipe == PIPE_S) fail("undefined", "", "a core cannot arrive at a barrier on PIPE_S");
  flag &= kCoreFlags - 1;
  Arrivals& arrivals = arrivals_at(flag, core->phase_of_flag[flag].arrived++);
  merge(arrivals.clocks[block_idx], after_all_of(pipe));
  if (++arrivals.count == cores_at_barrier()) complete_barrier(arrivals);
}

void asc_sync_inter_wait(pipe_t pipe, int64_t flag) {
  require_pipe(pipe);
  flag &= kCoreFlags - 1;
  const Arrivals& arrivals = arrivals_at(flag, core->phase_of_flag[flag].passed++);
  if (!wait_for_cores([&] { return arrivals.number != 0; })) {
    fail("deadlock", "", "only %d of %d cores arrive at flag %d", arrivals.count, cores_at_barrier(), int(flag));
  }
  merge(core->known[pipe], grid_barriers[kind_of_barrier()].complete[arrivals.number - 1][block_idx]);
}

void asc_sync_subblock_arrive(pipe_t pipe, int64_t flag) { with_partners(Scope::kSubblock, pipe, flag, send); }
void asc_sync_subblock_wait(pipe_t pipe, int64_t flag) { with_partners(Scope::kSubblock, pipe, flag, receive); }
void asc_sync_block_arrive(pipe_t pipe, int64_t flag) { with_partners(Scope::kBlock, pipe, flag, send); }
void asc_sync_block_wait(pipe_t pipe, int64_t flag) { with_partners(Scope::kBlock, pipe, flag, receive); }
void asc_sync_intra_arrive(pipe_t pipe, int64_t flag) { with_partners(Scope::kIntra, pipe, flag, send); }
void asc_sync_intra_wait(pipe_t pipe, int64_t flag) { with_partners(Scope::kIntra, pipe, flag, receive); }

}  // namespace ascend_sim
