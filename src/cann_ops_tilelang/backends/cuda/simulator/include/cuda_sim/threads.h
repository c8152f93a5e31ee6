// What threads do together: barriers and shuffles.
#pragma once

#include "cuda_sim/types.h"

namespace cuda_sim {

// Arrives at a barrier for `count` threads, or with 0 for the whole block. It orders their memory accesses.
void barrier(int number, int count, bool waits = true);

// Waits for the lanes in `mask`, and takes the `bits` of lane `source`. Returns whether that lane took part.
bool shuffle(uint mask, uint64_t& bits, int source, bool needs_source);

// The lanes that run this instruction together.
uint active_lanes();

// Waits for the lanes in `mask`, and fills in `all` of their `bits`. Returns those of them that have not ended.
uint gather(uint mask, uint64_t bits, uint64_t* all);

// Waits for the lanes in `mask`, and orders their memory accesses.
void sync_warp(uint mask);

// Waits for the whole warp, and is true for one lane.
bool elect();

// A word for each thread of the block, through which a reduction passes values from warp to warp.
uint64_t& exchanged(int thread);

int thread_number();
inline int lane() { return thread_number() % 32; }

template <typename T>
uint64_t bits_in(T value) {
  static_assert(sizeof value <= 8, "a warp's operation on more than 64 bits is not modelled");
  uint64_t bits = 0;
  *(T*)&bits = value;
  return bits;
}

template <typename T>
T shuffle_value(uint mask, T value, int source, bool needs_source = true) {
  uint64_t bits = bits_in(value);
  if (shuffle(mask, bits, source, needs_source)) return *(T*)&bits;
  T undefined[1];
  poison(undefined);
  return undefined[0];
}

}  // namespace cuda_sim

inline void __syncthreads() { cuda_sim::barrier(0, 0); }
inline void __syncwarp(uint mask = ~0u) { cuda_sim::sync_warp(mask); }
inline uint __activemask() { return cuda_sim::active_lanes(); }
inline void __nanosleep(uint nanoseconds) {}

// A warp is cut into groups of `width` lanes. A lane whose source lies beyond its group keeps its value.
template <typename T>
T __shfl_sync(uint mask, T value, int source, int width = 32) {
  return cuda_sim::shuffle_value(mask, value, (cuda_sim::lane() & -width) + (source & (width - 1)));
}

template <typename T>
T __shfl_xor_sync(uint mask, T value, int flipped, int width = 32) {
  const int lane = cuda_sim::lane(), source = lane ^ flipped;
  return cuda_sim::shuffle_value(mask, value, source / width > lane / width ? lane : source);
}

// A tree over part of a warp shifts values in from lanes that take no part, and drops them. So those are only poison.
template <typename T>
T __shfl_down_sync(uint mask, T value, int distance, int width = 32) {
  const int lane = cuda_sim::lane();
  return cuda_sim::shuffle_value(mask, value, lane % width + distance < width ? lane + distance : lane, false);
}

template <typename T>
T __shfl_up_sync(uint mask, T value, int distance, int width = 32) {
  const int lane = cuda_sim::lane();
  return cuda_sim::shuffle_value(mask, value, lane % width >= distance ? lane - distance : lane, false);
}

namespace tl {

inline void __sync_thread_partial(int number = 0, int count = 0) { cuda_sim::barrier(number, count); }
inline void __named_barrier_arrive(int number, int count) { cuda_sim::barrier(number, count, false); }

}  // namespace tl
