// The maxima of many groups at once. Each group gathers lane-wise maxima in a slot of one register, and kLanes slots
// are then reduced together, which costs three instructions a group in place of a horizontal reduction for each.
#pragma once
#include "access.h"

namespace tl {

TL_INLINE void clear_slot(void* slot) { write(slot, reg::Int{}, sizeof(reg::Int), false); }

template <class Register>
TL_INLINE Register larger(Register a, Register b) {
  return a > b ? a : b;
}

template <class Register>
TL_INLINE void raise_slot(void* slot, Register a, bool is_first) {
  write(slot, (reg::Int)(is_first ? a : larger(read<Register>(slot, sizeof a), a)), sizeof a, false);
}
TL_INLINE void raise_slot(int32_t* slot, Ints a, bool is_first) { raise_slot(slot, larger(a.even, a.odd), is_first); }
TL_INLINE void raise_slot(int16_t* slot, Halves a, bool is_first) { raise_slot(slot, a.lanes, is_first); }

// One register for kSlots slots. Up to four of them share each 128-bit part, which needs only the cheap shuffles that
// stay within parts. From there on the parts are merged, so that lane i ends up with slot i.
template <class Register, int kSlots>
TL_INLINE reg::Int merge_slots(const void* slots) {
  if constexpr (kSlots == 1) {
    return read<reg::Int>(slots, sizeof(reg::Int));
  } else {
    const reg::Int a = merge_slots<Register, kSlots / 2>(slots);
    const reg::Int b = merge_slots<Register, kSlots / 2>((const char*)slots + kSlots / 2 * sizeof(reg::Int));
    if constexpr (kSlots <= 4) {
      return (reg::Int)larger((Register)reg::evens_within_parts(a, b), (Register)reg::odds_within_parts(a, b));
    } else {
      return (reg::Int)larger((Register)reg::even_parts(a, b), (Register)reg::odd_parts(a, b));
    }
  }
}

template <class Register>
TL_INLINE Ints merge_all_slots(const void* slots) {
  const void* second_half = (const char*)slots + reg::kLanes * sizeof(reg::Int);
  return unzip(merge_slots<Register, reg::kLanes>(slots), merge_slots<Register, reg::kLanes>(second_half));
}

// Lane i is the maximum of slot i.
TL_INLINE Ints slot_maxima(const int32_t* slots) { return merge_all_slots<reg::Int>(slots); }
TL_INLINE Halves slot_maxima(const int16_t* slots) {
  const Ints pairs = merge_all_slots<reg::Halves>(slots);
  return maximum(low_halves(pairs), high_halves(pairs));
}

}  // namespace tl
