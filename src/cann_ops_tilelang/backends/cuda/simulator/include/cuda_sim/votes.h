// Instructions that combine a value of each lane, or of each thread of the block.
#pragma once

#include "cuda_sim/arithmetic.h"
#include "cuda_sim/threads.h"

namespace cuda_sim {

// The lanes in `mask` whose `bits` are those `wanted`.
inline uint lanes_with(uint mask, uint64_t bits, uint64_t wanted) {
  uint64_t all[32];
  uint found = gather(mask, bits, all);
  for (int lane = 0; lane < 32; ++lane) found &= ~(uint(found >> lane & 1 && all[lane] != wanted) << lane);
  return found;
}

template <typename T, typename Operation>
T reduce_lanes(uint mask, T value, Operation operation) {
  uint64_t all[32];
  for (uint others = gather(mask, bits_in(value), all) & ~(1u << lane()); others; others &= others - 1) {
    value = operation(value, *(T*)&all[__builtin_ctz(others)]);
  }
  return value;
}

}  // namespace cuda_sim

inline uint __ballot_sync(uint mask, bool holds) { return cuda_sim::lanes_with(mask, holds, true); }
inline int __any_sync(uint mask, bool holds) { return __ballot_sync(mask, holds) != 0; }
inline int __all_sync(uint mask, bool holds) { return __ballot_sync(mask, !holds) == 0; }

template <typename T>
uint __match_any_sync(uint mask, T value) {
  return cuda_sim::lanes_with(mask, cuda_sim::bits_in(value), cuda_sim::bits_in(value));
}

template <typename T>
uint __match_all_sync(uint mask, T value, int* are_equal) {
  *are_equal = __match_any_sync(mask, value) == mask;
  return *are_equal ? mask : 0;
}

#define CUDA_SIM_REDUX(name, result)                                             \
  template <typename T>                                                          \
  T __reduce_##name##_sync(uint mask, T value) {                                 \
    return cuda_sim::reduce_lanes(mask, value, [](T a, T b) { return result; }); \
  }

CUDA_SIM_REDUX(add, a + b)
CUDA_SIM_REDUX(max, a > b ? a : b)
CUDA_SIM_REDUX(min, a < b ? a : b)
CUDA_SIM_REDUX(and, a& b)
CUDA_SIM_REDUX(or, a | b)
CUDA_SIM_REDUX(xor, a ^ b)

inline int __syncthreads_count(bool holds) {
  cuda_sim::exchanged(cuda_sim::thread_number()) = holds;
  __syncthreads();
  int count = 0;
  for (uint thread = 0; thread < blockDim.x * blockDim.y * blockDim.z; ++thread) count += cuda_sim::exchanged(thread);
  __syncthreads();
  return count;
}

inline int __syncthreads_or(bool holds) { return __syncthreads_count(holds) != 0; }
inline int __syncthreads_and(bool holds) { return __syncthreads_count(!holds) == 0; }
