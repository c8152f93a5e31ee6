// The rarer functions of numbers and bits. Those that are approximate on a GPU are exact here.
#pragma once

#include "cuda_sim/halves.h"

// clang-format off
// The C library has functions of these names, so they are macros.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __powf powf

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrt(x); }

inline int __popc(uint x) { return __builtin_popcount(x); }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(int64_t x) { return __builtin_ffsll(x); }
inline int __clz(uint x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(uint64_t x) { return x ? __builtin_clzll(x) : 64; }

namespace tl {

inline float fast_rcp(float x) { return 1 / x; }
template <typename T> T fast_max(T a, T b) { return max(a, b); }
template <typename T> T fast_min(T a, T b) { return min(a, b); }
template <typename T> T RoundTiesAwayFromZero(T x) { return T(round(x)); }
template <typename Pair> Pair abs2(Pair a) { return {hfabs(a.x), hfabs(a.y)}; }
// clang-format on

// PTX's min.NaN.xorsign.abs: the smaller magnitude, with the sign of the product.
CUDA_SIM_OPERATION(ClampOp, clamp_symmetric2,
                   T(copysignf(__hmin_nan(fabsf(a), fabsf(b)), copysignf(1, a) * copysignf(1, b))))

template <typename T>
T clamp_symmetric(T x, T limit) {
  return ClampOp()(x, limit);
}

template <int kPower, typename T>
T pow_of_int(T x) {
  T product = x;
  for (int factors = 1; factors < kPower; ++factors) product = product * x;
  return product;
}

}  // namespace tl
