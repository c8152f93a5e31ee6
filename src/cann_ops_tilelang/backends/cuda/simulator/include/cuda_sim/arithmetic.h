// Functions of numbers. The transcendental ones are the host's, so their last bits may differ from the device's.
#pragma once

#include "cuda_sim/types.h"

#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")

// Declared here, because <cmath> takes longer to parse than most kernels.
extern "C" {
float ceilf(float), cosf(float), erff(float), exp2f(float), expf(float), fabsf(float), floorf(float), log1pf(float),
    log2f(float), logf(float), nearbyintf(float), roundf(float), sinf(float), sqrtf(float), tanhf(float), truncf(float);
float copysignf(float, float), fmaxf(float, float), fminf(float, float), powf(float, float), fmaf(float, float, float);
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }

namespace cuda_sim {

// Whether this is the NaN with which unwritten memory starts.
template <typename T>
bool is_poison(T value) {
  constexpr uint64_t kOnes = ~uint64_t(0);
  return value != value && !__builtin_memcmp(&value, &kOnes, sizeof value);
}

}  // namespace cuda_sim

// Of a NaN and a number, both give the number. But poison wins, so that a maximum that was never started is wrong.
template <typename T, typename U>
auto max(T a, U b) {
  return cuda_sim::is_poison(b) || (a != a ? !cuda_sim::is_poison(a) : b > a) ? b : a;
}

template <typename T, typename U>
auto min(T a, U b) {
  return cuda_sim::is_poison(b) || (a != a ? !cuda_sim::is_poison(a) : b < a) ? b : a;
}

inline uint __vmaxu2(uint a, uint b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }

inline uint __byte_perm(uint low, uint high, uint picks) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint picked = 0;
  for (int i = 0; i < 4; ++i) picked |= uint(bytes >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}

namespace tl {

#define CUDA_SIM_OPERATION(Name, pairwise, result) \
  struct Name {                                    \
    template <typename T>                          \
    T operator()(T a, T b) const {                 \
      return result;                               \
    }                                              \
  };                                               \
  template <typename Pair>                         \
  Pair pairwise(Pair a, Pair b) {                  \
    return {Name()(a.x, b.x), Name()(a.y, b.y)};   \
  }

CUDA_SIM_OPERATION(SumOp, add2, a + b)
CUDA_SIM_OPERATION(SubOp, sub2, a - b)
CUDA_SIM_OPERATION(MulOp, mul2, a* b)
CUDA_SIM_OPERATION(MaxOp, max2, max(a, b))
CUDA_SIM_OPERATION(MinOp, min2, min(a, b))

template <typename T>
cuda_sim::Two<T> fma2(cuda_sim::Two<T> a, cuda_sim::Two<T> b, cuda_sim::Two<T> c) {
  return {T(fmaf(a.x, b.x, c.x)), T(fmaf(a.y, b.y, c.y))};
}

}  // namespace tl
