// The maxima of many groups at once. Each group gathers lane-wise maxima in a slot of one register, and kLanes slots
// are then reduced together, which costs three instructions a group in place of a horizontal reduction for each.
#pragma once
#include "access.h"

namespace tl {

TL_INLINE void clear_slot(int32_t* slot) { write(slot, reg::Int{}, sizeof(reg::Int), false); }

TL_INLINE void raise_slot(int32_t* slot, Ints a) {
  write(slot, reg::max(read<reg::Int>(slot, sizeof(reg::Int)), reg::max(a.even, a.odd)), sizeof(reg::Int), false);
}

// One register for kSlots slots, of which each takes up reg::kLanes / kSlots neighbouring lanes.
template <int kSlots>
TL_INLINE reg::Int merge_slots(const int32_t* slots) {
  if constexpr (kSlots == 1) {
    return read<reg::Int>(slots, sizeof(reg::Int));
  } else {
    const Ints halves =
        unzip(merge_slots<kSlots / 2>(slots), merge_slots<kSlots / 2>(slots + kSlots / 2 * reg::kLanes));
    return reg::max(halves.even, halves.odd);
  }
}

// Lane i is the maximum of slot i.
TL_INLINE Ints slot_maxima(const int32_t* slots) {
  return unzip(merge_slots<reg::kLanes>(slots), merge_slots<reg::kLanes>(slots + reg::kLanes * reg::kLanes));
}

}  // namespace tl
