#include "lanes.h"

#include "formats.h"

namespace ascend_sim {
namespace {

template <typename Element>
void unpack_as(In src, int64_t* lanes) {
  std::copy_n(reinterpret_cast<const Element*>(src.bytes), kVectorBytes / sizeof(Element), lanes);
}

template <typename Element>
void pack_as(Out dst, const int64_t* lanes) {
  std::copy_n(lanes, kVectorBytes / sizeof(Element), reinterpret_cast<Element*>(dst.bytes));
}

}  // namespace

const char* name_of(Type type) {
  constexpr const char* kNames[] = {"uint8",   "int8",    "uint16",   "int16", "uint32", "int32", "uint64", "int64",
                                    "float32", "float16", "bfloat16", "e4m3",  "e5m2",   "e2m1",  "e1m2",   "e8m0"};
  return kNames[int(type)];
}

float widen(Type type, uint32_t bits) { return decode(format_of(type), bits); }

uint32_t narrow(Type type, float value, bool saturate) {
  return encode(format_of(type), value, Rounding::kNearestEven, saturate);
}

void start_instruction(const char* name, Types allowed, Type type) {
  if (!contains(allowed, type)) fail("unmodelled", "", "%s does not take %s", name, name_of(type));
  ++outcome->vector_instructions;
}

void require_type(const char* name, Type actual, Type expected) {
  if (actual != expected) {
    fail("unmodelled", "", "%s needs an operand of %s here, not %s", name, name_of(expected), name_of(actual));
  }
}

void zero_inactive(Out dst, Mask mask) {
  const int width = width_of(dst.type);
  if (!all_active(mask, width))
    move_lanes(dst, dst.bytes, [&](int lane) { return bit(mask, lane * width) ? lane : -1; });
}

Register broadcast(Type type, Scalar value) {
  const uint32_t bits = is_integer(type)    ? uint32_t(value.integer)
                        : type == Type::f32 ? std::bit_cast<uint32_t>(value.real)
                                            : narrow(type, value.real, false);
  Register result(type);
  move_lanes(result, reinterpret_cast<const uint8_t*>(&bits), [](int) { return 0; });
  return result;
}

void unpack(In src, float* lanes) {
  if (src.type == Type::f32) return void(std::memcpy(lanes, src.bytes, kVectorBytes));
  const Format format = format_of(src.type);
  const auto* halves = reinterpret_cast<const uint16_t*>(src.bytes);
  for (int lane = 0; lane < kVectorBytes / 2; ++lane) lanes[lane] = decode(format, halves[lane]);
}

void pack(Out dst, const float* lanes) {
  if (dst.type == Type::f32) return void(std::memcpy(dst.bytes, lanes, kVectorBytes));
  const Format format = format_of(dst.type);
  auto* halves = reinterpret_cast<uint16_t*>(dst.bytes);
  for (int lane = 0; lane < kVectorBytes / 2; ++lane) {
    halves[lane] = encode(format, lanes[lane], Rounding::kNearestEven, false);
  }
}

void unpack(In src, int64_t* lanes) {
  const bool is_signed = contains(kSigned, src.type);
  switch (width_of(src.type)) {
    case 1:
      return is_signed ? unpack_as<int8_t>(src, lanes) : unpack_as<uint8_t>(src, lanes);
    case 2:
      return is_signed ? unpack_as<int16_t>(src, lanes) : unpack_as<uint16_t>(src, lanes);
    default:
      return is_signed ? unpack_as<int32_t>(src, lanes) : unpack_as<uint32_t>(src, lanes);
  }
}

void pack(Out dst, const int64_t* lanes) {
  switch (width_of(dst.type)) {
    case 1:
      return pack_as<uint8_t>(dst, lanes);
    case 2:
      return pack_as<uint16_t>(dst, lanes);
    default:
      return pack_as<uint32_t>(dst, lanes);
  }
}

}  // namespace ascend_sim
