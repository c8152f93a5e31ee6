// TileLang's header, and the compiler intrinsics that generated code calls for MODE_MERGING.
//
// The vendor does not document these. TileLang says that they equal its own wrappers: the instruction, then a select.
#pragma once

#include_next <tl_templates/ascend/common.h>

using simd_inst::vabs, simd_inst::vneg, simd_inst::vnot, simd_inst::vsqrt, simd_inst::vexp, simd_inst::vln;
using simd_inst::vabsdif, simd_inst::vaxpy, simd_inst::vrelu, simd_inst::vcadd, simd_inst::vcmax, simd_inst::vcmin;
using simd_inst::vadd, simd_inst::vsub, simd_inst::vmul, simd_inst::vdiv, simd_inst::vmax, simd_inst::vmin;
using simd_inst::vadds, simd_inst::vmuls, simd_inst::vmaxs, simd_inst::vmins, simd_inst::vshls, simd_inst::vshrs;
using simd_inst::vand, simd_inst::vor, simd_inst::vxor, simd_inst::vshl, simd_inst::vshr;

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
