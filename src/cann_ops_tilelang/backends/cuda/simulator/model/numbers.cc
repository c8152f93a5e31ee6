// Rounding, and the conversions of PTX's `cvt`: to narrow floats with `rn` or `rn.satfinite`, to integers with `rzi`.
#include <cfenv>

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
  return encode(format, value, Rounding::kNearestEven, format.bits <= 8);
}

float widen(Narrow type, uint bits) { return decode(kFormats[int(type)], bits); }

uint64_t truncate(double value, int bits, bool is_signed, uint64_t for_nan) {
  const double limit = std::ldexp(1, bits - is_signed);
  const uint64_t largest = ~uint64_t(0) >> (64 - bits + is_signed);
  if (std::isnan(value)) return for_nan;
  if (value >= limit) return largest;
  if (value < 0) return !is_signed ? 0 : value <= -limit ? ~largest : int64_t(value);
  return value;
}

void set_rounding(Rounding rounding) {
  std::fesetround(rounding == Rounding::kFloor      ? FE_DOWNWARD
                  : rounding == Rounding::kCeil     ? FE_UPWARD
                  : rounding == Rounding::kTruncate ? FE_TOWARDZERO
                                                    : FE_TONEAREST);
}

}  // namespace cuda_sim
