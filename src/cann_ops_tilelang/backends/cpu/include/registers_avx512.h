// The operations on one register that compilers do not derive well from generic vector code: AVX-512.
#pragma once
#include <immintrin.h>

namespace tl::reg {

TL_INLINE Float fma(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
TL_INLINE Float min(Float a, Float b) { return _mm512_min_ps(a, b); }
TL_INLINE Float max(Float a, Float b) { return _mm512_max_ps(a, b); }

TL_INLINE Int widen(Shorts a) { return (Int)_mm512_cvtepu16_epi32((__m256i)a); }
TL_INLINE Int widen(Bytes a) { return (Int)_mm512_cvtepu8_epi32((__m128i)a); }
TL_INLINE Halves widen_bytes(Shorts a) { return (Halves)_mm512_cvtepi8_epi16((__m256i)a); }
TL_INLINE Shorts low_bytes(Halves a) { return (Shorts)_mm512_cvtepi16_epi8((__m512i)a); }
TL_INLINE Bytes low_bytes(Int a) { return (Bytes)_mm512_cvtepi32_epi8((__m512i)a); }
TL_INLINE Int join_halves(Int low, Int high) {
  return (Int)_mm512_mask_blend_epi16(0xaaaaaaaa, (__m512i)low, (__m512i)high);
}

TL_INLINE Float from_half(Shorts a) { return _mm512_cvtph_ps((__m256i)a); }
TL_INLINE Shorts to_half(Float a) { return (Shorts)_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT); }

TL_INLINE Int permute(Int a, Int b, Int index) {
  return (Int)_mm512_permutex2var_epi32((__m512i)a, (__m512i)index, (__m512i)b);
}
TL_INLINE Int evens(Int a, Int b) { return permute(a, b, 2 * iota()); }
TL_INLINE Int odds(Int a, Int b) { return permute(a, b, 2 * iota() + 1); }
TL_INLINE Int evens_within_parts(Int a, Int b) { return (Int)_mm512_shuffle_ps((__m512)a, (__m512)b, 0x88); }
TL_INLINE Int odds_within_parts(Int a, Int b) { return (Int)_mm512_shuffle_ps((__m512)a, (__m512)b, 0xdd); }
TL_INLINE Int even_parts(Int a, Int b) { return (Int)_mm512_shuffle_i32x4((__m512i)a, (__m512i)b, 0x88); }
TL_INLINE Int odd_parts(Int a, Int b) { return (Int)_mm512_shuffle_i32x4((__m512i)a, (__m512i)b, 0xdd); }
TL_INLINE Int zip_low(Int a, Int b) { return permute(a, b, (iota() >> 1) + (iota() & 1) * 16); }
TL_INLINE Int zip_high(Int a, Int b) { return permute(a, b, (iota() >> 1) + (iota() & 1) * 16 + 8); }

TL_INLINE Int lookup(const int32_t* table, Int index) {
  return (Int)_mm512_permutexvar_epi32((__m512i)index, _mm512_loadu_si512(table));
}

TL_INLINE Halves lookup(const int16_t* table, Halves index) {
  return (Halves)_mm512_permutexvar_epi16((__m512i)index,
                                          _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)));
}
TL_INLINE Halves shift_left_or_clear(Halves a, Halves counts) {
  return (Halves)_mm512_sllv_epi16((__m512i)a, (__m512i)counts);
}
TL_INLINE Halves is_far_above(Halves a, Halves b) { return (Halves)_mm512_subs_epu16((__m512i)a, (__m512i)b) >> 15; }
TL_INLINE Halves at_most_one(Halves a) { return (Halves)_mm512_min_epu16((__m512i)a, _mm512_set1_epi16(1)); }
TL_INLINE bool has_nan(Float a, Float b) { return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q); }
TL_INLINE bool share_bits(Int a, Int b) { return _mm512_test_epi32_mask((__m512i)a, (__m512i)b); }

TL_INLINE Octets pack(Halves a, Halves b) { return (Octets)_mm512_packs_epi16((__m512i)a, (__m512i)b); }
TL_INLINE Halves unpack_first(Octets a, Octets b) { return (Halves)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b); }
TL_INLINE Halves unpack_second(Octets a, Octets b) { return (Halves)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b); }
TL_INLINE Octets to_packed_order(Octets a) {
  return (Octets)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), (__m512i)a);
}
TL_INLINE Octets to_memory_order(Octets a) {
  return (Octets)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), (__m512i)a);
}
TL_INLINE Shorts join_nibbles(Octets a) {
  return low_bytes((Halves)_mm512_maddubs_epi16((__m512i)to_memory_order(a), _mm512_set1_epi16(0x1001)));
}
TL_INLINE Octets lookup(const int8_t* table, Octets index) {
  return (Octets)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), (__m512i)index);
}
TL_INLINE bool has_negative(Octets a) { return _mm512_movepi8_mask((__m512i)a); }

TL_INLINE Halves shifted_even_octets(Octets a, int count) {
  return (Halves)_mm512_maddubs_epi16(_mm512_set1_epi16(1 << count), (__m512i)a);
}
TL_INLINE Int pair_products(Halves a, Halves b) { return (Int)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
TL_INLINE Octets shuffle_within_parts(Octets a, Octets index) {
  return (Octets)_mm512_shuffle_epi8((__m512i)a, (__m512i)index);
}
TL_INLINE Shorts half_of(Halves a, bool is_second) {
  return (Shorts)(is_second ? _mm512_extracti64x4_epi64((__m512i)a, 1) : _mm512_castsi512_si256((__m512i)a));
}
TL_INLINE void pin(Int& a) { asm("" : "+v"(a)); }

TL_INLINE void stream(void* address, Int a) { _mm512_stream_si512((__m512i*)address, (__m512i)a); }
TL_INLINE void stream(void* address, Shorts a) { _mm256_stream_si256((__m256i*)address, (__m256i)a); }
TL_INLINE void stream(void* address, Bytes a) { _mm_stream_si128((__m128i*)address, (__m128i)a); }
TL_INLINE void finish_streams() { _mm_sfence(); }

}  // namespace tl::reg
