// One register of 8-bit integers, with a lane for each element of a pair of vectors. Its `count` is up to 2 * kLanes.
//
// The lanes are in the order in which the processor packs two registers. Only loads and stores have to mend that.
#pragma once
#include "access.h"

namespace tl {

struct Octets {
  reg::Octets lanes;

  Octets() = default;
  TL_INLINE Octets(reg::Octets lanes) : lanes(lanes) {}
  TL_INLINE Octets(int32_t value) : lanes((int8_t)value - reg::Octets{}) {}
};

#define TL_OPERATOR(op) \
  TL_INLINE Octets operator op(Octets a, Octets b) { return a.lanes op b.lanes; }
TL_OPERATOR(+)
TL_OPERATOR(-)
TL_OPERATOR(&)
TL_OPERATOR(|)
#undef TL_OPERATOR

TL_INLINE Octets minimum(Octets a, Octets b) { return a.lanes < b.lanes ? a.lanes : b.lanes; }
TL_INLINE Octets maximum(Octets a, Octets b) { return a.lanes > b.lanes ? a.lanes : b.lanes; }
TL_INLINE Octets if_less(Octets a, Octets b, Octets yes, Octets no) { return a.lanes < b.lanes ? yes.lanes : no.lanes; }
TL_INLINE Octets if_equal(Octets a, Octets b, Octets yes, Octets no) {
  return a.lanes == b.lanes ? yes.lanes : no.lanes;
}

// The compiler is told to expect none, so that it keeps its registers for the usual case.
TL_INLINE bool has_negative(Octets a) { return __builtin_expect(reg::has_negative(a.lanes), false); }

// Entry `index & 15` of a table of sixteen, or zero where the index is negative.
TL_INLINE Octets lookup(const int8_t* table, Octets index) { return reg::lookup(table, index.lanes); }

TL_INLINE Octets pack(Halves first, Halves second) { return reg::pack(first.lanes, second.lanes); }
TL_INLINE Halves unpack(Octets low, Octets high, bool is_second) {
  return is_second ? reg::unpack_second(low.lanes, high.lanes) : reg::unpack_first(low.lanes, high.lanes);
}

TL_INLINE Octets load_unordered(const uint8_t* address) { return read<reg::Octets>(address, 2 * kLanes); }
TL_INLINE Octets load_nibble_pair(const uint8_t* address, int64_t count) {
  const reg::Halves bytes = reg::widen_bytes(read<reg::Shorts>(address, (count + 1) / 2));
  return reg::to_packed_order((reg::Octets)((bytes & 0x000f) | (bytes << 4 & 0x0f00)));
}

TL_INLINE void store(uint8_t* address, Octets a, int64_t count, bool stream) {
  write(address, (reg::Int)reg::to_memory_order(a.lanes), count, stream);
}
// Every lane must be below 16.
TL_INLINE void store_nibbles(uint8_t* address, Octets a, int64_t count, bool stream) {
  write(address, reg::join_nibbles(a.lanes), count / 2, stream);
}

}  // namespace tl
