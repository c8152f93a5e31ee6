// Flags, barriers and mutexes: everything that orders one pipe or core after another.
#include "core.h"

namespace ascend_sim {
namespace {

int core_count;
std::vector<int> arrivals[kCoreFlags];  // how many cores have reached each use of a flag

void merge(Clock& clock, const Clock& other) {
  for (int pipe = 0; pipe < kPipes; ++pipe) clock[pipe] = std::max(clock[pipe], other[pipe]);
}

// Returns what is complete once everything issued to `pipe` so far is.
Clock after_all_of(pipe_t pipe) {
  issue(pipe);
  Clock clock = core->known[pipe];
  clock[pipe] = core->now;
  return clock;
}

std::optional<Flag>& flag_of(pipe_t from, pipe_t to, event_t event) {
  if (from == PIPE_ALL || to == PIPE_ALL) fail("undefined", "", "a flag cannot name PIPE_ALL");
  if (event < 0 || event >= kEvents) fail("undefined", "", "event %d is outside 0 to %d", event, kEvents - 1);
  return core->flags[from][to][event];
}

Mutex& mutex_of(pipe_t pipe, int id, asc_mutex_execute_mode mode) {
  if (mode != ASC_LOCK_BLOCK) unmodelled("ASC_LOCK_NON_BLOCK");
  if (pipe == PIPE_ALL) fail("undefined", "", "a mutex cannot name PIPE_ALL");
  if (id < 0 || id >= kMutexes) fail("undefined", "", "mutex %d is outside 0 to %d", id, kMutexes - 1);
  return core->mutexes[id];
}

}  // namespace

void issue(pipe_t pipe) {
  // The scalar pipe issues every operation, so what it has waited for holds for all.
  merge(core->known[pipe], core->known[PIPE_S]);
  ++core->now;
}

void start_core() {
  static_cast<Control&>(*core) = {};
  ++core->now;
  asc_sync();
}

void finish_core() {
  for (int from = 0; from < kPipes; ++from) {
    for (int to = 0; to < kPipes; ++to) {
      for (int event = 0; event < kEvents; ++event) {
        if (const auto& flag = core->flags[from][to][event]) {
          source_line = flag->line;
          fail("undefined", "", "flag %d from %s to %s is never awaited", event, kPipeNames[from], kPipeNames[to]);
        }
      }
    }
  }
  for (int id = 0; id < kMutexes; ++id) {
    if (core->mutexes[id].held) fail("undefined", "", "mutex %d is never unlocked", id);
  }
}

VectorFunction::VectorFunction() {
  core->known[PIPE_V][PIPE_V] = core->now;  // the hardware orders one vector function after another
  issue(PIPE_V);
  core->scalar_pipe = PIPE_V;
}

VectorFunction::~VectorFunction() { core->scalar_pipe = PIPE_S; }

void asc_sync_notify(pipe_t from, pipe_t to, event_t event) {
  auto& flag = flag_of(from, to, event);
  if (flag) {
    fail("undefined", "", "flag %d from %s to %s is still set from line %d", event, kPipeNames[from], kPipeNames[to],
         flag->line);
  }
  flag = Flag{after_all_of(from), source_line};
}

void asc_sync_wait(pipe_t from, pipe_t to, event_t event) {
  auto& flag = flag_of(from, to, event);
  if (!flag)
    fail("deadlock", "", "%s waits for flag %d, which %s has not set", kPipeNames[to], event, kPipeNames[from]);
  merge(core->known[to], flag->clock);
  flag.reset();
}

void asc_sync_pipe(pipe_t pipe) {
  if (pipe == PIPE_S) fail("undefined", "", "asc_sync_pipe does not take PIPE_S");
  if (pipe == PIPE_ALL) return asc_sync();
  core->known[pipe] = after_all_of(pipe);
}

void asc_sync() {
  for (Clock& clock : core->known) clock.fill(core->now);
}

void asc_lock(pipe_t pipe, int id, asc_mutex_execute_mode mode) {
  Mutex& mutex = mutex_of(pipe, id, mode);
  if (mutex.held) fail("deadlock", "", "mutex %d is still held by %s", id, kPipeNames[mutex.last_pipe]);
  // A mutex does not order a pipe after itself.
  if (mutex.last_pipe != pipe) merge(core->known[pipe], mutex.clock);
  mutex.last_pipe = pipe;
  mutex.held = true;
}

void asc_unlock(pipe_t pipe, int id, asc_mutex_execute_mode mode) {
  Mutex& mutex = mutex_of(pipe, id, mode);
  if (!mutex.held || mutex.last_pipe != pipe) fail("undefined", "", "%s does not hold mutex %d", kPipeNames[pipe], id);
  merge(mutex.clock, after_all_of(pipe));
  mutex.held = false;
}

void reset_core_barriers(int cores) {
  core_count = cores;
  for (auto& uses : arrivals) uses.clear();
}

void asc_sync_inter_arrive(pipe_t pipe, int64_t flag) {
  if (pipe == PIPE_S || pipe == PIPE_ALL) fail("undefined", "", "a core arrives on V, MTE2 or MTE3 only");
  flag &= kCoreFlags - 1;
  const size_t use = core->phase_of_flag[flag].arrived++;
  if (use == arrivals[flag].size()) arrivals[flag].push_back(0);
  ++arrivals[flag][use];
  ++core->phase.arrived;
}

void asc_sync_inter_wait(pipe_t, int64_t flag) {
  flag &= kCoreFlags - 1;
  const size_t use = core->phase_of_flag[flag].passed++;
  const auto arrived = [&] { return use < arrivals[flag].size() ? arrivals[flag][use] : 0; };
  if (!wait_for_cores([&] { return arrived() == core_count; })) {
    fail("deadlock", "", "only %d of %d cores arrive at flag %d", arrived(), core_count, int(flag));
  }
  ++core->phase.passed;
}

}  // namespace ascend_sim
