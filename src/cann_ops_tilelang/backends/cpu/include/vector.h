// The vector of the CPU dialect, and its arithmetic.
//
// A vector is two registers: one holds the even elements and one the odd. In that order bf16 widens by a shift or a
// mask, and 8-bit and 4-bit codes pack by a shift, so the common loads and stores need no shuffle.
#pragma once
#include "registers.h"

namespace tl {

constexpr int kLanes = 2 * reg::kLanes;

template <class Register, class Element>
struct Vector {
  Register even, odd;

  Vector() = default;
  TL_INLINE Vector(Register even, Register odd) : even(even), odd(odd) {}
  // TileLang prints a broadcast as a cast of `(x, x)`, which is this conversion. Subtracting zero keeps a -0.
  TL_INLINE Vector(Element value) : even(value - Register{}), odd(even) {}
};

using Floats = Vector<reg::Float, float>;
using Ints = Vector<reg::Int, int32_t>;

#define TL_OPERATOR(Type, op) \
  TL_INLINE Type operator op(Type a, Type b) { return {a.even op b.even, a.odd op b.odd}; }
TL_OPERATOR(Floats, +)
TL_OPERATOR(Floats, -)
TL_OPERATOR(Floats, *)
TL_OPERATOR(Floats, /)
TL_OPERATOR(Ints, +)
TL_OPERATOR(Ints, -)
TL_OPERATOR(Ints, *)
TL_OPERATOR(Ints, &)
TL_OPERATOR(Ints, |)
TL_OPERATOR(Ints, ^)
TL_OPERATOR(Ints, <<)
TL_OPERATOR(Ints, >>)
#undef TL_OPERATOR

TL_INLINE Ints shift_right_unsigned(Ints a, int count) {
  return {(reg::Int)((reg::Unsigned)a.even >> count), (reg::Int)((reg::Unsigned)a.odd >> count)};
}

TL_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return {reg::fma(a.even, b.even, c.even), reg::fma(a.odd, b.odd, c.odd)};
}

// Where either operand is NaN, these give `b`.
template <class V>
TL_INLINE V minimum(V a, V b) {
  return {reg::min(a.even, b.even), reg::min(a.odd, b.odd)};
}
template <class V>
TL_INLINE V maximum(V a, V b) {
  return {reg::max(a.even, b.even), reg::max(a.odd, b.odd)};
}

// A comparison and its choice are one function, so that AVX-512 can keep the mask in a mask register.
template <class V, class W>
TL_INLINE W if_less(V a, V b, W yes, W no) {
  return {a.even < b.even ? yes.even : no.even, a.odd < b.odd ? yes.odd : no.odd};
}
template <class V, class W>
TL_INLINE W if_equal(V a, V b, W yes, W no) {
  return {a.even == b.even ? yes.even : no.even, a.odd == b.odd ? yes.odd : no.odd};
}

TL_INLINE Ints bits(Floats a) { return {(reg::Int)a.even, (reg::Int)a.odd}; }
TL_INLINE Floats from_bits(Ints a) { return {(reg::Float)a.even, (reg::Float)a.odd}; }
TL_INLINE Floats to_floats(Ints a) {
  return {__builtin_convertvector(a.even, reg::Float), __builtin_convertvector(a.odd, reg::Float)};
}

TL_INLINE int32_t bits(float a) {
  int32_t result;
  memcpy(&result, &a, sizeof result);
  return result;
}
TL_INLINE float from_bits(int32_t a) {
  float result;
  memcpy(&result, &a, sizeof result);
  return result;
}

TL_INLINE Floats pinned(Floats a) {
  Ints raw = bits(a);
  reg::pin(raw.even);
  reg::pin(raw.odd);
  return from_bits(raw);
}

TL_INLINE Floats side_by_side(Floats a, Floats b, bool is_odd) {
  return is_odd ? Floats(a.odd, b.odd) : Floats(a.even, b.even);
}

TL_INLINE Ints lane_indices() { return {2 * reg::iota(), 2 * reg::iota() + 1}; }

// Entry `index & 15` of a table of sixteen.
TL_INLINE Ints lookup(const int32_t* table, Ints index) {
  return {reg::lookup(table, index.even), reg::lookup(table, index.odd)};
}

TL_INLINE bool has_bits(Ints a, int32_t mask) { return reg::share_bits(a.even | a.odd, mask - reg::Int{}); }

TL_INLINE float total(Floats a) {
  reg::Int sums = (reg::Int)(a.even + a.odd);
#pragma GCC unroll 4
  for (int left = reg::kLanes; left > 1; left /= 2) {
    sums = (reg::Int)((reg::Float)reg::evens(sums, sums) + (reg::Float)reg::odds(sums, sums));
  }
  return from_bits(sums[0]);
}

}  // namespace tl
