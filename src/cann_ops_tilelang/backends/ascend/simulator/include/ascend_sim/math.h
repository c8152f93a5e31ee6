// The mathematics of scalar and SIMT code. It is the host's, and in fp16 goes through fp32.
//
// Parsing <cmath> would take longer than compiling a small kernel, so the functions are declared here.
#pragma once

#include "ascend_sim/types.h"

#define ASCEND_SIM_FUNCTION(name)           \
  extern "C" float name##f(float) noexcept; \
  inline half h##name(half value) { return name##f(value); }

ASCEND_SIM_FUNCTION(atan)
ASCEND_SIM_FUNCTION(ceil)
ASCEND_SIM_FUNCTION(cos)
ASCEND_SIM_FUNCTION(erf)
ASCEND_SIM_FUNCTION(exp)
ASCEND_SIM_FUNCTION(exp10)
ASCEND_SIM_FUNCTION(exp2)
ASCEND_SIM_FUNCTION(fabs)
ASCEND_SIM_FUNCTION(floor)
ASCEND_SIM_FUNCTION(log)
ASCEND_SIM_FUNCTION(log10)
ASCEND_SIM_FUNCTION(log1p)
ASCEND_SIM_FUNCTION(log2)
ASCEND_SIM_FUNCTION(round)
ASCEND_SIM_FUNCTION(sin)
ASCEND_SIM_FUNCTION(sqrt)
ASCEND_SIM_FUNCTION(tan)
ASCEND_SIM_FUNCTION(tanh)
ASCEND_SIM_FUNCTION(trunc)

#undef ASCEND_SIM_FUNCTION

extern "C" float atan2f(float, float) noexcept;
extern "C" float fmodf(float, float) noexcept;
extern "C" void sincosf(float, float*, float*) noexcept;

namespace ascend_sim {

inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline half hrsqrt(half value) { return rsqrtf(value); }

}  // namespace ascend_sim

namespace AscendC::Std {

inline float sqrt(float value) { return sqrtf(value); }

}  // namespace AscendC::Std
