// The vector clocks behind ordering.h.
#include "ordering.h"

#include <algorithm>
#include <bit>

#include "history.h"

namespace cuda_sim {

Clock clock;

namespace {

View views[kMostThreads];
bool has_views;

void merge_into(Times& times, const Times& other) {
  for (int actor = 0; actor < kActors; ++actor) times[actor] = std::max(times[actor], other[actor]);
}

// The threads that pass a barrier together ask for the same merge, and so go on sharing one view.
View merged(const View& a, const View& b) {
  static struct {
    View a, b, result;
  } recent[8];
  static size_t next;
  if (!a || !b || a == b) return a ? a : b;
  for (const auto& merge : recent) {
    if (merge.a == a && merge.b == b) return merge.result;
  }
  auto times = std::make_shared<Times>(*a);
  merge_into(*times, *b);
  return (recent[next++ % std::size(recent)] = {a, b, *times == *b ? b : *times == *a ? a : times}).result;
}

void share_views(int first, int count) {
  if (!has_views) return;
  View common;
  for (const View& view : std::span(views + first, count)) common = merged(common, view);
  std::fill_n(views + first, count, common);
}

bool knows(int thread, const Clock& then, const View& view, int actor, uint32_t time) {
  const int warp = thread / kWarp;
  if (time < then.settled || actor == thread) return true;
  if (actor < kMostThreads && (time < then.barrier || (actor / kWarp == warp && time < then.warp_barriers[warp]))) {
    return true;
  }
  return view && time < (*view)[actor];
}

}  // namespace

void Signal::arrive() {
  const int thread = thread_number(), warp = thread / kWarp;
  if (views[thread] && views[thread] != last_merged_) merge_into(times_, *(last_merged_ = views[thread]));
  for (uint32_t& time : std::span(&times_[warp * kWarp], kWarp)) time = std::max(time, clock.warp_barriers[warp]);
  times_[thread] = ++clock.now;
}

bool is_ordered(int actor, uint32_t time) {
  return time < clock.block_start || knows(thread_number(), clock, views[thread_number()], actor, time);
}

bool Standpoint::follows(int actor, uint32_t time) const {
  return clock.block_start <= time && time < clock.now && knows(thread, clock, view, actor, time);
}

Standpoint take_standpoint() {
  ++clock.now;
  return {thread_number(), clock, views[thread_number()]};
}

void learn(int thread, const View& view) {
  has_views = true;
  views[thread] = merged(views[thread], view);
}

View view_of(int actor, uint32_t time) {
  auto times = std::make_shared<Times>();
  (*times)[actor] = time;
  return times;
}

void start_block() {
  if (std::exchange(has_views, false)) std::ranges::fill(views, nullptr);
  clock.has_asynchronous_actors = false;
  order_block();
  clock.block_start = clock.now;
}

void order_grid() {
  clock.grid_barrier = ++clock.now;
  clock.remembered = 0;
}

void order_block() {
  share_views(0, thread_count);
  clock.barrier = ++clock.now;
  if (!clock.has_asynchronous_actors && !clock.remembered) {
    clock.settled = clock.now;
    forget_earlier_accesses();
  }
}

void order_warp(int warp) {
  share_views(warp * kWarp, kWarp);
  clock.warp_barriers[warp] = ++clock.now;
}

void order_lanes(int warp, uint lanes) {
  std::vector<int> threads;
  for (; lanes; lanes &= lanes - 1) threads.push_back(warp * kWarp + std::countr_zero(lanes));
  auto times = std::make_shared<Times>();
  for (int thread : threads) (*times)[thread] = ++clock.now;
  View common = times;
  for (int thread : threads) common = merged(common, views[thread]);
  for (int thread : threads) learn(thread, common);
}

}  // namespace cuda_sim
