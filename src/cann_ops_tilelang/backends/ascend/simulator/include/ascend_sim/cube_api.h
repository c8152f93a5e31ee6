// What the Cube does, grouped by the file that models it.
//
// No scalar code may touch L1 or an L0, so a pointer into one of them is only ever its offset, as on the device.
#pragma once

#include "ascend_sim/core_api.h"

namespace ascend_sim {

using fp8_e8m0_t = float8_e8m0_t;

// model/l1.cc. Strides in L1 count blocks, and those in GM bytes.

struct asc_fill_value_config {
  uint64_t repeat, blk_num, dst_gap;
};

void asc_set_gm2l1_nz_para(int64_t matrices, int64_t row_stride, int64_t panel_stride, int64_t matrix_stride);
void asc_copy_gm2l1_nd2nz(Address dst, Address src, int64_t src_stride, asc_load_l2_cache_mode, int64_t rows,
                          int64_t columns, int64_t src_matrix_stride, bool small_blocks);
void asc_copy_gm2l1_dn2nz(Address dst, Address src, int64_t src_stride, asc_load_l2_cache_mode, int64_t rows,
                          int64_t columns, int64_t src_matrix_stride, bool small_blocks);
void asc_fill_l1(Address dst, uint32_t bits, const asc_fill_value_config& config);
void asc_copy_ub2l1(void* dst, void* src, int64_t bursts, int64_t burst_blocks, int64_t src_gap, int64_t dst_gap);

// model/l0.cc. Everything counts fractals.

struct Fractals {
  int64_t first_row, first_column, rows, columns, src_stride, dst_stride;
};

enum class Operand { kA, kB };

void load_operand(Operand operand, Address dst, Address src, const Fractals& fractals, bool transpose);
void load_scales(Operand operand, uint64_t dst, Address src, const Fractals& fractals);

void asc_copy_l12l0a(Address dst, Address src, auto... counts) {
  load_operand(Operand::kA, dst, src, {int64_t(counts)...}, false);
}

void asc_copy_l12l0b(Address dst, Address src, auto... counts) {
  load_operand(Operand::kB, dst, src, {int64_t(counts)...}, false);
}

void asc_copy_l12l0a_transpose(Address dst, Address src, auto... counts) {
  load_operand(Operand::kA, dst, src, {int64_t(counts)...}, true);
}

void asc_copy_l12l0b_transpose(Address dst, Address src, auto... counts) {
  load_operand(Operand::kB, dst, src, {int64_t(counts)...}, true);
}

void asc_copy_l12l0a_mx(uint64_t dst, Address src, auto... counts) {
  load_scales(Operand::kA, dst, src, {int64_t(counts)...});
}

void asc_copy_l12l0b_mx(uint64_t dst, Address src, auto... counts) {
  load_scales(Operand::kB, dst, src, {int64_t(counts)...});
}

// model/cube.cc

// TileLang passes a number to a product, and this type to the fixpipe.
enum asc_unit_flag_mode : int { kNoUnitFlag = 0, kKeepUnitFlag = 2, kUpdateUnitFlag = 3 };
enum class asc_hf32_round_mode { NEAREST_EVEN, NEAREST_AWAY };

void asc_enable_hf32();
void asc_disable_hf32();
void asc_set_hf32_round_mode(asc_hf32_round_mode mode);
void asc_mmad(Address c, Address a, Address b, int64_t m, int64_t k, int64_t n, int unit_flag, bool disable_gemv,
              bool from_bias, bool from_zero);
void asc_mmad_mx(Address c, Address a, Address b, int64_t m, int64_t k, int64_t n, int unit_flag, bool disable_gemv,
                 bool from_bias, bool from_zero);

// The order in which a product's fractals are computed shapes no result.
inline void asc_set_mmad_direction_m() {}
inline void asc_set_mmad_direction_n() {}

// model/fixpipe.cc

enum class asc_quant_mode : int { NoQuant = 0, F322F16 = 1, F322BF16 = 16 };
enum class asc_relu_pre_mode : int { NONE };
enum class asc_dual_dst_mode : int { kOneCore, kSplitRows, kSplitColumns };

void asc_set_l0c_copy_nz_para(int64_t matrices, int64_t src_matrix_stride, int64_t dst_matrix_stride);
void asc_copy_l0c2gm(Address dst, Address src, int64_t columns, int64_t rows, int64_t dst_stride, int64_t src_stride,
                     asc_store_l2_cache_mode, asc_unit_flag_mode unit_flag, asc_quant_mode conversion,
                     asc_relu_pre_mode relu, bool split_channels, bool to_rows, bool to_columns, bool clip);
void asc_copy_l0c2ub(Address dst, Address src, int64_t columns, int64_t rows, int64_t dst_stride, int64_t src_stride,
                     bool to_second_core, asc_dual_dst_mode split, asc_unit_flag_mode unit_flag,
                     asc_quant_mode conversion, asc_relu_pre_mode relu, bool split_channels, bool to_rows,
                     bool to_columns, bool clip);

}  // namespace ascend_sim
