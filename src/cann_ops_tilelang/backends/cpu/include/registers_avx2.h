// The operations on one register that compilers do not derive well from generic vector code: AVX2, FMA and F16C.
#pragma once
#include <immintrin.h>

namespace tl::reg {

TL_INLINE Float fma(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }
TL_INLINE Float min(Float a, Float b) { return _mm256_min_ps(a, b); }
TL_INLINE Float max(Float a, Float b) { return _mm256_max_ps(a, b); }

TL_INLINE Int widen(Shorts a) { return (Int)_mm256_cvtepu16_epi32((__m128i)a); }
TL_INLINE Int widen(Bytes a) { return (Int)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)a)); }
TL_INLINE Halves widen_bytes(Shorts a) { return (Halves)_mm256_cvtepi8_epi16((__m128i)a); }
TL_INLINE Shorts low_bytes(Halves a) {
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)a, _mm256_set1_epi64x(0x0e0c0a0806040200));
  return (Shorts)_mm256_castsi256_si128(_mm256_permute4x64_epi64(gathered, 0x08));
}
TL_INLINE Bytes low_bytes(Int a) {
  const __m256i gathered = _mm256_shuffle_epi8((__m256i)a, _mm256_set1_epi32(0x0c080400));
  return (Bytes)_mm_cvtsi128_si64(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32(gathered, (__m256i)(4 * iota()))));
}
TL_INLINE Int join_halves(Int low, Int high) { return (Int)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xaa); }

TL_INLINE Float from_half(Shorts a) { return _mm256_cvtph_ps((__m128i)a); }
TL_INLINE Shorts to_half(Float a) { return (Shorts)_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT); }

// AVX2 shuffles work within 128-bit halves; this swaps the two middle quarters to make up for it.
TL_INLINE __m256i swap_middle(__m256i a) { return _mm256_permute4x64_epi64(a, 0xd8); }
TL_INLINE Int evens_within_parts(Int a, Int b) { return (Int)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88); }
TL_INLINE Int odds_within_parts(Int a, Int b) { return (Int)_mm256_shuffle_ps((__m256)a, (__m256)b, 0xdd); }
TL_INLINE Int even_parts(Int a, Int b) { return (Int)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x20); }
TL_INLINE Int odd_parts(Int a, Int b) { return (Int)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x31); }
TL_INLINE Int evens(Int a, Int b) { return (Int)swap_middle((__m256i)evens_within_parts(a, b)); }
TL_INLINE Int odds(Int a, Int b) { return (Int)swap_middle((__m256i)odds_within_parts(a, b)); }
TL_INLINE Int zip_low(Int a, Int b) {
  return (Int)_mm256_unpacklo_epi32(swap_middle((__m256i)a), swap_middle((__m256i)b));
}
TL_INLINE Int zip_high(Int a, Int b) {
  return (Int)_mm256_unpackhi_epi32(swap_middle((__m256i)a), swap_middle((__m256i)b));
}

TL_INLINE Int lookup(const int32_t* table, Int index) {
  const __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps((const float*)table), (__m256i)index);
  const __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps((const float*)table + 8), (__m256i)index);
  return (Int)_mm256_blendv_ps(low, high, (__m256)(index << 28));
}

TL_INLINE Halves lookup(const int16_t* table, Halves index) {
  const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (Halves)_mm256_shuffle_epi8(
      entries,
      _mm256_add_epi16(_mm256_mullo_epi16((__m256i)(index & 7), _mm256_set1_epi16(0x0202)), _mm256_set1_epi16(0x0100)));
}
// AVX2 has no such shift, so this multiplies by a power of two. The shuffle gives zero for a negative index.
TL_INLINE Halves shift_left_or_clear(Halves a, Halves counts) {
  const __m256i index = _mm256_max_epi16((__m256i)counts, _mm256_set1_epi16(-1)) | _mm256_set1_epi16(INT16_MIN);
  return a * (Halves)_mm256_shuffle_epi8(_mm256_set1_epi64x(0x8040201008040201), index);
}
TL_INLINE Halves is_far_above(Halves a, Halves b) {
  return (Halves)_mm256_cmpgt_epi16(_mm256_setzero_si256(), _mm256_subs_epu16((__m256i)a, (__m256i)b));
}
TL_INLINE Halves at_most_one(Halves a) { return (Halves)_mm256_min_epu16((__m256i)a, _mm256_set1_epi16(1)); }
TL_INLINE bool has_nan(Float a, Float b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)); }
TL_INLINE bool share_bits(Int a, Int b) { return !_mm256_testz_si256((__m256i)a, (__m256i)b); }

TL_INLINE Octets pack(Halves a, Halves b) { return (Octets)_mm256_packs_epi16((__m256i)a, (__m256i)b); }
TL_INLINE Halves unpack_first(Octets a, Octets b) { return (Halves)_mm256_unpacklo_epi8((__m256i)a, (__m256i)b); }
TL_INLINE Halves unpack_second(Octets a, Octets b) { return (Halves)_mm256_unpackhi_epi8((__m256i)a, (__m256i)b); }
TL_INLINE Octets to_packed_order(Octets a) { return (Octets)swap_middle((__m256i)a); }
TL_INLINE Octets to_memory_order(Octets a) { return (Octets)swap_middle((__m256i)a); }
TL_INLINE Shorts join_nibbles(Octets a) {
  const __m256i joined = _mm256_maddubs_epi16((__m256i)a, _mm256_set1_epi16(0x1001));
  const __m256i bytes = _mm256_packus_epi16(joined, joined);
  return (Shorts)_mm256_castsi256_si128(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0)));
}
TL_INLINE Octets lookup(const int8_t* table, Octets index) {
  return (Octets)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)),
                                     (__m256i)index);
}
TL_INLINE bool has_negative(Octets a) { return _mm256_movemask_epi8((__m256i)a); }

TL_INLINE Halves shifted_even_octets(Octets a, int count) {
  return (Halves)_mm256_maddubs_epi16(_mm256_set1_epi16(1 << count), (__m256i)a);
}
TL_INLINE Int pair_products(Halves a, Halves b) { return (Int)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
TL_INLINE Octets shuffle_within_parts(Octets a, Octets index) {
  return (Octets)_mm256_shuffle_epi8((__m256i)a, (__m256i)index);
}
TL_INLINE Shorts half_of(Halves a, bool is_second) {
  return (Shorts)(is_second ? _mm256_extracti128_si256((__m256i)a, 1) : _mm256_castsi256_si128((__m256i)a));
}
TL_INLINE void pin(Int& a) { asm("" : "+v"(a)); }

TL_INLINE void stream(void* address, Int a) { _mm256_stream_si256((__m256i*)address, (__m256i)a); }
TL_INLINE void stream(void* address, Shorts a) { _mm_stream_si128((__m128i*)address, (__m128i)a); }
TL_INLINE void stream(void* address, Bytes a) { _mm_stream_si64((long long*)address, (int64_t)a); }
TL_INLINE void finish_streams() { _mm_sfence(); }

}  // namespace tl::reg
