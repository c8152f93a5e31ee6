// A vector of 16-bit integers. It has as many lanes as the others but fits one register, so it costs half as much.
#pragma once
#include "vector.h"

namespace tl {

struct Halves {
  reg::Halves lanes;

  Halves() = default;
  TL_INLINE Halves(reg::Halves lanes) : lanes(lanes) {}
  TL_INLINE Halves(int32_t value) : lanes((int16_t)value - reg::Halves{}) {}
};

#define TL_OPERATOR(op) \
  TL_INLINE Halves operator op(Halves a, Halves b) { return a.lanes op b.lanes; }
TL_OPERATOR(+)
TL_OPERATOR(-)
TL_OPERATOR(&)
TL_OPERATOR(|)
TL_OPERATOR(<<)
TL_OPERATOR(>>)
#undef TL_OPERATOR

TL_INLINE Halves shift_right_unsigned(Halves a, int count) {
  return (reg::Halves)((reg::UnsignedHalves)a.lanes >> count);
}
// Each lane by its own count, which is at most 7. A negative count gives zero.
TL_INLINE Halves shift_left_or_clear(Halves a, Halves counts) {
  return reg::shift_left_or_clear(a.lanes, counts.lanes);
}

// Entry `index & 7` of a table of eight.
TL_INLINE Halves lookup(const int16_t* table, Halves index) { return reg::lookup(table, index.lanes); }

TL_INLINE Halves minimum(Halves a, Halves b) { return a.lanes < b.lanes ? a.lanes : b.lanes; }
TL_INLINE Halves maximum(Halves a, Halves b) { return a.lanes > b.lanes ? a.lanes : b.lanes; }
TL_INLINE Halves if_less(Halves a, Halves b, Halves yes, Halves no) { return a.lanes < b.lanes ? yes.lanes : no.lanes; }
TL_INLINE Halves if_equal(Halves a, Halves b, Halves yes, Halves no) {
  return a.lanes == b.lanes ? yes.lanes : no.lanes;
}

TL_INLINE Halves low_halves(Ints a) { return (reg::Halves)reg::join_halves(a.even, a.odd << 16); }
TL_INLINE Halves high_halves(Ints a) { return (reg::Halves)reg::join_halves(a.even >> 16, a.odd); }

// Each lane as the high half of an int32. For the bits of a bf16, these are the bits of its fp32 value.
TL_INLINE Ints as_high_halves(Halves a) { return {(reg::Int)a.lanes << 16, (reg::Int)a.lanes & ~0xffff}; }

}  // namespace tl
