// Stands in for CANN's fp16 conversions in SIMT code.
#pragma once

#include "ascend_sim/short_vectors.h"

namespace ascend_sim {

using half2 = Pair<half>;

inline float2 __half22float2(half2 value) { return {value.x, value.y}; }
inline half2 __float22half2_rn(float2 value) { return {value.x, value.y}; }

}  // namespace ascend_sim
