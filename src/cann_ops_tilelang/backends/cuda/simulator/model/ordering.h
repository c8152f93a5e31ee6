// Which accesses are ordered before what the running thread does next.
//
// An access is made by an actor, at a time. Barriers of the whole block and of a warp only move a time forward. Every
// other kind of synchronisation hands on a vector clock: for each actor, the time before which its accesses are done.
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

struct Clock {
  uint32_t now, block_start, barrier, warp_barriers[kMostThreads / kWarp];
  uint32_t settled;  // all that is earlier is ordered, whatever its actor
  bool has_asynchronous_actors;
};

extern Clock clock;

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

bool is_ordered(int actor, uint32_t time);

// Gives a thread what `view` knows.
void learn(int thread, const View& view);

// A view that knows only that an actor's accesses before `time` are done.
View view_of(int actor, uint32_t time);

void start_block();
void order_block();
void order_warp(int warp);

}  // namespace cuda_sim
