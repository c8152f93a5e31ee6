// Element types and registers.
//
// Instructions take operands that carry their element type at run time. So they are ordinary functions, compiled once
// in the model, and a type that an instruction does not take is a fault at its line.
#pragma once

#include <type_traits>

#include "ascend_sim/hooks.h"

namespace tl {
struct float_e4m3_t;
struct float_e5m2_t;
}  // namespace tl

namespace ascend_sim {

inline constexpr int kVectorBytes = 256;
inline constexpr int kBlockBytes = 32;

enum class Type { u8, s8, u16, s16, u32, s32, u64, s64, f32, f16, bf16, e4m3, e5m2, e2m1, e1m2, e8m0 };

// For floats narrower than fp32. Narrowing rounds to nearest even.
float widen(Type type, uint32_t bits);
uint32_t narrow(Type type, float value, bool saturate);

template <Type kType, typename Bits>
struct NarrowFloat {
  Bits bits;

  NarrowFloat() = default;
  NarrowFloat(float value) : bits(narrow(kType, value, sizeof(Bits) == 1)) {}
  operator float() const { return widen(kType, bits); }
};

template <Type kType>
struct OpaqueByte {
  uint8_t bits;
};

using half = NarrowFloat<Type::f16, uint16_t>;
using bfloat16_t = NarrowFloat<Type::bf16, uint16_t>;
using float8_e4m3_t = NarrowFloat<Type::e4m3, uint8_t>;
using float8_e5m2_t = NarrowFloat<Type::e5m2, uint8_t>;
using float8_e8m0_t = OpaqueByte<Type::e8m0>;
using float4_e2m1x2_t = OpaqueByte<Type::e2m1>;
using float4_e1m2x2_t = OpaqueByte<Type::e1m2>;

constexpr Type type_of(const uint8_t*) { return Type::u8; }
constexpr Type type_of(const int8_t*) { return Type::s8; }
constexpr Type type_of(const uint16_t*) { return Type::u16; }
constexpr Type type_of(const int16_t*) { return Type::s16; }
constexpr Type type_of(const uint32_t*) { return Type::u32; }
constexpr Type type_of(const int32_t*) { return Type::s32; }
constexpr Type type_of(const uint64_t*) { return Type::u64; }
constexpr Type type_of(const int64_t*) { return Type::s64; }
constexpr Type type_of(const float*) { return Type::f32; }
constexpr Type type_of(const tl::float_e4m3_t*) { return Type::e4m3; }
constexpr Type type_of(const tl::float_e5m2_t*) { return Type::e5m2; }

template <Type kType, typename Bits>
constexpr Type type_of(const NarrowFloat<kType, Bits>*) {
  return kType;
}

template <Type kType>
constexpr Type type_of(const OpaqueByte<kType>*) {
  return kType;
}

template <Type kType>
struct Vector {
  alignas(16) uint8_t bytes[kVectorBytes];
};

using vector_u8 = Vector<Type::u8>;
using vector_s8 = Vector<Type::s8>;
using vector_u16 = Vector<Type::u16>;
using vector_s16 = Vector<Type::s16>;
using vector_u32 = Vector<Type::u32>;
using vector_s32 = Vector<Type::s32>;
using vector_u64 = Vector<Type::u64>;
using vector_s64 = Vector<Type::s64>;
using vector_f32 = Vector<Type::f32>;
using vector_f16 = Vector<Type::f16>;
using vector_bf16 = Vector<Type::bf16>;
using vector_f8e4m3 = Vector<Type::e4m3>;
using vector_f8e5m2 = Vector<Type::e5m2>;
using vector_f8e8m0 = Vector<Type::e8m0>;
using vector_f4e2m1x2 = Vector<Type::e2m1>;
using vector_f4e1m2x2 = Vector<Type::e1m2>;
using vector_uint16_t = vector_u16;
using vector_uint32_t = vector_u32;

// One bit for each byte of a vector. A lane follows the bit of its first byte.
struct vector_bool {
  uint64_t words[kVectorBytes / 64];
};

using Mask = const vector_bool&;

// A register that an instruction reads.
struct In {
  Type type;
  const uint8_t* bytes;

  In(Type type, const uint8_t* bytes) : type(type), bytes(bytes) {}
  template <Type kType>
  In(const Vector<kType>& vector) : type(kType), bytes(vector.bytes) {}
};

// A register that an instruction writes. It may also be one of the inputs.
struct Out {
  Type type;
  uint8_t* bytes;

  Out(Type type, uint8_t* bytes) : type(type), bytes(bytes) {}
  template <Type kType>
  Out(Vector<kType>& vector) : type(kType), bytes(vector.bytes) {}
  operator In() const { return {type, bytes}; }
};

// A pointer into UB or GM.
struct Address {
  Type type;
  uint8_t* bytes;

  template <typename T>
  Address(T* pointer) : type(type_of(pointer)), bytes((uint8_t*)pointer) {}
};

// An immediate operand, which the instruction converts to its element type.
struct Scalar {
  float real;
  int64_t integer;

  template <typename T>
  Scalar(T value) : real(static_cast<float>(value)), integer(static_cast<int64_t>(value)) {}
};

// The vendor's options are tags, so that templates can branch on them.
template <auto kValue>
using Tag = std::integral_constant<decltype(kValue), kValue>;

}  // namespace ascend_sim
