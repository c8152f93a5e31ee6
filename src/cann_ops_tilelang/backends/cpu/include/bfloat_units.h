// Products of bf16 pairs, on processors with AVX-512 that have instructions for them. They are written as assembly, so
// that a kernel needs no further flags, and the others build with any compiler.
#pragma once
#include "vector.h"

#if TL_REGISTER_LANES == 16
namespace tl {

// Each lane of `sums` gains the two products of its pair in `b` with the pair `a`.
TL_INLINE Floats pair_fma(const float* a, Floats b, Floats sums) {
  const reg::Int repeated = *(const int32_t*)a + reg::Int{};
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums.even) : "v"(repeated), "v"(b.even));
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums.odd) : "v"(repeated), "v"(b.odd));
  return sums;
}

// Gives all eight of AMX's tiles 16 rows of 64 bytes.
TL_INLINE void claim_matrix_unit() {
  struct alignas(64) Shapes {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Shapes kShapes{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("ldtilecfg %0" : : "m"(kShapes) : "memory");
}
TL_INLINE void release_matrix_unit() { asm volatile("tilerelease" : : : "memory"); }

#define TL_ZERO(tile) asm volatile("tilezero %%tmm" #tile : :)
#define TL_LOAD(tile, address, pitch) \
  asm volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(address), "r"((int64_t)(pitch)) : "memory")
#define TL_STORE(tile, address, pitch) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(address), "r"((int64_t)(pitch)) : "memory")
#define TL_MULTIPLY(sums, left, right) asm volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

// Does `pair_fma(left[i][d], right[d], sums[i])` for 32 rows i and each d below `depth`, a multiple of 16. The pitches
// count elements.
TL_INLINE void matrix_fma(const float* left, int64_t left_pitch, const Floats* right, int64_t depth, Floats* sums,
                          int64_t sums_pitch, bool is_first) {
  const int64_t left_bytes = left_pitch * sizeof(float), sums_bytes = sums_pitch * sizeof(Floats);
  Floats* lower = sums + 16 * sums_pitch;
  if (is_first) {
    TL_ZERO(0);
    TL_ZERO(1);
    TL_ZERO(2);
    TL_ZERO(3);
  } else {
    TL_LOAD(0, &sums->even, sums_bytes);
    TL_LOAD(1, &sums->odd, sums_bytes);
    TL_LOAD(2, &lower->even, sums_bytes);
    TL_LOAD(3, &lower->odd, sums_bytes);
  }
  for (int64_t d = 0; d < depth; d += 16) {
    TL_LOAD(4, left + d, left_bytes);
    TL_LOAD(6, &right[d].even, sizeof(Floats));
    TL_MULTIPLY(0, 4, 6);
    TL_LOAD(7, &right[d].odd, sizeof(Floats));
    TL_MULTIPLY(1, 4, 7);
    TL_LOAD(5, left + 16 * left_pitch + d, left_bytes);
    TL_MULTIPLY(2, 5, 6);
    TL_MULTIPLY(3, 5, 7);
  }
  TL_STORE(0, &sums->even, sums_bytes);
  TL_STORE(1, &sums->odd, sums_bytes);
  TL_STORE(2, &lower->even, sums_bytes);
  TL_STORE(3, &lower->odd, sums_bytes);
}

#undef TL_ZERO
#undef TL_LOAD
#undef TL_STORE
#undef TL_MULTIPLY

}  // namespace tl
#endif
