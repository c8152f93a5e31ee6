// Types of 8 bits and fewer, beyond the conversions that types.h has.
#pragma once

#include "cuda_sim/accesses.h"
#include "cuda_sim/types.h"

using __nv_fp8_storage_t = uchar;
using __nv_fp8x4_storage_t = uint;
using __nv_fp4x2_storage_t = uchar;
using __nv_fp4x4_storage_t = ushort;

namespace cuda_sim {

// Of two codes in one word, the first is in the low bits.
template <typename Pair>
Pair widen_pair(Narrow type, uint codes, int bits) {
  using T = decltype(Pair::x);
  return {T(widen(type, codes & ((1 << bits) - 1))), T(widen(type, codes >> bits))};
}

template <typename Pair>
uint narrow_pair(Narrow type, Pair pair, int bits) {
  return narrow(type, pair.x) | narrow(type, pair.y) << bits;
}

// Element `index` of an array of 4-bit codes.
inline uint nibble(const void* codes, int64_t index) {
  return load<uchar>(buffer_of(codes) << (const uchar*)codes + index / 2) >> index % 2 * 4 & 15;
}

inline void set_nibble(void* codes, int64_t index, uint code) {
  uchar* byte = buffer_of(codes) << (uchar*)codes + index / 2;
  store<uchar>(byte, (load<uchar>(byte) & 0xf0 >> index % 2 * 4) | (code & 15) << index % 2 * 4);
}

}  // namespace cuda_sim

// One to a byte here, and two in `fp4_e2_2_t`.
struct fp4_e2_t {
  uchar __x;

  fp4_e2_t() = default;
  fp4_e2_t(uchar code) : __x(code) {}
  template <typename T>
  explicit fp4_e2_t(T value) : __x(narrow(cuda_sim::Narrow::kE2m1, value)) {}
  operator float() const { return widen(cuda_sim::Narrow::kE2m1, __x); }
};

struct fp4_e2_2_t {
  uchar __x;

  fp4_e2_t x() const { return uchar(__x & 15); }
  fp4_e2_t y() const { return uchar(__x >> 4); }
  void set_x(fp4_e2_t value) { __x = (__x & 0xf0) | value.__x; }
  void set_y(fp4_e2_t value) { __x = (__x & 15) | value.__x << 4; }
};

using fp4_e2_4_t = cuda_sim::Two<fp4_e2_2_t>;
using fp4_e2_8_t = cuda_sim::Two<fp4_e2_4_t>;
using fp4_e2_16_t = cuda_sim::Two<fp4_e2_8_t>;
using fp4_e2_32_t = cuda_sim::Two<fp4_e2_16_t>;

// A power of two. Narrowing drops the sign, rounds up and saturates, and keeps NaN.
struct fp8_e8_t {
  uchar __x;

  fp8_e8_t() = default;
  template <typename T>
  explicit fp8_e8_t(T value) : __x(0) {
    while (__x < 0xfe && float(*this) < fabs(value)) ++__x;
    if (isnan(value)) __x = 0xff;
  }
  operator float() const { return __x == 0xff ? CUDART_NAN_F : ldexpf(1, __x - 127); }
};

using fp8_e8_2_t = cuda_sim::Two<fp8_e8_t>;
using fp8_e8_4_t = cuda_sim::Four<fp8_e8_t>;
using fp8_e8_8_t = cuda_sim::Two<fp8_e8_4_t>;
using fp8_e8_16_t = cuda_sim::Two<fp8_e8_8_t>;

template <typename Pair>
ushort __tl_cvt_float2_to_e8m0x2(Pair pair) {
  return fp8_e8_t(pair.x).__x | fp8_e8_t(pair.y).__x << 8;
}

#define __tl_cvt_double2_to_e8m0x2 __tl_cvt_float2_to_e8m0x2
#define __tl_cvt_bfloat162_to_e8m0x2 __tl_cvt_float2_to_e8m0x2

inline __nv_bfloat162 __tl_cvt_e8m0x2_to_bfloat162(ushort codes) {
  const fp8_e8_2_t pair = __builtin_bit_cast(fp8_e8_2_t, codes);
  return {bfloat16_t(pair.x), bfloat16_t(pair.y)};
}

