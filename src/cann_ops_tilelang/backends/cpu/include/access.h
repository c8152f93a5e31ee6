// Loads and stores of vectors. `count` is the number of elements that exist, from 1 to kLanes; the others load as zero
// and are not stored. In a kernel's main loops it is the constant kLanes, and each access is one instruction.
#pragma once
#include <utility>

#include "halves.h"

namespace tl {

struct Half {
  uint16_t bits;
};
using BFloat = uint16_t;

template <class Register>
TL_INLINE Register read(const void* address, int64_t bytes) {
  Register value{};
  if (bytes >= (int64_t)sizeof value) {
    memcpy(&value, address, sizeof value);
  } else if (bytes > 0) {
    memcpy(&value, address, bytes);
  }
  return value;
}

// A streaming write bypasses the caches, which saves reading the line first. It needs an aligned, whole register.
template <class Register>
TL_INLINE void write(void* address, Register value, int64_t bytes, bool stream) {
  if (bytes < (int64_t)sizeof value) {
    const Register copy = value;
    if (bytes > 0) memcpy(address, &copy, bytes);
  } else if (stream) {
    reg::stream(address, value);
  } else {
    memcpy(address, &value, sizeof value);
  }
}

TL_INLINE Ints unzip(reg::Int low, reg::Int high) { return {reg::evens(low, high), reg::odds(low, high)}; }

TL_INLINE Ints load(const int32_t* address, int64_t count) {
  return unzip(read<reg::Int>(address, 4 * count), read<reg::Int>(address + reg::kLanes, 4 * (count - reg::kLanes)));
}
TL_INLINE Floats load(const float* address, int64_t count) { return from_bits(load((const int32_t*)address, count)); }

TL_INLINE Halves load_bits(const BFloat* address, int64_t count) { return read<reg::Halves>(address, 2 * count); }
TL_INLINE Floats load(const BFloat* address, int64_t count) {
  return from_bits(as_high_halves(load_bits(address, count)));
}

// The entries of a table that has one for each bf16. Scalar loads are used, because most processors' gather is slower.
template <int... kIndices>
TL_INLINE Floats gather(const float* table, const BFloat* address, std::integer_sequence<int, kIndices...>) {
  return {reg::Float{table[address[2 * kIndices]]...}, reg::Float{table[address[2 * kIndices + 1]]...}};
}
TL_INLINE Floats gather(int64_t table, const BFloat* address, int64_t count) {
  const Halves padded = load_bits(address, count);
  return gather((const float*)table, count >= kLanes ? address : (const BFloat*)&padded,
                std::make_integer_sequence<int, reg::kLanes>());
}

TL_INLINE Floats load(const Half* address, int64_t count) {
  const reg::Float low = reg::from_half(read<reg::Shorts>(address, 2 * count));
  const reg::Float high = reg::from_half(read<reg::Shorts>(address + reg::kLanes, 2 * (count - reg::kLanes)));
  return from_bits(unzip((reg::Int)low, (reg::Int)high));
}

// Integers narrower than a lane arrive in its low bits. The bits above them are unspecified.
TL_INLINE Ints load(const int16_t* address, int64_t count) {
  const reg::Int pairs = read<reg::Int>(address, 2 * count);
  return {pairs, pairs >> 16};
}
TL_INLINE Ints load_nibbles(const uint8_t* address, int64_t count) {
  const reg::Int pairs = reg::widen(read<reg::Bytes>(address, (count + 1) / 2));
  return {pairs, pairs >> 4};
}

// Bytes repeat their top bit in the bits above them.
TL_INLINE Halves load_bits(const uint8_t* address, int64_t count) {
  return reg::widen_bytes(read<reg::Shorts>(address, count));
}

TL_INLINE void store(int32_t* address, Ints a, int64_t count, bool stream) {
  write(address, reg::zip_low(a.even, a.odd), 4 * count, stream);
  write(address + reg::kLanes, reg::zip_high(a.even, a.odd), 4 * (count - reg::kLanes), stream);
}
TL_INLINE void store(float* address, Floats a, int64_t count, bool stream) {
  store((int32_t*)address, bits(a), count, stream);
}

// These two spare the shuffles: the first half of the elements takes the even lanes, and the second the odd.
TL_INLINE Floats load_any_order(const float* address, int64_t count) {
  return {read<reg::Float>(address, 4 * count), read<reg::Float>(address + reg::kLanes, 4 * (count - reg::kLanes))};
}
TL_INLINE void store_any_order(float* address, Floats a, int64_t count, bool stream) {
  write(address, (reg::Int)a.even, 4 * count, stream);
  write(address + reg::kLanes, (reg::Int)a.odd, 4 * (count - reg::kLanes), stream);
}

// Rounds to nearest, ties to even. Every NaN becomes 0x7fc0.
TL_INLINE Halves round_to_bfloat(Floats a) {
  Ints exact = bits(a);
  if (__builtin_expect(reg::has_nan(a.even, a.odd), false)) exact = if_equal(a, a, exact, Ints(0x7fc00000));
  // A low half of 0x8000 is a tie, which goes up only under an odd high half.
  const Halves high = high_halves(exact);
  return high - Halves(reg::is_far_above(low_halves(exact).lanes, ~high.lanes & 1));
}
// Cuts off the low halves, but sets the last bit if one was not zero. A value then stays on its side of every number
// that has fewer bits, so a later rounding to those is that of the exact value.
TL_INLINE Halves cut_to_bfloat(Floats a) {
  return high_halves(bits(a)) | Halves(reg::at_most_one(low_halves(bits(a)).lanes));
}
TL_INLINE void store(BFloat* address, Floats a, int64_t count, bool stream) {
  write(address, (reg::Int)round_to_bfloat(a).lanes, 2 * count, stream);
}

// The same, but faster where the values mostly fit a bf16 exactly. A NaN that does keeps its bits.
TL_INLINE void store_mostly_exact(BFloat* address, Floats a, int64_t count, bool stream) {
  if (has_bits(bits(a), 0xffff)) return store(address, a, count, stream);
  write(address, (reg::Int)a.odd | (reg::Int)((reg::Unsigned)a.even >> 16), 2 * count, stream);
}

TL_INLINE void store(Half* address, Floats a, int64_t count, bool stream) {
  const Ints raw = bits(a);
  write(address, reg::to_half((reg::Float)reg::zip_low(raw.even, raw.odd)), 2 * count, stream);
  write(address + reg::kLanes, reg::to_half((reg::Float)reg::zip_high(raw.even, raw.odd)), 2 * (count - reg::kLanes),
        stream);
}

TL_INLINE void store(BFloat* address, Halves a, int64_t count, bool stream) {
  write(address, (reg::Int)a.lanes, 2 * count, stream);
}
// Takes the low byte of each lane.
TL_INLINE void store(uint8_t* address, Halves a, int64_t count, bool stream) {
  write(address, reg::low_bytes(a.lanes), count, stream);
}
// Every lane must be below 16.
TL_INLINE void store_nibbles(uint8_t* address, Halves a, int64_t count, bool stream) {
  const reg::Int pairs = (reg::Int)a.lanes;
  write(address, reg::low_bytes(pairs | pairs >> 12), count / 2, stream);
}

// Moves the bits of one vector's elements.
template <class Element>
TL_INLINE void copy(Element* target, const Element* source, int64_t count, bool stream) {
  constexpr int kPerRegister = sizeof(reg::Int) / sizeof(Element);
  for (int first = 0; first < kLanes; first += kPerRegister) {
    const int64_t bytes = (count - first) * (int64_t)sizeof(Element);
    write(target + first, read<reg::Int>(source + first, bytes), bytes, stream);
  }
}
template <class Element>
TL_INLINE void copy_run(Element* target, const Element* source, int64_t count, bool stream) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) copy(target + first, source + first, kLanes, stream);
  if (first < count) copy(target + first, source + first, count - first, stream);
}

TL_INLINE int32_t load_byte(const void* word, int64_t index) { return ((const uint8_t*)word)[index]; }
TL_INLINE Halves load_bytes(const void* word, int64_t index, int64_t count) {
  return load_bits((const uint8_t*)word + index, count);
}
TL_INLINE void store_bytes(void* word, int64_t index, Halves a, int64_t count) {
  store((uint8_t*)word + index, a, count, false);
}
TL_INLINE void store_byte(void* word, int64_t index, int32_t value) { ((uint8_t*)word)[index] = value; }

// Starts to fetch elements into the L2 cache. The address need not be valid.
template <class Element>
TL_INLINE void prefetch(const Element* address, int count) {
  for (size_t byte = 0; byte < count * sizeof(Element); byte += 64) {
    __builtin_prefetch((const char*)address + byte, 0, 2);
  }
}

}  // namespace tl
