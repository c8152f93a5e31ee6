// Short vectors, narrow floats and their conversions. No type is aligned: the model checks the addresses.
#pragma once

#include "cuda_sim/hooks.h"

#define CUDA_SIM_VECTORS(name, T)                                    \
  struct name##1 { T x; };                                           \
  struct name##2 { T x, y; };                                        \
  struct name##3 { T x, y, z; };                                     \
  struct name##4 { T x, y, z, w; };                                  \
  inline name##1 make_##name##1(T x) { return {x}; }                 \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }         \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

CUDA_SIM_VECTORS(char, signed char)
CUDA_SIM_VECTORS(uchar, uchar)
CUDA_SIM_VECTORS(short, short)
CUDA_SIM_VECTORS(ushort, ushort)
CUDA_SIM_VECTORS(int, int)
CUDA_SIM_VECTORS(uint, uint)
CUDA_SIM_VECTORS(longlong, long long)
CUDA_SIM_VECTORS(ulonglong, unsigned long long)
CUDA_SIM_VECTORS(float, float)
CUDA_SIM_VECTORS(double, double)

namespace cuda_sim {

enum class Narrow { kE4m3, kE5m2, kFp16, kBf16, kE2m1 };

// Narrowing rounds to nearest even. The 8-bit types saturate, and keep NaN; e2m1 takes that to its largest value.
uint narrow(Narrow type, float value);
float widen(Narrow type, uint bits);

// To an integer of 32 or 64 bits, towards zero, and clamped to its range.
uint64_t truncate(double value, int bits, bool is_signed, uint64_t for_nan);

// Of the host's arithmetic.
void set_rounding(Rounding rounding);

template <Narrow kType, typename Bits>
struct NarrowFloat {
  Bits bits;

  NarrowFloat() = default;
  template <typename T>
  explicit NarrowFloat(T value) : bits(narrow(kType, value)) {}
  operator float() const { return widen(kType, bits); }

  static NarrowFloat bitcast(Bits bits) { return __builtin_bit_cast(NarrowFloat, bits); }
  Bits raw() const { return bits; }
  // The toolkit's types and CUTLASS's are one here.
  NarrowFloat to_half() const { return *this; }
  NarrowFloat to_nv_bfloat16() const { return *this; }

  NarrowFloat operator-() const { return bitcast(bits ^ 1 << (8 * sizeof bits - 1)); }
  NarrowFloat operator+(NarrowFloat other) const { return NarrowFloat(float(*this) + float(other)); }
  NarrowFloat operator-(NarrowFloat other) const { return NarrowFloat(float(*this) - float(other)); }
  NarrowFloat operator*(NarrowFloat other) const { return NarrowFloat(float(*this) * float(other)); }
  NarrowFloat operator/(NarrowFloat other) const { return NarrowFloat(float(*this) / float(other)); }
};

template <typename T>
struct Two {
  T x, y;
};

template <typename T>
struct Four {
  T x, y, z, w;
};

}  // namespace cuda_sim

using half_t = cuda_sim::NarrowFloat<cuda_sim::Narrow::kFp16, ushort>;
using bfloat16_t = cuda_sim::NarrowFloat<cuda_sim::Narrow::kBf16, ushort>;
using half = half_t;
using __half = half_t;
using __nv_bfloat16 = bfloat16_t;
using half2 = cuda_sim::Two<half_t>;
using __half2 = half2;
using __nv_bfloat162 = cuda_sim::Two<bfloat16_t>;
using nv_bfloat162 = __nv_bfloat162;

namespace cutlass {
using ::bfloat16_t, ::half_t;
}

// fp32 whose low 13 bits mean nothing. Narrowing rounds ties away from zero.
struct tfloat32_t {
  uint bits;

  tfloat32_t() = default;
  template <typename T>
  explicit tfloat32_t(T value) : bits(__builtin_bit_cast(uint, float(value))) {
    if (__builtin_isfinite(float(value))) bits = (bits + 0x1000) & ~0x1fffu;
  }
  operator float() const { return __builtin_bit_cast(float, bits & ~0x1fffu); }
  static tfloat32_t bitcast(uint bits) { return __builtin_bit_cast(tfloat32_t, bits); }
};

