// The instructions of a SIMD vector function, grouped by the file that models them.
#pragma once

#include "ascend_sim/types.h"

namespace ascend_sim {

enum class Mode { kZeroing, kMerging };
using simulator::Rounding;
enum class Saturation { kOff, kOn };
enum class Part { k0, k1, k2, k3 };
enum class Choice { kFirst, kSecond };

inline constexpr Tag<Mode::kZeroing> MODE_ZEROING;
inline constexpr Tag<Mode::kMerging> MODE_MERGING;
inline constexpr Tag<Rounding::kNearestEven> ROUND_R;
inline constexpr Tag<Rounding::kNearestAway> ROUND_A;
inline constexpr Tag<Rounding::kFloor> ROUND_F;
inline constexpr Tag<Rounding::kCeil> ROUND_C;
inline constexpr Tag<Rounding::kTruncate> ROUND_Z;
inline constexpr Tag<Rounding::kOdd> ROUND_O;
inline constexpr Tag<Saturation::kOff> RS_DISABLE;
inline constexpr Tag<Saturation::kOn> RS_ENABLE;
inline constexpr Tag<Part::k0> PART_P0, PART_EVEN;
inline constexpr Tag<Part::k1> PART_P1, PART_ODD;
inline constexpr Tag<Part::k2> PART_P2;
inline constexpr Tag<Part::k3> PART_P3;
// TileLang's templates use these only to choose between two instructions, or not at all.
inline constexpr Tag<Choice::kFirst> LOWER, INC_ORDER, POS_LOWEST, Bin_N0, DINTLV_B8, DINTLV_B16, DINTLV_B32;
inline constexpr Tag<Choice::kFirst> POST_UPDATE, MODE_STORED, MODE_NO_STORED;
inline constexpr Tag<Choice::kSecond> HIGHER, DEC_ORDER, POS_HIGHEST, Bin_N1;

// model/masks.cc

// A value that is not negative counts the active lanes.
enum Pattern {
  PAT_M3 = -4,
  PAT_M4,
  PAT_H,
  PAT_Q,
  PAT_ALLF,
  PAT_VL1,
  PAT_VL2,
  PAT_VL3,
  PAT_VL4,
  PAT_VL8 = 8,
  PAT_VL16 = 16,
  PAT_VL32 = 32,
  PAT_VL64 = 64,
  PAT_VL128 = 128,
  PAT_ALL = 256,
};

vector_bool asc_create_mask_b8(Pattern pattern);
vector_bool asc_create_mask_b16(Pattern pattern);
vector_bool asc_create_mask_b32(Pattern pattern);
vector_bool asc_update_mask_b8(uint32_t& remaining);
vector_bool asc_update_mask_b16(uint32_t& remaining);
vector_bool asc_update_mask_b32(uint32_t& remaining);
void asc_and(vector_bool& dst, Mask a, Mask b, Mask mask);
void asc_or(vector_bool& dst, Mask a, Mask b, Mask mask);
void asc_xor(vector_bool& dst, Mask a, Mask b, Mask mask);
void asc_not(vector_bool& dst, Mask a, Mask mask);
void asc_select(vector_bool& dst, Mask a, Mask b, Mask mask);
void asc_pack_to_low(vector_bool& dst, Mask src);
void asc_pack_to_high(vector_bool& dst, Mask src);
void asc_unpack_lower(vector_bool& dst, Mask src);
void asc_unpack_upper(vector_bool& dst, Mask src);
void asc_intlv_b8(vector_bool& low, vector_bool& high, Mask a, Mask b);
void asc_intlv_b16(vector_bool& low, vector_bool& high, Mask a, Mask b);
void asc_intlv_b32(vector_bool& low, vector_bool& high, Mask a, Mask b);
void asc_deintlv_b8(vector_bool& even, vector_bool& odd, Mask a, Mask b);
void asc_deintlv_b16(vector_bool& even, vector_bool& odd, Mask a, Mask b);
void asc_deintlv_b32(vector_bool& even, vector_bool& odd, Mask a, Mask b);

// model/loads_stores.cc. Offsets count elements, or for a mask bytes.

enum Barrier { VV_ALL, VST_VLD, VLD_VST, VST_VST };

void asc_mem_bar(Barrier barrier);
void asc_loadalign(Out dst, Address src, int32_t offset);
void asc_loadalign_brc_elem(Out dst, Address src, int32_t offset);
void asc_loadalign_brc_datablock(Out dst, Address src, int32_t offset);
void asc_loadalign_brc_elem2datablock(Out dst, Address src, int32_t offset);
void asc_loadalign_upsample(Out dst, Address src, int32_t offset);
void asc_loadalign_downsample(Out dst, Address src, int32_t offset);
void asc_loadalign_unpack(Out dst, Address src, int32_t offset);
void asc_loadalign_unpack4(Out dst, Address src, int32_t offset);
void asc_loadalign_deintlv(Out even, Out odd, Address src);
void asc_loadalign(vector_bool& dst, uint32_t* src, int32_t offset);
void asc_loadalign_upsample(vector_bool& dst, uint32_t* src, int32_t offset);
void asc_loadalign_downsample(vector_bool& dst, uint32_t* src, int32_t offset);
void asc_gather_datablock(Out dst, Address base, In index, Mask mask = asc_create_mask_b32(PAT_ALL));
void asc_gather(Out dst, Address base, In index, Mask mask);
void asc_storealign(Address dst, In src, int32_t offset, Mask mask);
void asc_storealign(Address dst, In src, uint16_t block_stride, uint16_t first_block, Mask mask);
void asc_storealign(uint32_t* dst, Mask src, int32_t offset);
void asc_storealign_pack(uint32_t* dst, Mask src, int32_t offset);
void asc_storealign_1st(Address dst, In src, int32_t offset);
void asc_storealign_pack(Address dst, In src, int32_t offset, Mask mask);
void asc_storealign_pack_quarter(Address dst, In src, int32_t offset, Mask mask);
void asc_storealign_intlv(Address dst, In even, In odd);
void asc_scatter(Address base, In src, In index, Mask mask);

template <typename T>
void asc_storealign_postupdate(T*& dst, In src, uint16_t block_stride, uint16_t step_blocks, Mask mask) {
  asc_storealign(dst, src, block_stride, 0, mask);
  dst += step_blocks * kBlockBytes / sizeof(T);
}

#define ASCEND_SIM_POST_UPDATE(load)                       \
  template <typename T>                                    \
  void load##_postupdate(Out dst, T*& src, int32_t step) { \
    load(dst, src, 0);                                     \
    src += step;                                           \
  }

