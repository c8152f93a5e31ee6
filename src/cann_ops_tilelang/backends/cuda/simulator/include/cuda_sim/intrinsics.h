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
inline float __frsqrt_rn(float x) { return rsqrt(x); }

// A kernel is not optimised, so the operation stays between the two changes of mode.
#define CUDA_SIM_ROUNDED(T, name, rounding, parameters, operation) \
  inline T name parameters { \
    cuda_sim::set_rounding(cuda_sim::Rounding::rounding); \
    const T result = operation; \
    cuda_sim::set_rounding(cuda_sim::Rounding::kNearestEven); \
    return result; \
  }
#define CUDA_SIM_IN_EACH_MODE(T, name, parameters, operation) \
  inline T name##_rn parameters { return operation; } \
  CUDA_SIM_ROUNDED(T, name##_rd, kFloor, parameters, operation) \
  CUDA_SIM_ROUNDED(T, name##_ru, kCeil, parameters, operation) \
  CUDA_SIM_ROUNDED(T, name##_rz, kTruncate, parameters, operation)
#define CUDA_SIM_IEEE(T, prefix, suffix) \
  CUDA_SIM_IN_EACH_MODE(T, prefix##add, (T a, T b), a + b) \
  CUDA_SIM_IN_EACH_MODE(T, prefix##sub, (T a, T b), a - b) \
  CUDA_SIM_IN_EACH_MODE(T, prefix##mul, (T a, T b), a * b) \
  CUDA_SIM_IN_EACH_MODE(T, prefix##div, (T a, T b), a / b) \
  CUDA_SIM_IN_EACH_MODE(T, prefix##rcp, (T x), 1 / x) \
  CUDA_SIM_IN_EACH_MODE(T, prefix##sqrt, (T x), sqrt##suffix(x)) \
  CUDA_SIM_IN_EACH_MODE(T, __fma##suffix, (T a, T b, T c), fma##suffix(a, b, c))

CUDA_SIM_IEEE(float, __f, f)
CUDA_SIM_IEEE(double, __d, )

inline int __popc(uint x) { return __builtin_popcount(x); }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(int64_t x) { return __builtin_ffsll(x); }
inline int __clz(uint x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(uint64_t x) { return x ? __builtin_clzll(x) : 64; }

// The place of the `offset`-th set bit from `base` on, or downwards if that is negative; all ones if there is none.
inline uint __fns(uint mask, uint base, int offset) {
  if (!offset) return mask >> base & 1 ? base : ~0u;
  for (const int step = offset > 0 ? 1 : -1; base < 32; base += step) {
    if (mask >> base & 1 && !(offset -= step)) return base;
  }
  return ~0u;
}

namespace tl {

inline float fast_rcp(float x) { return 1 / x; }
template <typename T> T fast_max(T a, T b) { return max(a, b); }
template <typename T> T fast_min(T a, T b) { return min(a, b); }
template <typename T> T RoundTiesAwayFromZero(T x) { return T(round(x)); }
template <typename Pair> Pair abs2(Pair a) { return {hfabs(a.x), hfabs(a.y)}; }
// clang-format on

// Ties go to even.
template <bool kSaturates>
tfloat32_t __tl_cvt_f32_to_tf32_rn(float x) {
  static_assert(!kSaturates, "the saturating conversion to tf32 of sm_100 is not modelled");
  const uint bits = __builtin_bit_cast(uint, x);
  return tfloat32_t::bitcast((isnan(x) ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu);
}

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
