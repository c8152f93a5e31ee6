// vcvt. The wider type has one element in each of its lanes. The narrower one has it in one part of the same bytes,
// except for fp4, where two neighbouring lanes share one part of four bytes.
#include "formats.h"
#include "lanes.h"

namespace ascend_sim {
namespace {

constexpr int rounding_bit(Rounding rounding) { return 1 << int(rounding); }

constexpr int kNearestOnly = rounding_bit(Rounding::kNearestEven);  // also where no rounding can be chosen
constexpr int kFiveRoundings = rounding_bit(Rounding::kOdd) - 1;

struct Supported {
  Type from;
  Types to;
  int roundings;
};

constexpr Supported kSupported[] = {
    {Type::f32, types({Type::bf16, Type::s32, Type::s16}), kFiveRoundings},
    {Type::f32, types({Type::f16}), kFiveRoundings | rounding_bit(Rounding::kOdd)},
    {Type::f32, types({Type::e4m3, Type::e5m2}), kNearestOnly},
    {Type::f16, types({Type::f32}), kNearestOnly},
    {Type::f16, types({Type::bf16, Type::s32, Type::s16}) | kInt8, kFiveRoundings},
    {Type::bf16, types({Type::f32}), kNearestOnly},
    {Type::bf16, types({Type::f16, Type::e2m1, Type::s32}), kFiveRoundings},
    {Type::e4m3, types({Type::f32}), kNearestOnly},
    {Type::e5m2, types({Type::f32}), kNearestOnly},
    {Type::e2m1, types({Type::bf16}), kNearestOnly},
    {Type::s32, types({Type::f32}), kFiveRoundings},
    {Type::s32, kInt16 | types({Type::u8}), kNearestOnly},
    {Type::s16, types({Type::f16}), kFiveRoundings},
    {Type::s16, kInt32 | types({Type::f32, Type::u8}), kNearestOnly},
    {Type::s8, types({Type::f16, Type::s16, Type::s32}), kNearestOnly},
    {Type::u8, types({Type::f16, Type::u16, Type::u32}), kNearestOnly},
    {Type::u16, types({Type::u8, Type::u32}), kNearestOnly},
    {Type::u32, kInt16 | types({Type::u8}), kNearestOnly},
};

void require_supported(Type from, Type to, const Conversion& conversion) {
  if (conversion.mode == Mode::kMerging) unmodelled("vcvt with MODE_MERGING");
  for (const Supported& row : kSupported) {
    if (row.from != from || !contains(row.to, to)) continue;
    if (row.roundings & rounding_bit(conversion.rounding)) return;
    fail("unmodelled", "", "vcvt from %s to %s does not take ROUND_%c", name_of(from), name_of(to),
         "RAFCZO"[int(conversion.rounding)]);
  }
  fail("unmodelled", "", "vcvt from %s to %s is not modelled", name_of(from), name_of(to));
}

// Where the elements of a conversion lie in one of its registers.
struct Placement {
  int bits, lane_bits, part;

  Placement(Type type, int lane_bytes, Part chosen)
      : bits(bits_of(type)), lane_bits(8 * lane_bytes), part(bits == lane_bits ? 0 : int(chosen)) {}

  int first_bit(int index) const {
    return bits == 4 ? index / 2 * 32 + part * 8 + index % 2 * 4 : index * lane_bits + part * bits;
  }

  uint32_t read(const uint8_t* bytes, int index) const {
    const int at = first_bit(index);
    return reinterpret_cast<const uint32_t*>(bytes)[at >> 5] >> (at & 31) & (~0u >> (32 - bits));
  }

