// Functions of numbers. The transcendental ones are the host's, so their last bits may differ from the device's.
#pragma once

#include "cuda_sim/types.h"

#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")

// clang-format off
#define CUDA_SIM_FUNCTIONS_OF_ONE(DO) \
  DO(acos) DO(acosh) DO(asin) DO(asinh) DO(atan) DO(atanh) DO(ceil) DO(cos) DO(cosh) DO(erf) DO(exp) DO(exp10) \
  DO(exp2) DO(expm1) DO(fabs) DO(floor) DO(log) DO(log10) DO(log1p) DO(log2) DO(nearbyint) DO(rint) DO(round) DO(sin) \
  DO(sinh) DO(sqrt) DO(tan) DO(tanh) DO(trunc)
#define CUDA_SIM_FUNCTIONS_OF_TWO(DO) DO(atan2) DO(fmax) DO(fmin) DO(fmod) DO(hypot) DO(pow)

// Declared here, because <cmath> takes longer to parse than most kernels.
#define CUDA_SIM_DECLARE_ONE(name) float name##f(float); double name(double);
#define CUDA_SIM_DECLARE_TWO(name) float name##f(float, float); double name(double, double);
extern "C" {
CUDA_SIM_FUNCTIONS_OF_ONE(CUDA_SIM_DECLARE_ONE)
CUDA_SIM_FUNCTIONS_OF_TWO(CUDA_SIM_DECLARE_TWO)
CUDA_SIM_DECLARE_TWO(copysign)
CUDA_SIM_DECLARE_TWO(nextafter)
float fmaf(float, float, float), ldexpf(float, int);
double fma(double, double, double), ldexp(double, int);
}
// clang-format on

inline float rsqrtf(float x) { return 1 / sqrtf(x); }

namespace cuda_sim {

// Whether this is the NaN with which unwritten memory starts.
template <typename T>
bool is_poison(T value) {
  constexpr uint64_t kOnes = ~uint64_t(0);
  return value != value && !__builtin_memcmp(&value, &kOnes, sizeof value);
}

// instrument.py sends each cast to an integer through this, since C++ leaves open what a float beyond the range gives.
template <typename T>
struct Integer {
  T value;

  template <typename From>
  [[gnu::always_inline]] Integer(From from) {
    if constexpr (requires { from << 1; } || !requires { double(from); }) {
      value = (T)from;
    } else {
      constexpr int kBits = sizeof(T) == 8 ? 64 : 32;  // nvcc cuts narrower ones from 32 bits
      const bool nan_gives_zero = kBits == 32 && sizeof from < 8 && !is_poison(from);
      value = truncate(from, kBits, T(-1) < 0, nan_gives_zero ? 0 : uint64_t(1) << (kBits - 1));
    }
  }
  [[gnu::always_inline]] operator T() const { return value; }
};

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

// Whatever the type, as TileLang calls them.
#define isnan(x) __builtin_isnan(double(x))
#define isinf(x) (__builtin_isinf(double(x)) != 0)
#define isfinite(x) __builtin_isfinite(double(x))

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

template <typename Pair>
Pair fma2(Pair a, Pair b, Pair c) {
  using T = decltype(Pair::x);
  return {T(fmaf(a.x, b.x, c.x)), T(fmaf(a.y, b.y, c.y))};
}

}  // namespace tl
