// Floats narrower than fp32, to and from their bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "interface.h"

namespace simulator {

// The last three are codes without the sign. A format without infinity or NaN repeats another code there.
struct Format {
  int bits, mantissa_bits, bias;
  uint32_t largest, overflow, nan;
};

inline constexpr Format kFp16 = {16, 10, 15, 0x7bff, 0x7c00, 0x7fff};
inline constexpr Format kBf16 = {16, 7, 127, 0x7f7f, 0x7f80, 0x7fff};
inline constexpr Format kE4m3 = {8, 3, 7, 0x7e, 0x7f, 0x7f};
inline constexpr Format kE5m2 = {8, 2, 15, 0x7b, 0x7c, 0x7f};
inline constexpr Format kE2m1 = {4, 1, 1, 0x7, 0x7, 0x0};

// Drops the low `shift` bits of a magnitude, for `shift` from 1 to 31.
inline uint32_t round_off(uint32_t magnitude, int shift, bool negative, Rounding rounding) {
  const uint32_t kept = magnitude >> shift, half_step = 1u << (shift - 1), rest = magnitude & (2 * half_step - 1);
  switch (rounding) {
    case Rounding::kNearestEven:
      return kept + (rest + (kept & 1) > half_step);
    case Rounding::kNearestAway:
      return kept + (rest >= half_step);
    case Rounding::kFloor:
      return kept + (rest && negative);
    case Rounding::kCeil:
      return kept + (rest && !negative);
    case Rounding::kOdd:
      return kept | (rest != 0);
    default:
      return kept;
  }
}

inline uint32_t encode(const Format& format, float value, Rounding rounding, bool saturate) {
  if (std::isnan(value)) return saturate ? 0 : format.nan;
  const uint32_t bits = std::bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff;
  const bool negative = bits >> 31;
  const int exponent = std::max<int>(magnitude >> 23, 1);
  const uint32_t significand = magnitude - ((exponent - 1) << 23);
  // Counted from the format's smallest normal exponent. The significand's leading bit adds the remaining 1.
  const int excess = exponent - 127 + format.bias - 1;
  const int shift = std::min(23 - format.mantissa_bits - std::min(excess, 0), 31);
  uint32_t code = (std::max(excess, 0) << format.mantissa_bits) + round_off(significand, shift, negative, rounding);
  if (code > format.largest) {
    const bool towards_zero = rounding == Rounding::kTruncate || rounding == Rounding::kOdd ||
                              rounding == (negative ? Rounding::kCeil : Rounding::kFloor);
    code = saturate || (towards_zero && !std::isinf(value)) ? format.largest : format.overflow;
  }
  return negative << (format.bits - 1) | code;
}

inline float decode(const Format& format, uint32_t bits) {
  if (format.bias == 127) return std::bit_cast<float>(bits << 16);
  const uint32_t sign = 1u << (format.bits - 1), code = bits & (sign - 1);
  const int exponent = std::max<int>(code >> format.mantissa_bits, 1);
  const float step = std::bit_cast<float>((exponent - format.bias - format.mantissa_bits + 127) << 23);
  float magnitude = (code - ((exponent - 1) << format.mantissa_bits)) * step;
  if (code > format.largest) magnitude = code == format.overflow && code != format.nan ? INFINITY : NAN;
  return bits & sign ? -magnitude : magnitude;
}

}  // namespace simulator
