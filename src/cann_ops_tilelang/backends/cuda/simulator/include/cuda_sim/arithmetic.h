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

// Of a NaN and a number, both give the number.
template <typename T, typename U>
auto max(T a, U b) {
  return a != a || b > a ? b : a;
}

template <typename T, typename U>
auto min(T a, U b) {
  return a != a || b < a ? b : a;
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
