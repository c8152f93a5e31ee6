// Takes the place of TileLang's header of this name, whose vectors are structs of scalars.
#pragma once
#include <math.h>

#include "../../bfloat_units.h"
#include "../../launch.h"
#include "../../maxima.h"
#include "../../products.h"

// The names that TileLang prints for float32x2, int32x2, int16x2, int8x2 and float16.
using float2 = tl::Floats;
using int32_t2 = tl::Ints;
using int16_t2 = tl::Halves;
using int8_t2 = tl::Octets;
using half = tl::Half;

namespace tl {

// Hides a value from TileLang's simplifier, but not from the compiler.
template <class Value>
TL_INLINE Value keep(Value value) {
  return value;
}

}  // namespace tl
