// Which accesses are ordered before what the running thread does next.
//
// An access is made by an actor, at a time. Barriers of the whole block and of a warp only move a time forward. Every
// other kind of synchronisation hands on a vector clock: for each actor, the time before which its accesses are done.
// Blocks never run at the same time, so an access's time also tells its block. atomics.h orders those of two blocks.
#pragma once

#include <array>

#include "launch.h"

namespace cuda_sim {

inline constexpr int kMostMbarriers = 256;

// The threads are the first actors. The others work while the threads go on, and no barrier waits for them.
enum Actor : int {
  kProducts = kMostThreads,                         // for each warpgroup, its wgmma
  kStores = kProducts + kMostThreads / kWarpgroup,  // for each warp, its TMA stores
  kLoads = kStores + kMostThreads / kWarp,          // for each mbarrier, the copies that complete on it
  kCopies = kLoads + kMostMbarriers,                // cp.async, until its thread waits and takes the write over
  kActors
};

using Times = std::array<uint32_t, kActors>;
using View = std::shared_ptr<const Times>;  // shared by the threads that know the same; null knows nothing

// The start of a launch counts as a barrier of its grid. Time 0 is never.
inline constexpr uint32_t kLaunchTime = 1;

struct Clock {
  uint32_t now, grid_barrier, block_start, barrier, warp_barriers[kMostThreads / kWarp];
  uint32_t settled;     // within a block, all that is earlier is ordered, whatever its actor
  uint32_t remembered;  // if not 0, the start of the first block that released: no later access is forgotten
  bool has_asynchronous_actors;
};

extern Clock clock;

// What one thread knew of its own block at some time.
struct Standpoint {
  int thread;
  Clock clock;
  View view;

  bool follows(int actor, uint32_t time) const;
};

// That of the running thread, after all that it has done.
Standpoint take_standpoint();

// What the threads that arrive at a barrier tell those that wait there.
class Signal {
 public:
  void arrive();
  void complete(int actor) { times_[actor] = ++clock.now; }
  View view() const { return std::make_shared<Times>(times_); }

 private:
  Times times_ = {};
  View last_merged_;
};

// Whether the running thread follows an access, taken as one of its own block.
bool is_ordered(int actor, uint32_t time);

// Gives a thread what `view` knows.
void learn(int thread, const View& view);

// A view that knows only that an actor's accesses before `time` are done.
View view_of(int actor, uint32_t time);

void start_block();
void order_grid();
void order_block();
void order_warp(int warp);
void order_lanes(int warp, uint lanes);

}  // namespace cuda_sim