#define CUDA_SIM_FP8(name, type)                                         \
  using name##_t = cuda_sim::NarrowFloat<cuda_sim::Narrow::type, uchar>; \
  using name##_2_t = cuda_sim::Two<name##_t>;                            \
  using name##_4_t = cuda_sim::Four<name##_t>;                           \
  using name##_8_t = cuda_sim::Two<name##_4_t>;                          \
  using name##_16_t = cuda_sim::Two<name##_8_t>;                         \
  using name##_32_t = cuda_sim::Two<name##_16_t>;

CUDA_SIM_FP8(fp8_e4, kE4m3)
CUDA_SIM_FP8(fp8_e5, kE5m2)

using __nv_fp8x2_storage_t = ushort;
inline constexpr auto __NV_E4M3 = cuda_sim::Narrow::kE4m3, __NV_E5M2 = cuda_sim::Narrow::kE5m2;
enum __nv_saturation_t { __NV_SATFINITE };

inline ushort __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t, cuda_sim::Narrow type) {
  return narrow(type, pair.x) | narrow(type, pair.y) << 8;
}

inline ushort __tl_cvt_bfloat162_to_fp8x2(__nv_bfloat162 pair, cuda_sim::Narrow type) {
  return __nv_cvt_float2_to_fp8x2({pair.x, pair.y}, __NV_SATFINITE, type);
}

inline float2 __tl_cvt_fp8x2_to_float2(ushort pair, cuda_sim::Narrow type) {
  return {widen(type, pair & 0xff), widen(type, pair >> 8)};
}

inline half2 __float22half2_rn(float2 pair) { return {half_t(pair.x), half_t(pair.y)}; }
inline float2 __half22float2(half2 pair) { return {pair.x, pair.y}; }
inline __nv_bfloat162 __float22bfloat162_rn(float2 pair) { return {bfloat16_t(pair.x), bfloat16_t(pair.y)}; }
inline uint __pack_half2(half_t low, half_t high) { return low.bits | uint(high.bits) << 16; }
inline uint __pack_half2(bfloat16_t low, bfloat16_t high) { return low.bits | uint(high.bits) << 16; }
inline uint __pack_nv_bfloat162(bfloat16_t low, bfloat16_t high) { return __pack_half2(low, high); }

namespace tl {

inline float2 __tl_cvt_bf16x2_to_f32x2(__nv_bfloat162 pair) { return {pair.x, pair.y}; }

template <typename Vector, typename T>
Vector broadcast(T value) {
  Vector vector;
  for (size_t i = 0; i < sizeof vector / sizeof value; ++i) ((T*)&vector)[i] = value;
  return vector;
}

template <typename Vector, typename T, typename... Others>
Vector make_vec(T first, Others... others) {
  const T values[] = {first, T(others)...};
  return __builtin_bit_cast(Vector, values);
}

// A vector whose lanes are narrower than its members, such as sixteen bytes in an int4.
template <typename Vector, typename... Lanes>
Vector pack_lanes(Lanes... lanes) {
  const long long values[] = {(long long)lanes...};
  constexpr size_t kBytes = sizeof(Vector) / sizeof...(lanes);
  Vector vector;
  for (size_t i = 0; i < sizeof...(lanes); ++i) __builtin_memcpy((char*)&vector + i * kBytes, values + i, kBytes);
  return vector;
}

inline uint1 pack_half2(half_t low, half_t high) { return {__pack_half2(low, high)}; }

template <typename Pair>
Pair from_uint1(uint1 word) {
  return __builtin_bit_cast(Pair, word);
}

template <typename Pair>
uint1 to_uint1(Pair pair) {
  return __builtin_bit_cast(uint1, pair);
}

}  // namespace tl

template <typename T>
uint pack_b8x4(T a, T b, T c, T d) {
  return tl::make_vec<uint>(a, b, c, d);
}

#define CUDA_SIM_PACKING(Vector, members)    \
  template <typename... Lanes>               \
    requires(sizeof...(Lanes) > members)     \
  Vector make_##Vector(Lanes... lanes) {     \
    return tl::pack_lanes<Vector>(lanes...); \
  }

CUDA_SIM_PACKING(int, 1)
CUDA_SIM_PACKING(uint, 1)
CUDA_SIM_PACKING(int2, 2)
CUDA_SIM_PACKING(uint2, 2)
CUDA_SIM_PACKING(int4, 4)
CUDA_SIM_PACKING(uint4, 4)
CUDA_SIM_PACKING(longlong4, 4)
CUDA_SIM_PACKING(ulonglong4, 4)
