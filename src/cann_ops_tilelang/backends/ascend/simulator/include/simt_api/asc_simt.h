// Stands in for CANN's SIMT API. model/simt.cc runs the threads.
#pragma once

#include "ascend_sim/core_api.h"
#include "ascend_sim/math.h"
#include "ascend_sim/short_vectors.h"

namespace ascend_sim {

namespace cce {
struct dim3 {
  uint32_t x, y, z;

  dim3(uint32_t x = 1, uint32_t y = 1, uint32_t z = 1) : x(x), y(y), z(z) {}
};
}  // namespace cce

extern cce::dim3 threadIdx;

void run_threads(cce::dim3 extent, void (*thread)(void*), void* closure);

template <auto kFunction, typename... Arguments>
void asc_vf_call(cce::dim3 extent, Arguments... arguments) {
  auto thread = [&] { kFunction(arguments...); };
  run_threads(extent, [](void* closure) { (*static_cast<decltype(thread)*>(closure))(); }, &thread);
}

void asc_syncthreads();

// Here a thread's stores are seen at once.
inline void asc_threadfence() {}

inline constexpr int kWarpSize = 32;

// What the threads of a warp gave to one collective call.
struct WarpValues {
  Argument values[kWarpSize];
  uint32_t present;
};

const WarpValues& exchange_bits(uint64_t bits, int& lane);

int laneid();
uint32_t asc_ballot(bool vote);
inline uint32_t asc_activemask() { return asc_ballot(true); }

template <typename T>
const WarpValues& exchange(T value, int& lane) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  return exchange_bits(bits, lane);
}

template <typename T>
T asc_shfl_xor(T value, int lane_mask) {
  int lane;
  const WarpValues& warp = exchange(value, lane);
  const int other = lane ^ lane_mask;
  if (other >= kWarpSize || !(warp.present >> other & 1)) unmodelled("a shuffle from a thread that takes no part");
  return warp.values[other];
}

// Combines neighbours as a binary tree, over the threads that take part.
template <typename T, typename Combine>
T reduce_warp(T value, Combine combine) {
  static_assert(sizeof(T) == 4 || std::is_same_v<T, half>, "a warp reduces int32, uint32, float and half only");
  int lane;
  WarpValues warp = exchange(value, lane);
  for (int step = 1; step < kWarpSize; step *= 2) {
    for (int left = 0; left < kWarpSize; left += 2 * step) {
      if (!(warp.present >> (left + step) & 1)) continue;
      const T right = warp.values[left + step];
      const T result = warp.present >> left & 1 ? T(combine(warp.values[left], right)) : right;
      __builtin_memcpy(&warp.values[left], &result, sizeof(T));
      warp.present |= 1u << left;
    }
  }
  return warp.values[0];
}

template <typename T>
T asc_reduce_add(T value) {
  return reduce_warp(value, [](T a, T b) { return a + b; });
}

template <typename T>
T asc_reduce_max(T value) {
  return reduce_warp(value, max<T, T>);
}

template <typename T>
T asc_reduce_min(T value) {
  return reduce_warp(value, min<T, T>);
}

void check_atomic(const void* address, size_t bytes);

template <typename T, typename Combine>
T update_atomically(T* address, T value, Combine combine) {
  check_atomic(address, sizeof(T));
  const T old = *address;
  *address = combine(old, value);
  return old;
}

template <typename T>
T asc_atomic_add(T* address, std::type_identity_t<T> value) {
  return update_atomically(address, value, [](T a, T b) { return a + b; });
}

template <typename T>
T asc_atomic_max(T* address, std::type_identity_t<T> value) {
  return update_atomically(address, value, max<T, T>);
}

template <typename T>
T asc_atomic_min(T* address, std::type_identity_t<T> value) {
  return update_atomically(address, value, min<T, T>);
}

}  // namespace ascend_sim
