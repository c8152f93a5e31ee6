// Stands in for CANN's fp8 conversions in SIMT code. TileLang's header needs their names; they are not modelled.
#pragma once

#include "ascend_sim/short_vectors.h"

namespace ascend_sim {

using float8_e4m3x2_t = Pair<float8_e4m3_t>;
using float8_e5m2x2_t = Pair<float8_e5m2_t>;
using __asc_fp8x2_storage_t = uint16_t;

enum { __ASC_SATFINITE, __ASC_E4M3, __ASC_E5M2 };

inline uint16_t __asc_cvt_float2_to_fp8x2(float2, int, int) { unmodelled("an fp8 conversion in SIMT code"); }
inline float2 __e4m3x22float2(float8_e4m3x2_t) { unmodelled("an fp8 conversion in SIMT code"); }
inline float2 __e5m2x22float2(float8_e5m2x2_t) { unmodelled("an fp8 conversion in SIMT code"); }

}  // namespace ascend_sim
