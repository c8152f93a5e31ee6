// What the vector instructions share: types, masks, and registers as arrays of numbers.
#pragma once

#include <cstring>
#include <initializer_list>

#include "ascend_sim/register_api.h"
#include "launch.h"

namespace ascend_sim {

// A set of element types.
using Types = uint32_t;

constexpr Types types(std::initializer_list<Type> members) {
  Types set = 0;
  for (Type type : members) set |= 1 << int(type);
  return set;
}

constexpr bool contains(Types set, Type type) { return set >> int(type) & 1; }

inline constexpr Types kInt8 = types({Type::u8, Type::s8});
inline constexpr Types kInt16 = types({Type::u16, Type::s16});
inline constexpr Types kInt32 = types({Type::u32, Type::s32});
inline constexpr Types kInt64 = types({Type::u64, Type::s64});
inline constexpr Types kSigned = types({Type::s8, Type::s16, Type::s32});
inline constexpr Types kHalfAndFloat = types({Type::f16, Type::f32});
inline constexpr Types kBf16 = types({Type::bf16});
inline constexpr Types kFp8 = types({Type::e4m3, Type::e5m2, Type::e8m0});
inline constexpr Types kIntegers = kInt8 | kInt16 | kInt32;
inline constexpr Types kWideNumbers = kInt16 | kInt32 | kHalfAndFloat;
inline constexpr Types kNumbers = kIntegers | kHalfAndFloat | kBf16;
inline constexpr Types kB8 = kInt8 | kFp8 | types({Type::e2m1, Type::e1m2});
inline constexpr Types kB16 = kInt16 | types({Type::f16, Type::bf16});
inline constexpr Types kB32 = kInt32 | types({Type::f32});

constexpr bool is_integer(Type type) { return contains(kIntegers | kInt64, type); }
constexpr int width_of(Type type) {
  return contains(kB8, type) ? 1 : contains(kB16, type) ? 2 : contains(kB32, type) ? 4 : 8;
}
constexpr int bits_of(Type type) { return type == Type::e2m1 || type == Type::e1m2 ? 4 : 8 * width_of(type); }
constexpr int lanes_of(Type type) { return kVectorBytes / width_of(type); }
constexpr Type unsigned_of(int width) { return width == 1 ? Type::u8 : width == 2 ? Type::u16 : Type::u32; }

// Extends the bits of an integer of up to 32 bits, with its sign if it has one.
constexpr int64_t integer_of(Type type, uint32_t bits) {
  const int unused = 32 - 8 * width_of(type);
  return contains(kSigned, type) ? int64_t{int32_t(bits << unused) >> unused} : bits;
}

const char* name_of(Type type);

// Counts a vector instruction, and faults unless it takes `type`.
void start_instruction(const char* name, Types allowed, Type type);

// Faults unless a further operand has the type that goes with the first.
void require_type(const char* name, Type actual, Type expected);

inline bool bit(Mask mask, int index) { return mask.words[index / 64] >> (index % 64) & 1; }
inline void set_bit(vector_bool& mask, int index, bool on) { mask.words[index / 64] |= uint64_t{on} << (index % 64); }

// The bits of a mask word that lanes of `width` bytes follow.
constexpr uint64_t lane_bits(int width) { return ~uint64_t{0} / ((uint64_t{1} << width) - 1); }

inline bool all_active(Mask mask, int width) {
  return (mask.words[0] & mask.words[1] & mask.words[2] & mask.words[3] & lane_bits(width)) == lane_bits(width);
}

void zero_inactive(Out dst, Mask mask);

// A register that is not one of the kernel's.
struct Register {
  Type type;
  alignas(16) uint8_t bytes[kVectorBytes];

  explicit Register(Type type) : type(type) {}
  operator In() const { return {type, bytes}; }
  operator Out() { return {type, bytes}; }
};

Register broadcast(Type type, Scalar value);

// Every lane widened to `Number`: float for the float types, int64_t for the integers.
template <typename Number>
using Lanes = Number[kVectorBytes];

void unpack(In src, float* lanes);
void unpack(In src, int64_t* lanes);
void pack(Out dst, const float* lanes);    // rounds to nearest even
void pack(Out dst, const int64_t* lanes);  // wraps around

// Calls `body` with a zero of the `Number` that suits `type`.
template <typename Body>
void with_number(Type type, Body body) {
  is_integer(type) ? body(int64_t{}) : body(float{});
}

// Sets each active lane of `dst` to `function` of the sources' lanes, and the others to zero.
template <typename Number, typename Function, typename... Sources>
void map_lanes(Out dst, Mask mask, Function function, Sources... sources) {
  struct Unpacked {
    Lanes<Number> lanes;
    explicit Unpacked(In source) { unpack(source, lanes); }
  };
  Lanes<Number> result;
  const int count = lanes_of(dst.type);
  [&](const auto&... inputs) {
    for (int lane = 0; lane < count; ++lane) result[lane] = function(inputs.lanes[lane]...);
  }(Unpacked(sources)...);
  pack(dst, result);
  zero_inactive(dst, mask);
}

// A whole instruction whose operands share one of the types `kAllowed`.
template <Types kAllowed, typename Function, typename... Sources>
void elementwise(const char* name, Out dst, Mask mask, Function function, const Sources&... sources) {
  start_instruction(name, kAllowed, dst.type);
  (require_type(name, sources.type, dst.type), ...);
  if constexpr ((kAllowed & kIntegers) != 0) {
    if (is_integer(dst.type)) return map_lanes<int64_t>(dst, mask, function, In(sources)...);
  }
  if constexpr ((kAllowed & ~kIntegers) != 0) map_lanes<float>(dst, mask, function, In(sources)...);
}

// Sets each lane of `dst` to the bits of lane `source(lane)` of `src`, or to zero where that is negative.
template <typename Source>
void move_lanes(Out dst, const uint8_t* src, Source source) {
  const auto move = [&]<typename Bits>(Bits) {
    Bits result[kVectorBytes / sizeof(Bits)];
    for (int lane = 0; lane < int(std::size(result)); ++lane) {
      const int from = source(lane);
      result[lane] = from < 0 ? 0 : reinterpret_cast<const Bits*>(src)[from];
    }
    std::memcpy(dst.bytes, result, kVectorBytes);
  };
  const int width = width_of(dst.type);
  width == 1 ? move(uint8_t{}) : width == 2 ? move(uint16_t{}) : move(uint32_t{});
}

// NaN wins, and +0 is greater than -0.
inline float maximum(float a, float b) { return a != a || a > b || (a == b && !__builtin_signbit(a)) ? a : b; }
inline float minimum(float a, float b) { return a != a || a < b || (a == b && __builtin_signbit(a)) ? a : b; }
inline int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }

}  // namespace ascend_sim