namespace tl {

template <typename Vector, typename... Lanes>
Vector make_fp4_vec(Lanes... lanes) {
  const fp4_e2_t values[] = {fp4_e2_t(lanes)...};
  Vector vector;
  for (size_t i = 0; i < sizeof vector; ++i) ((uchar*)&vector)[i] = values[2 * i].__x | values[2 * i + 1].__x << 4;
  return vector;
}

}  // namespace tl

// clang-format off
inline fp4_e2_t tl_fp4_packed_load(const void* codes, int64_t at) { return uchar(cuda_sim::nibble(codes, at)); }
inline uint tl_uint4_packed_load(const void* codes, int64_t at) { return cuda_sim::nibble(codes, at); }
inline int tl_int4_packed_load(const void* codes, int64_t at) { return int8_t(cuda_sim::nibble(codes, at) << 4) >> 4; }
inline void tl_fp4_packed_store(void* codes, int64_t at, fp4_e2_t value) { cuda_sim::set_nibble(codes, at, value.__x); }
inline void tl_uint4_packed_store(void* codes, int64_t at, uint value) { cuda_sim::set_nibble(codes, at, value); }
inline void tl_int4_packed_store(void* codes, int64_t at, int value) { cuda_sim::set_nibble(codes, at, value); }
inline uchar tl_pack_uint4x2(uint low, uint high) { return (low & 15) | high << 4; }
inline int8_t tl_pack_int4x2(int low, int high) { return tl_pack_uint4x2(low, high); }

#define CUDA_SIM_FP4_PAIRS(name, Pair) \
  inline Pair __tl_cvt_fp4x2_to_##name(uchar codes) { return widen_pair<Pair>(cuda_sim::Narrow::kE2m1, codes, 4); } \
  inline uchar __tl_cvt_##name##_to_fp4x2(Pair pair) { return narrow_pair(cuda_sim::Narrow::kE2m1, pair, 4); }

using cuda_sim::widen_pair;
CUDA_SIM_FP4_PAIRS(float2, float2)
CUDA_SIM_FP4_PAIRS(double2, double2)
CUDA_SIM_FP4_PAIRS(half2, half2)
CUDA_SIM_FP4_PAIRS(bfloat162, __nv_bfloat162)

inline half_t __tl_cvt_fp8_to_half(uchar code, cuda_sim::Narrow type) { return half_t(widen(type, code)); }
inline bfloat16_t __tl_cvt_fp8_to_bfloat16(uchar code, cuda_sim::Narrow type) { return bfloat16_t(widen(type, code)); }
inline uchar __tl_cvt_half_to_fp8(half_t value, cuda_sim::Narrow type) { return narrow(type, value); }
inline uchar __tl_cvt_bfloat16_to_fp8(bfloat16_t value, cuda_sim::Narrow type) { return narrow(type, value); }
inline half2 __tl_cvt_fp8x2_to_half2(ushort codes, cuda_sim::Narrow type) { return widen_pair<half2>(type, codes, 8); }
inline ushort __tl_cvt_half2_to_fp8x2(half2 pair, cuda_sim::Narrow type) { return narrow_pair(type, pair, 8); }
inline auto __tl_cvt_e4m3x2_to_bfloat162(ushort codes) { return widen_pair<__nv_bfloat162>(__NV_E4M3, codes, 8); }
inline auto __tl_cvt_e5m2x2_to_bfloat162(ushort codes) { return widen_pair<__nv_bfloat162>(__NV_E5M2, codes, 8); }
inline uchar __tl_cvt_e2m1_to_e4m3(uchar code) { return narrow(__NV_E4M3, fp4_e2_t(uchar(code & 15))); }
inline ushort __tl_cvt_e2m1x2_to_e4m3x2(uchar codes) { return narrow_pair(__NV_E4M3, __tl_cvt_fp4x2_to_float2(codes), 8); }
// clang-format on

inline uint __tl_cvt_e2m1x4_to_e4m3x4(ushort codes) {
  return __tl_cvt_e2m1x2_to_e4m3x2(codes & 0xff) | uint(__tl_cvt_e2m1x2_to_e4m3x2(codes >> 8)) << 16;
}