ASCEND_SIM_POST_UPDATE(asc_loadalign)
ASCEND_SIM_POST_UPDATE(asc_loadalign_brc_elem)
ASCEND_SIM_POST_UPDATE(asc_loadalign_brc_datablock)
ASCEND_SIM_POST_UPDATE(asc_loadalign_brc_elem2datablock)
ASCEND_SIM_POST_UPDATE(asc_loadalign_upsample)
ASCEND_SIM_POST_UPDATE(asc_loadalign_downsample)
ASCEND_SIM_POST_UPDATE(asc_loadalign_unpack)
ASCEND_SIM_POST_UPDATE(asc_loadalign_unpack4)

#undef ASCEND_SIM_POST_UPDATE

// model/arithmetic.cc

void asc_add(Out dst, In a, In b, Mask mask);
void asc_sub(Out dst, In a, In b, Mask mask);
void asc_mul(Out dst, In a, In b, Mask mask);
void asc_div(Out dst, In a, In b, Mask mask);
void asc_max(Out dst, In a, In b, Mask mask);
void asc_min(Out dst, In a, In b, Mask mask);
void asc_add_scalar(Out dst, In a, Scalar b, Mask mask);
void asc_mul_scalar(Out dst, In a, Scalar b, Mask mask);
void asc_max_scalar(Out dst, In a, Scalar b, Mask mask);
void asc_min_scalar(Out dst, In a, Scalar b, Mask mask);
void asc_abs(Out dst, In a, Mask mask);
void asc_abs_sub(Out dst, In a, In b, Mask mask);
void asc_neg(Out dst, In a, Mask mask);
void asc_relu(Out dst, In a, Mask mask);
void asc_prelu(Out dst, In a, In slope, Mask mask);
void asc_leakyrelu(Out dst, In a, Scalar slope, Mask mask);
void asc_mull(Out low, Out high, In a, In b, Mask mask);
void asc_sqrt(Out dst, In a, Mask mask);
void asc_exp(Out dst, In a, Mask mask);
void asc_ln(Out dst, In a, Mask mask);
void asc_exp_sub(Out dst, In a, In b, Mask mask);
void asc_axpy(Out dst, In a, Scalar b, Mask mask);
void asc_madd(Out dst, In a, In b, Mask mask);
void vmadd(Out dst, In a, In b, Mask mask, Mode mode);
void vmula(Out dst, In a, In b, Mask mask, Mode mode);

