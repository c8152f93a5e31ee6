// What matrix products need: sums that fit one register, transposition, and ways to take packed weights apart.
#pragma once
#include "octets.h"

namespace tl {

// A vector as its registers hold it: the even elements, then the odd.
TL_INLINE Floats load_split(const void* address, int64_t bytes) {
  constexpr int64_t kHalf = sizeof(reg::Float);
  return {read<reg::Float>(address, bytes), read<reg::Float>((const char*)address + kHalf, bytes - kHalf)};
}
TL_INLINE void store_split(float* address, Floats a) {
  write(address, (reg::Int)a.even, sizeof a.even, false);
  write(address + reg::kLanes, (reg::Int)a.odd, sizeof a.odd, false);
}

// Each even lane of `sums` gains the products of its own lane and the next.
TL_INLINE Floats dot(Floats a, Floats b, Floats sums) {
  return {reg::fma(a.odd, b.odd, reg::fma(a.even, b.even, sums.even)), sums.odd};
}
TL_INLINE Ints dot(Halves a, Halves b, Ints sums) {
  reg::Int even = sums.even + reg::pair_products(a.lanes, b.lanes);
  // The compiler would reorder a chain of these additions, and run out of registers.
  reg::pin(even);
  return {even, sums.odd};
}

// The even lanes of `kCount` vectors, added up as `merge_slots` takes maxima.
template <int kCount>
TL_INLINE reg::Float merge_sums(const Floats* sums) {
  if constexpr (kCount == 1) {
    return sums->even;
  } else {
    const reg::Int a = (reg::Int)merge_sums<kCount / 2>(sums), b = (reg::Int)merge_sums<kCount / 2>(sums + kCount / 2);
    if constexpr (kCount <= 4) {
      return (reg::Float)reg::evens_within_parts(a, b) + (reg::Float)reg::odds_within_parts(a, b);
    } else {
      return (reg::Float)reg::even_parts(a, b) + (reg::Float)reg::odd_parts(a, b);
    }
  }
}

// Lane i is the sum of the even lanes of vector i.
TL_INLINE Floats even_totals(const Floats* sums) {
  return from_bits(
      unzip((reg::Int)merge_sums<reg::kLanes>(sums), (reg::Int)merge_sums<reg::kLanes>(sums + reg::kLanes)));
}

// Of a square of registers, of which every second one counts. Each round trades one bit of a register's number for one
// of a lane's.
TL_INLINE void transpose_quarter(reg::Int* target, const reg::Int* source) {
  reg::Int rows[reg::kLanes], next[reg::kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < reg::kLanes; ++i) rows[i] = source[2 * i];
#pragma GCC unroll 4
  for (int merged = 2; merged <= reg::kLanes; merged *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < reg::kLanes / 2; ++i) {
      const reg::Int a = rows[2 * i], b = rows[2 * i + 1];
      next[i] = merged <= 4 ? reg::evens_within_parts(a, b) : reg::even_parts(a, b);
      next[i + reg::kLanes / 2] = merged <= 4 ? reg::odds_within_parts(a, b) : reg::odd_parts(a, b);
    }
#pragma GCC unroll 16
    for (int i = 0; i < reg::kLanes; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < reg::kLanes; ++i) target[2 * i] = rows[i];
}

// Of kLanes vectors, with lanes counted in the order of `store_split`.
TL_INLINE void transpose(Floats* target, const Floats* source) {
#pragma GCC unroll 1
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int down = quarter / 2, across = quarter % 2;
    transpose_quarter((reg::Int*)target + across * kLanes + down, (const reg::Int*)source + down * kLanes + across);
  }
}

TL_INLINE Halves shifted_even_octets(Octets a, int count) { return reg::shifted_even_octets(a.lanes, count); }
TL_INLINE Halves as_halves(Octets a) { return (reg::Halves)a.lanes; }
TL_INLINE Octets as_octets(Halves a) { return (reg::Octets)a.lanes; }
TL_INLINE Ints as_words(Octets a) { return {(reg::Int)a.lanes, reg::Int{}}; }

TL_INLINE int64_t opaque(int64_t count) {
  asm volatile("" : "+r"(count));
  return count;
}

// One of the pair of vectors whose even and odd elements have these fp16 bits.
TL_INLINE Floats from_fp16(Halves evens, Halves odds, bool is_second) {
  return {reg::from_half(reg::half_of(evens.lanes, is_second)), reg::from_half(reg::half_of(odds.lanes, is_second))};
}

TL_INLINE Octets load_octets(const void* address, int64_t count) { return read<reg::Octets>(address, count); }
TL_INLINE void store_halves(void* address, Halves a) { write(address, (reg::Int)a.lanes, sizeof a, false); }

// The first or the second four bytes of each eight, from two registers' worth of memory.
TL_INLINE Octets load_words(const uint8_t* address, bool is_second) {
  const reg::Int a = read<reg::Int>(address, sizeof a), b = read<reg::Int>(address + sizeof a, sizeof b);
  return (reg::Octets)(is_second ? reg::odds_within_parts(a, b) : reg::evens_within_parts(a, b));
}

// Lane i is byte `order[i]` of the 2, 4, 8 or 16 at `address`, or zero where that is negative.
TL_INLINE Octets pick_bytes(const uint8_t* address, int count, Octets order) {
  typedef uint64_t Doubles __attribute__((vector_size(sizeof(reg::Int))));
  if (count == 16) return reg::lookup((const int8_t*)address, order.lanes);
  // Repeating a word in every part of a register costs only its load.
  const reg::Octets repeated = count == 8 ? (reg::Octets)(read<uint64_t>(address, 8) + Doubles{})
                                          : (reg::Octets)(read<int32_t>(address, count) + reg::Int{});
  return reg::shuffle_within_parts(repeated, order.lanes);
}

}  // namespace tl
