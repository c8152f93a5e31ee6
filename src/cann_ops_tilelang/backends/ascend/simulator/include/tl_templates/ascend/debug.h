// Replaces TileLang's header, whose assertions would end the process. T.print is not modelled.
#pragma once

#include "ascend_sim/hooks.h"

inline void device_assert_with_msg(bool condition, const char* message) {
  if (!condition) ascend_sim::assertion_failed(message);
}

inline void device_assert(bool condition) { device_assert_with_msg(condition, "T.device_assert failed"); }