// model/counting.cc

void asc_add(vector_bool& carry, Out dst, In a, In b, Mask mask);
void asc_sub(vector_bool& carry, Out dst, In a, In b, Mask mask);
void asc_addc(vector_bool& carry, Out dst, In a, In b, Mask carry_in, Mask mask);
void asc_subc(vector_bool& carry, Out dst, In a, In b, Mask carry_in, Mask mask);
void asc_frequency_histogram_bin0(Out dst, In src, Mask mask);
void asc_frequency_histogram_bin1(Out dst, In src, Mask mask);
void asc_cumulative_histogram_bin0(Out dst, In src, Mask mask);
void asc_cumulative_histogram_bin1(Out dst, In src, Mask mask);

// model/logic.cc

void asc_and(Out dst, In a, In b, Mask mask);
void asc_or(Out dst, In a, In b, Mask mask);
void asc_xor(Out dst, In a, In b, Mask mask);
void asc_not(Out dst, In a, Mask mask);
void asc_shiftleft(Out dst, In a, In shift, Mask mask);
void asc_shiftright(Out dst, In a, In shift, Mask mask);
void asc_shiftleft_scalar(Out dst, In a, int16_t shift, Mask mask);
void asc_shiftright_scalar(Out dst, In a, int16_t shift, Mask mask);
void asc_eq(vector_bool& dst, In a, In b, Mask mask);
void asc_ne(vector_bool& dst, In a, In b, Mask mask);
void asc_lt(vector_bool& dst, In a, In b, Mask mask);
void asc_le(vector_bool& dst, In a, In b, Mask mask);
void asc_gt(vector_bool& dst, In a, In b, Mask mask);
void asc_ge(vector_bool& dst, In a, In b, Mask mask);
void asc_eq_scalar(vector_bool& dst, In a, Scalar b, Mask mask);
void asc_ne_scalar(vector_bool& dst, In a, Scalar b, Mask mask);
void asc_lt_scalar(vector_bool& dst, In a, Scalar b, Mask mask);
void asc_le_scalar(vector_bool& dst, In a, Scalar b, Mask mask);
void asc_gt_scalar(vector_bool& dst, In a, Scalar b, Mask mask);
void asc_ge_scalar(vector_bool& dst, In a, Scalar b, Mask mask);

// model/reductions.cc

void asc_reduce_sum(Out dst, In src, Mask mask);
void asc_reduce_max(Out dst, In src, Mask mask);
void asc_reduce_min(Out dst, In src, Mask mask);
void asc_reduce_sum_datablock(Out dst, In src, Mask mask);
void asc_reduce_max_datablock(Out dst, In src, Mask mask);
void asc_reduce_min_datablock(Out dst, In src, Mask mask);
void asc_pair_reduce_sum(Out dst, In src, Mask mask);

// model/permutations.cc

void asc_duplicate_scalar(Out dst, Scalar value, Mask mask);
void asc_duplicate(Out dst, In src, Mask mask);
void asc_duplicate_highest(Out dst, In src, Mask mask);
void asc_arange(Out dst, Scalar first);
void asc_arange_descend(Out dst, Scalar last);
void asc_select(Out dst, In a, In b, Mask mask);
void asc_gather(Out dst, In src, In index);
void asc_squeeze(Out dst, In src, Mask mask);
void asc_unsqueeze(Out dst, Mask mask);
void asc_intlv(Out low, Out high, In a, In b);
void asc_deintlv(Out even, Out odd, In a, In b);
void asc_pack_to_low(Out dst, In src);
void asc_pack_to_high(Out dst, In src);
void asc_unpack_lower(Out dst, In src);
void asc_unpack_upper(Out dst, In src);

// model/conversions.cc

struct Conversion {
  Rounding rounding = Rounding::kNearestEven;
  Saturation saturation = Saturation::kOff;
  Part part = Part::k0;
  Mode mode = Mode::kZeroing;

  void set(Rounding value) { rounding = value; }
  void set(Saturation value) { saturation = value; }
  void set(Part value) { part = value; }
  void set(Mode value) { mode = value; }
};

void convert(Out dst, In src, Mask mask, Conversion conversion);

// Which options come, and in what order, depends on the types.
template <typename... Options>
void vcvt(Out dst, In src, Mask mask, Options...) {
  Conversion conversion;
  (conversion.set(Options::value), ...);
  convert(dst, src, mask, conversion);
}

}  // namespace ascend_sim
