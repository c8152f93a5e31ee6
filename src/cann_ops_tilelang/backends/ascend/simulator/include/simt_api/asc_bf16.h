// Stands in for CANN's bf16 conversions in SIMT code.
#pragma once

#include "ascend_sim/short_vectors.h"

namespace ascend_sim {

using bfloat16x2_t = Pair<bfloat16_t>;

inline float __bfloat162float(bfloat16_t value) { return value; }
inline bfloat16_t __float2bfloat16_rn(float value) { return value; }
inline float2 __bfloat1622float2(bfloat16x2_t value) { return {value.x, value.y}; }
inline bfloat16x2_t __float22bfloat162_rn(float2 value) { return {value.x, value.y}; }

}  // namespace ascend_sim
