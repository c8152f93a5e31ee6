// Mathematics on fp16 and bf16. Each function computes in fp32 and rounds once.
#pragma once

#include "cuda_sim/arithmetic.h"

// In place of <limits>, which no kernel includes.
namespace std {

template <typename T>
struct numeric_limits {
  static T infinity() { return T(CUDART_INF_F); }
  static T quiet_NaN() { return T(CUDART_NAN_F); }
};

}  // namespace std

// clang-format off
#define CUDA_SIM_HALF_OF_ONE(name) template <typename T> T h##name(T x) { return T(name##f(x)); }
#define CUDA_SIM_HALF_OF_TWO(name) template <typename T, typename U> T h##name(T x, U y) { return T(name##f(x, y)); }
CUDA_SIM_FUNCTIONS_OF_ONE(CUDA_SIM_HALF_OF_ONE)
CUDA_SIM_FUNCTIONS_OF_TWO(CUDA_SIM_HALF_OF_TWO)
CUDA_SIM_HALF_OF_ONE(rsqrt)
CUDA_SIM_HALF_OF_TWO(ldexp)

template <typename T> T hrcp(T x) { return T(1 / float(x)); }
template <typename T> T __habs(T x) { return hfabs(x); }
template <typename T> T __hadd_rn(T a, T b) { return a + b; }
template <typename T> T __hsub_rn(T a, T b) { return a - b; }
template <typename T> T __hmul_rn(T a, T b) { return a * b; }
template <typename T> T __hdiv(T a, T b) { return a / b; }
template <typename T> T __hfma(T a, T b, T c) { return T(fmaf(a, b, c)); }
template <typename T> T __hmax(T a, T b) { return max(a, b); }
template <typename T> T __hmin(T a, T b) { return min(a, b); }
template <typename T> T __hmax_nan(T a, T b) { return a != a ? a : b != b ? b : max(a, b); }
template <typename T> T __hmin_nan(T a, T b) { return a != a ? a : b != b ? b : min(a, b); }
// clang-format on

// These two work on the bits, so they keep a NaN's payload, and a `to` that is wider keeps its precision.
template <typename T, typename U>
T hcopysign(T x, U sign) {
  return T::bitcast((x.bits & 0x7fff) | (copysign(1, sign) < 0) << 15);
}

template <typename T, typename U>
T hnextafter(T x, U to) {
  if (isnan(x) || isnan(to)) return T(CUDART_NAN_F);
  if (double(x) == double(to)) return hcopysign(x, to);
  if (x == 0) return hcopysign(T::bitcast(1), to);
  return T::bitcast(x.bits + ((double(x) < double(to)) == (x > 0) ? 1 : -1));
}

namespace tl {

// TileLang has NaN win only in 16 bits.
CUDA_SIM_OPERATION(MaxOpNan, max2_nan, sizeof a == 2 ? __hmax_nan(a, b) : max(a, b))
CUDA_SIM_OPERATION(MinOpNan, min2_nan, sizeof a == 2 ? __hmin_nan(a, b) : min(a, b))

}  // namespace tl
