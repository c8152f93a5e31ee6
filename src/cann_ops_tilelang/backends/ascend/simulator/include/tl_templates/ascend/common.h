// TileLang's header, and the compiler intrinsics that generated code calls for MODE_MERGING.
//
// The vendor does not document these. TileLang says that they equal its own wrappers: the instruction, then a select.
// Its tests also give them types that the C API lacks: floats to the bit operations, and bf16 to vmuls.
#pragma once

#include_next <tl_templates/ascend/common.h>

using simd_inst::vabs, simd_inst::vneg, simd_inst::vsqrt, simd_inst::vexp, simd_inst::vln;
using simd_inst::vabsdif, simd_inst::vaxpy, simd_inst::vrelu, simd_inst::vcadd, simd_inst::vcmax, simd_inst::vcmin;
using simd_inst::vadd, simd_inst::vsub, simd_inst::vmul, simd_inst::vdiv, simd_inst::vmax, simd_inst::vmin;
using simd_inst::vadds, simd_inst::vmuls, simd_inst::vmaxs, simd_inst::vmins, simd_inst::vshls, simd_inst::vshrs;
using simd_inst::vshl, simd_inst::vshr;

namespace ascend_sim {

template <Type kType>
auto& as_bits(Vector<kType>& vector) {
  constexpr bool is_half = kType == Type::f16 || kType == Type::bf16;
  return reinterpret_cast<Vector<kType == Type::f32 ? Type::u32 : is_half ? Type::u16 : kType>&>(vector);
}

}  // namespace ascend_sim

#define ASCEND_SIM_BIT_OPERATION(name)                                                    \
  template <typename Register>                                                            \
  void name(Register& dst, Register a, Register b, Mask mask, Tag<Mode::kMerging> mode) { \
    simd_inst::name(as_bits(dst), as_bits(a), as_bits(b), mask, mode);                    \
  }

ASCEND_SIM_BIT_OPERATION(vand)
ASCEND_SIM_BIT_OPERATION(vor)
ASCEND_SIM_BIT_OPERATION(vxor)

#undef ASCEND_SIM_BIT_OPERATION

template <typename Register>
void vnot(Register& dst, Register a, Mask mask, Tag<Mode::kMerging> mode) {
  simd_inst::vnot(as_bits(dst), as_bits(a), mask, mode);
}

void vmuls(vector_bf16& dst, vector_bf16 a, auto scalar, Mask mask, Tag<Mode::kMerging> mode) {
  vector_bf16 b;
  asc_duplicate_scalar(b, scalar, mask);
  simd_inst::vmul(dst, a, b, mask, mode);
}

template <typename Register>
void vdup(Register& dst, Scalar value, Mask mask, Tag<Mode::kMerging>) {
  Register filled;
  asc_duplicate_scalar(filled, value, mask);
  asc_select(dst, filled, dst, mask);
}

template <typename Register>
void vdup(Register& dst, Register src, Mask mask, auto position, Tag<Mode::kMerging> mode) {
  simd_inst::vdupv(dst, src, mask, position, mode);
}
