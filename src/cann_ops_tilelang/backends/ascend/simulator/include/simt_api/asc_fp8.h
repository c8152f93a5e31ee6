// Stands in for CANN's fp8 conversions in SIMT code.
#pragma once

#include "ascend_sim/short_vectors.h"

namespace ascend_sim {

using float8_e4m3x2_t = Pair<float8_e4m3_t>;
using float8_e5m2x2_t = Pair<float8_e5m2_t>;
using __asc_fp8x2_storage_t = uint16_t;

enum __asc_saturation_t { __ASC_SATFINITE };
inline constexpr Type __ASC_E4M3 = Type::e4m3, __ASC_E5M2 = Type::e5m2;

inline uint16_t __asc_cvt_float2_to_fp8x2(float2 value, __asc_saturation_t, Type type) {
  // Only numbers saturate.
  return narrow(type, value.x, value.x == value.x) | narrow(type, value.y, value.y == value.y) << 8;
}

inline float2 __e4m3x22float2(float8_e4m3x2_t value) { return {value.x, value.y}; }
inline float2 __e5m2x22float2(float8_e5m2x2_t value) { return {value.x, value.y}; }

}  // namespace ascend_sim
