// What threads do together: barriers, shuffles, one product of tiles, TileLang's reductions, and atomics.
#pragma once

#include "cuda_sim/types.h"

namespace cuda_sim {

// Waits for `count` threads, or with 0 for the whole block, and orders their memory accesses.
void barrier(int number, int count);

// Waits for the lanes in `mask`, and returns the `bits` of lane `source`.
uint64_t shuffle(uint mask, uint64_t bits, int source);

// Waits for the lanes in `mask`, and orders their memory accesses.
void sync_warp(uint mask);

// Waits for the whole warp, and adds this lane's part of mma.m16n8k16, on bf16, to its four `sums`.
void multiply_tiles(float* sums, const uint* a, const uint* b);

// A word for each thread of the block, through which a reduction passes values from warp to warp.
uint64_t& exchanged(int thread);

int thread_number();
inline int lane() { return thread_number() % 32; }

template <typename T>
T shuffle_value(uint mask, T value, int source) {
  uint64_t bits = 0;
  *(T*)&bits = value;
  bits = shuffle(mask, bits, source);
  return *(T*)&bits;
}

}  // namespace cuda_sim

inline void __syncthreads() { cuda_sim::barrier(0, 0); }
inline void __syncwarp(uint mask = ~0u) { cuda_sim::sync_warp(mask); }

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

template <typename T>
T __shfl_down_sync(uint mask, T value, int distance, int width = 32) {
  const int lane = cuda_sim::lane();
  return cuda_sim::shuffle_value(mask, value, lane % width + distance < width ? lane + distance : lane);
}

template <typename T>
T __shfl_up_sync(uint mask, T value, int distance, int width = 32) {
  const int lane = cuda_sim::lane();
  return cuda_sim::shuffle_value(mask, value, lane % width >= distance ? lane - distance : lane);
}

// Every lane gets the largest value of the whole warp. A mask that leaves a lane out is a fault of the shuffle.
inline int __reduce_max_sync(uint mask, int value) {
  for (int distance = 16; distance; distance /= 2) {
    const int other = __shfl_xor_sync(mask, value, distance);
    value = other > value ? other : value;
  }
  return value;
}

template <typename T, typename U>
void AtomicAdd(T* address, U value, int memory_order = 0) {
  cuda_sim::check(cuda_sim::Access::kAtomic, "an atomic's address", address, address, sizeof(T), nullptr);
  *address = *address + T(value);
}

namespace tl {

enum class DataType { kBFloat16, kFloat32 };

template <DataType kA, DataType kB, DataType kSums, int kM, int kN, int kK, bool kTransposeA, bool kTransposeB>
  requires(kA == DataType::kBFloat16 && kB == kA && kM == 16 && kN == 8 && kK == 16 && !kTransposeA && kTransposeB)
void mma_sync(float* sums, const uint* a, const uint* b) {
  cuda_sim::multiply_tiles(sums, a, b);
}

template <int kNumber, int kCount>
void __sync_thread_partial() {
  cuda_sim::barrier(kNumber, kCount);
}

template <int kCount>
struct NamedBarrier {
  static void sync() { cuda_sim::barrier(1, kCount); }
};

// Over the threads `kStep` apart in each run of `kThreads`. TileLang may add them up in another order.
template <typename Operation, int kThreads, int kStep, int kFirst = 0, typename Barrier = NamedBarrier<0>>
struct AllReduce {
  template <typename T>
  static T run(T value, T* workspace = nullptr) {
    const int thread = cuda_sim::thread_number() - kFirst;
    for (int distance = kThreads / 2; distance >= kStep; distance /= 2) {
      if (distance < 32) {
        value = Operation()(value, __shfl_xor_sync(~0u, value, distance));
        continue;
      }
      Barrier::sync();
      *(T*)&cuda_sim::exchanged(thread) = value;
      Barrier::sync();
      value = Operation()(value, *(T*)&cuda_sim::exchanged(thread ^ distance));
    }
    return value;
  }
};

}  // namespace tl