  void write(uint32_t* words, int index, uint32_t value) const {
    const int at = first_bit(index);
    words[at >> 5] |= (value & (~0u >> (32 - bits))) << (at & 31);
  }
};

template <typename Number>
int64_t saturated(Type type, Number value) {
  const int64_t values = int64_t{1} << bits_of(type), lowest = contains(kSigned, type) ? -values / 2 : 0;
  return std::clamp<Number>(value, lowest, lowest + values - 1);
}

uint32_t float_to_integer(Type type, float value, Rounding rounding, bool saturate) {
  if (std::isnan(value)) return 0;
  const double whole = rounding == Rounding::kNearestEven   ? std::nearbyint(value)
                       : rounding == Rounding::kNearestAway ? std::round(value)
                       : rounding == Rounding::kFloor       ? std::floor(value)
                       : rounding == Rounding::kCeil        ? std::ceil(value)
                                                            : std::trunc(value);
  return saturate || std::isinf(value) ? saturated(type, whole) : int64_t(std::fmod(whole, 0x1p32));
}

float int32_to_float(int32_t value, Rounding rounding) {
  const uint32_t magnitude = value < 0 ? 0u - value : value;
  const int shift = int(std::bit_width(magnitude)) - 24;
  if (shift <= 0) return value;
  return std::copysign(std::ldexp(float(round_off(magnitude, shift, value < 0, rounding)), shift), float(value));
}

// Converts the bits of `count` elements in place.
void convert_elements(uint32_t* elements, int count, Type from, Type to, const Conversion& conversion) {
  const auto map = [&](auto function) { std::transform(elements, elements + count, elements, function); };
  const Rounding rounding = conversion.rounding;
  const bool saturate = conversion.saturation == Saturation::kOn;
  if (is_integer(from) && is_integer(to)) {
    return map(
        [&](uint32_t bits) { return saturate ? saturated(to, integer_of(from, bits)) : integer_of(from, bits); });
  }
  // Everything else passes through fp32, where only an int32 can be inexact.
  if (is_integer(from)) {
    map([&](uint32_t bits) { return std::bit_cast<uint32_t>(int32_to_float(integer_of(from, bits), rounding)); });
  } else if (from != Type::f32) {
    map([format = format_of(from)](uint32_t bits) { return std::bit_cast<uint32_t>(decode(format, bits)); });
  }
  if (is_integer(to)) {
    map([&](uint32_t bits) { return float_to_integer(to, std::bit_cast<float>(bits), rounding, saturate); });
  } else if (to != Type::f32) {
    // asc_init makes the CTRL register override the instruction's flag, and CTRL leaves floats unsaturated.
    const Format format = format_of(to);
    map([=](uint32_t bits) { return encode(format, std::bit_cast<float>(bits), rounding, false); });
  }
}

}  // namespace

void convert(Out dst, In src, Mask mask, Conversion conversion) {
  require_supported(src.type, dst.type, conversion);
  ++outcome->vector_instructions;
  const int lane_bytes = std::max(width_of(src.type), width_of(dst.type)), count = kVectorBytes / lane_bytes;
  const Placement from(src.type, lane_bytes, conversion.part), to(dst.type, lane_bytes, conversion.part);

  uint32_t elements[kVectorBytes / 2];
  for (int index = 0; index < count; ++index) elements[index] = from.read(src.bytes, index);
  convert_elements(elements, count, src.type, dst.type, conversion);
  if (!all_active(mask, width_of(src.type))) {
    // Only for these do the documents say whether a widening conversion masks its source or its result.
    const bool masks_source =
        contains(kIntegers & ~kSigned, src.type) && dst.type == unsigned_of(2 * width_of(src.type));
    for (int index = 0; index < count; ++index) {
      const bool active = bit(mask, from.first_bit(index) / 8);
      if (!masks_source && active != bit(mask, index * lane_bytes)) {
        fail("unmodelled", "", "the mask of this vcvt selects other lanes of its source than of its result");
      }
      if (!active) elements[index] = 0;
    }
  }
  uint32_t words[kVectorBytes / 4] = {};
  for (int index = 0; index < count; ++index) to.write(words, index, elements[index]);
  std::memcpy(dst.bytes, words, kVectorBytes);
}

}  // namespace ascend_sim
