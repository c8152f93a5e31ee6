// Narrow floats, as PTX's `cvt.rn` and `cvt.rn.satfinite` convert them.
#include "cuda_sim/types.h"
#include "floats.h"

namespace cuda_sim {

namespace {

constexpr simulator::Format kFormats[] = {simulator::kE4m3, simulator::kE5m2, simulator::kFp16, simulator::kBf16,
                                          simulator::kE2m1};

}  // namespace

uint narrow(Narrow type, float value) {
  const simulator::Format& format = kFormats[int(type)];
  if (std::isnan(value)) return type == Narrow::kE2m1 ? format.largest : format.nan;
  return encode(format, value, simulator::Rounding::kNearestEven, format.bits <= 8);
}

float widen(Narrow type, uint bits) { return decode(kFormats[int(type)], bits); }

}  // namespace cuda_sim
