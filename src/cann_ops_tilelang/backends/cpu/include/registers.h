// The processor's registers, as compiler vectors of TL_REGISTER_LANES lanes.
#pragma once
#include <stdint.h>
#include <string.h>

#define TL_INLINE inline __attribute__((always_inline))

namespace tl::reg {

constexpr int kLanes = TL_REGISTER_LANES;

typedef float Float __attribute__((vector_size(4 * kLanes)));
typedef int32_t Int __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Unsigned __attribute__((vector_size(4 * kLanes)));
typedef int16_t Halves __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedHalves __attribute__((vector_size(4 * kLanes)));
typedef int8_t Octets __attribute__((vector_size(4 * kLanes)));
// Parts of a register, with one narrow element for each 32-bit lane.
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

TL_INLINE Int iota() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Int indices;
  memcpy(&indices, kIndices, sizeof indices);
  return indices;
}

TL_INLINE Int min(Int a, Int b) { return a < b ? a : b; }
TL_INLINE Int max(Int a, Int b) { return a > b ? a : b; }

}  // namespace tl::reg

#if TL_REGISTER_LANES == 16
#include "registers_avx512.h"
#elif TL_REGISTER_LANES == 8
#include "registers_avx2.h"
#else
#include "registers_portable.h"
#endif
