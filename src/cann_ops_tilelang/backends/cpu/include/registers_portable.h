// The operations on one register in generic vector code, for any little-endian processor.
#pragma once

namespace tl::reg {

TL_INLINE Float fma(Float a, Float b, Float c) { return a * b + c; }
TL_INLINE Float min(Float a, Float b) { return a < b ? a : b; }
TL_INLINE Float max(Float a, Float b) { return a > b ? a : b; }

TL_INLINE Int widen(Shorts a) { return __builtin_convertvector(a, Int); }
TL_INLINE Int widen(Bytes a) { return __builtin_convertvector(a, Int); }
TL_INLINE Halves widen_bytes(Shorts a) {
  typedef int8_t Signed __attribute__((vector_size(sizeof(Shorts))));
  return __builtin_convertvector((Signed)a, Halves);
}
TL_INLINE Shorts low_bytes(Halves a) {
  typedef uint8_t Narrowed __attribute__((vector_size(sizeof(Shorts))));
  return (Shorts) __builtin_convertvector(a, Narrowed);
}
TL_INLINE Bytes low_bytes(Int a) { return __builtin_convertvector(a, Bytes); }
TL_INLINE Int join_halves(Int low, Int high) { return (low & 0xffff) | (high & ~0xffff); }

TL_INLINE Float from_half(Shorts a) {
  const Int bits = widen(a), magnitude = bits & 0x7fff;
  const Int normal = (magnitude << 13) + ((127 - 15) << 23);
  const Int subnormal = (Int)(__builtin_convertvector(magnitude, Float) * 0x1p-24f);
  const Int finite = magnitude < 0x400 ? subnormal : normal;
  return (Float)((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
}

TL_INLINE Shorts to_half(Float a) {
  const Int magnitude = (Int)a & 0x7fffffff;
  const Int normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats near 0.5 step by 2^-24, as subnormal halves do, so the addition rounds and leaves the code in the low bits.
  const Int subnormal = (Int)((Float)magnitude + 0.5f) - 0x3f000000;
  const Int finite = magnitude < ((127 - 14) << 23) ? subnormal : normal;
  const Int special = 0x7c00 | ((magnitude > 0x7f800000) & 0x200);
  return __builtin_convertvector((finite < 0x7c00 ? finite : special) | ((Int)a >> 16 & 0x8000), Shorts);
}

TL_INLINE Int evens(Int a, Int b) { return Int{a[0], a[2], b[0], b[2]}; }
TL_INLINE Int odds(Int a, Int b) { return Int{a[1], a[3], b[1], b[3]}; }
// The register is one 128-bit part.
TL_INLINE Int evens_within_parts(Int a, Int b) { return evens(a, b); }
TL_INLINE Int odds_within_parts(Int a, Int b) { return odds(a, b); }
TL_INLINE Int even_parts(Int a, Int) { return a; }
TL_INLINE Int odd_parts(Int, Int b) { return b; }
TL_INLINE Int zip_low(Int a, Int b) { return Int{a[0], b[0], a[1], b[1]}; }
TL_INLINE Int zip_high(Int a, Int b) { return Int{a[2], b[2], a[3], b[3]}; }

TL_INLINE Int lookup(const int32_t* table, Int index) {
  return Int{table[index[0] & 15], table[index[1] & 15], table[index[2] & 15], table[index[3] & 15]};
}

TL_INLINE Halves lookup(const int16_t* table, Halves index) {
  Halves entries{};
  for (int lane = 0; lane < 2 * kLanes; ++lane) entries[lane] = table[index[lane] & 7];
  return entries;
}
TL_INLINE Halves shift_left_or_clear(Halves a, Halves counts) { return (a << (counts & 7)) & (counts >= 0); }
// -1 in the lanes where the unsigned `a` is at least `b + 0x8000`, else 0. `b` is not negative.
TL_INLINE Halves is_far_above(Halves a, Halves b) { return (Halves)((UnsignedHalves)a ^ 0x8000) >= b; }
TL_INLINE Halves at_most_one(Halves a) { return (a != 0) & 1; }
TL_INLINE bool share_bits(Int a, Int b) {
  const Int both = a & b;
  return both[0] | both[1] | both[2] | both[3];
}
TL_INLINE bool has_nan(Float a, Float b) { return share_bits((a != a) | (b != b), ~Int{}); }

TL_INLINE Octets pack(Halves a, Halves b) {
  const auto saturated = [](Halves wide) { return low_bytes(wide < -128 ? -128 : wide > 127 ? 127 : wide); };
  const Shorts parts[] = {saturated(a), saturated(b)};
  Octets packed;
  memcpy(&packed, parts, sizeof packed);
  return packed;
}
TL_INLINE Halves unpack(Octets a, Octets b, int first) {
  Shorts low, high;
  memcpy(&low, (const char*)&a + first, sizeof low);
  memcpy(&high, (const char*)&b + first, sizeof high);
  return (widen_bytes(low) & 0xff) | widen_bytes(high) << 8;
}
TL_INLINE Halves unpack_first(Octets a, Octets b) { return unpack(a, b, 0); }
TL_INLINE Halves unpack_second(Octets a, Octets b) { return unpack(a, b, sizeof(Shorts)); }
TL_INLINE Octets to_packed_order(Octets a) { return a; }
TL_INLINE Octets to_memory_order(Octets a) { return a; }
TL_INLINE Shorts join_nibbles(Octets a) { return low_bytes((Halves)a | (Halves)a >> 4); }
TL_INLINE Octets lookup(const int8_t* table, Octets index) {
  Octets entries{};
  for (int lane = 0; lane < 4 * kLanes; ++lane) entries[lane] = table[index[lane] & 15];
  return entries & (index >= 0);
}
TL_INLINE bool has_negative(Octets a) { return share_bits((Int)a, (Int)(INT8_MIN - Octets{})); }

TL_INLINE Halves shifted_even_octets(Octets a, int count) { return (Halves)a << 8 >> (8 - count); }
TL_INLINE Int pair_products(Halves a, Halves b) {
  return ((Int)a << 16 >> 16) * ((Int)b << 16 >> 16) + ((Int)a >> 16) * ((Int)b >> 16);
}
TL_INLINE Octets shuffle_within_parts(Octets a, Octets index) { return lookup((const int8_t*)&a, index); }
TL_INLINE Shorts half_of(Halves a, bool is_second) {
  Shorts half;
  memcpy(&half, (const char*)&a + is_second * sizeof half, sizeof half);
  return half;
}
TL_INLINE void pin(Int&) {}

template <class Register>
TL_INLINE void stream(void* address, Register a) {
  memcpy(address, &a, sizeof a);
}
TL_INLINE void finish_streams() {}

}  // namespace tl::reg
