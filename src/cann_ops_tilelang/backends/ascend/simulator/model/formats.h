// The format of each narrow float.
#pragma once

#include "ascend_sim/register_api.h"
#include "floats.h"

namespace ascend_sim {

using simulator::decode, simulator::encode, simulator::Format, simulator::round_off;

inline Format format_of(Type type) {
  switch (type) {
    case Type::f16:
      return simulator::kFp16;
    case Type::bf16:
      return simulator::kBf16;
    case Type::e4m3:
      return simulator::kE4m3;
    case Type::e5m2:
      return simulator::kE5m2;
    case Type::e2m1:
      return simulator::kE2m1;
    default:
      unmodelled("arithmetic on this type");
  }
}

}  // namespace ascend_sim
