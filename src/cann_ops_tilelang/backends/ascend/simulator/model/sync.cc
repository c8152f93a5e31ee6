// Flags, barriers and mutexes: what orders one pipe after another inside a core.
#include "core.h"

namespace ascend_sim {
namespace {

constexpr int kEvents = 8;

std::tuple<pipe_t, pipe_t, int> key_of_flag(pipe_t from, pipe_t to, event_t event) {
  require_pipe(from);
  require_pipe(to);
  if (event < 0 || event >= kEvents) fail("undefined", "", "event %d is outside 0 to %d", event, kEvents - 1);
  return {from, to, event};
}

Mutex& mutex_of(pipe_t pipe, int id) {
  require_pipe(pipe);
  if (id < 0 || id >= kMutexes) fail("undefined", "", "mutex %d is outside 0 to %d", id, kMutexes - 1);
  return core->mutexes[id];
}

}  // namespace

std::string name_of(Agent agent) {
  const std::string pipe = kPipeNames[agent % kPipes];
  return agent / kPipes == core->unit ? pipe : pipe + " of " + kUnitNames[agent / kPipes];
}

void require_pipe(pipe_t pipe) {
  if (pipe == PIPE_ALL) fail("undefined", "", "a flag or mutex cannot name PIPE_ALL");
  const bool is_of_cube = pipe >= PIPE_M, is_of_both = pipe == PIPE_S || pipe == PIPE_MTE2;
  if (!is_of_both && is_of_cube != (core->unit == kCube)) {
    fail("undefined", "", "%s has no pipe %s", is_of_cube ? "a vector core" : "the Cube", kPipeNames[pipe]);
  }
}

void issue(pipe_t pipe) {
  ++now;
  if (pipe == PIPE_S) return;
  require_pipe(pipe);
  // The scalar pipe issues every operation, so what it has waited for holds for all.
  merge(core->known[pipe], core->known[PIPE_S]);
}

Clock after_all_of(pipe_t pipe) {
  issue(pipe);
  Clock clock = core->known[pipe];
  clock[core->agent(pipe)] = now;
  return clock;
}

void start_core(Unit unit) {
  Core& started = ai_core->cores[unit] = {.unit = unit};
  for (Clock& clock : started.known) std::fill_n(clock.begin(), kAgents, now);
}

void finish_core() {
  for (const auto& [key, flag] : core->flags) {
    const auto [from, to, event] = key;
    source_line = flag.line;
    fail("undefined", "", "flag %d from %s to %s is never awaited", event, kPipeNames[from], kPipeNames[to]);
  }
  for (int id = 0; id < kMutexes; ++id) {
    if (core->mutexes[id].held) fail("undefined", "", "mutex %d is never unlocked", id);
  }
}

void asc_sync_notify(pipe_t from, pipe_t to, event_t event) {
  const auto key = key_of_flag(from, to, event);
  const auto [flag, is_new] = core->flags.try_emplace(key, Flag{after_all_of(from), source_line});
  if (!is_new) {
    fail("undefined", "", "flag %d from %s to %s is still set from line %d", event, kPipeNames[from], kPipeNames[to],
         flag->second.line);
  }
}

void asc_sync_wait(pipe_t from, pipe_t to, event_t event) {
  const auto flag = core->flags.extract(key_of_flag(from, to, event));
  if (!flag) {
    fail("deadlock", "", "%s waits for flag %d, which %s has not set", kPipeNames[to], event, kPipeNames[from]);
  }
  merge(core->known[to], flag.mapped().clock);
}

void asc_sync_pipe(pipe_t pipe) {
  if (pipe == PIPE_S) fail("undefined", "", "asc_sync_pipe does not take PIPE_S");
  if (pipe == PIPE_ALL) return asc_sync();
  core->known[pipe] = after_all_of(pipe);
}

void asc_sync() {
  Clock all = {};
  for (const Clock& clock : core->known) merge(all, clock);
  std::fill_n(all.begin() + core->agent(PIPE_S), kPipes, now);
  std::fill_n(core->known, kPipes, all);
}

// Where TileLang runs out of flags, it notifies with a mutex that does not block, and waits with one that does.
void asc_lock(pipe_t pipe, int id, asc_mutex_execute_mode mode) {
  Mutex& mutex = mutex_of(pipe, id);
  if (mutex.held) fail("deadlock", "", "mutex %d is still held by %s", id, kPipeNames[mutex.last_pipe]);
  // A mutex does not order a pipe after itself.
  if (std::exchange(mutex.last_pipe, pipe) != pipe) mutex.before_last_pipe = mutex.clock;
  if (mode == ASC_LOCK_BLOCK) merge(core->known[pipe], mutex.before_last_pipe);
  mutex.mode = mode;
  mutex.held = true;
}

void asc_unlock(pipe_t pipe, int id, asc_mutex_execute_mode mode) {
  Mutex& mutex = mutex_of(pipe, id);
  if (!mutex.held || mutex.last_pipe != pipe) fail("undefined", "", "%s does not hold mutex %d", kPipeNames[pipe], id);
  if (mutex.mode != mode) fail("undefined", "", "mutex %d was locked in the other mode", id);
  merge(mutex.clock, after_all_of(pipe));
  mutex.held = false;
}

}  // namespace ascend_sim
