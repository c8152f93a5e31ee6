// What fills L1: copies from GM, which change the layout on the way, copies from UB, and constants.
#include "fractals.h"
#include "gm.h"
#include "lanes.h"
#include "ub.h"

namespace ascend_sim {
namespace {

constexpr int64_t kMax16Bits = (1 << 16) - 1;

// MTE2 is the one pipe besides S that both kinds of core have.
Memory& l1_for_mte2(Address dst) {
  if (core->unit != kCube) fail("undefined", "", "only the Cube fills L1 from GM or with a constant");
  ai_core->l1.require_alignment(offset_of(dst), kBlockBytes);
  issue(PIPE_MTE2);
  return ai_core->l1;
}

// The lines of a matrix in GM are its rows, or with `by_columns` its columns. Zeros complete the last panel.
void copy_matrices(Address dst, Address src, int64_t src_stride, int64_t rows, int64_t columns,
                   int64_t src_matrix_stride, bool small_blocks, bool by_columns) {
  Memory& l1 = l1_for_mte2(dst);
  const size_t begin = offset_of(dst);
  if (!core->nz_layout) fail("undefined", l1.buffer_at(begin), "the copy into L1 has no layout set");
  const NzLayout& layout = *core->nz_layout;
  if (small_blocks || layout.row_stride != 1) unmodelled("a copy into L1 whose rows are not one block apart");
  l1.require_range(begin, "the copy's matrix count", layout.matrices, (1 << 12) - 1);
  l1.require_range(begin, "the copy's panel stride", layout.panel_stride, 1 << 14);
  l1.require_range(begin, "the copy's matrix stride", layout.matrix_stride, kMax16Bits);
  l1.require_range(begin, "the copy's row count", rows, kMax16Bits);
  l1.require_range(begin, "the copy's column count", columns, (1 << 21) - 1);
  l1.require_range(begin, "the copy's GM stride", src_stride, kMaxGmStride);
  if (layout.matrices == 0 || rows == 0 || columns == 0) return;
  ++outcome->copies;

  const int width = width_of(dst.type), per_block = kBlockBytes / width;
  const size_t panels = round_up(columns, per_block) / per_block;
  const size_t matrix_blocks = span_of(panels, layout.panel_stride, rows);
  l1.require_in_buffer(Access::kWrite, PIPE_MTE2, begin,
                       span_of(layout.matrices, layout.matrix_stride, matrix_blocks) * kBlockBytes);
  for (int64_t matrix = 0; matrix < layout.matrices; ++matrix) {
    const uint8_t* from = src.bytes + matrix * src_matrix_stride;
    for (int64_t line = 0; line < (by_columns ? columns : rows); ++line) {
      check_gm(Access::kRead, PIPE_MTE2, from + line * src_stride, (by_columns ? rows : columns) * width);
    }
    for (size_t panel = 0; panel < panels; ++panel) {
      const size_t at = begin + (matrix * layout.matrix_stride + panel * layout.panel_stride) * kBlockBytes;
      uint8_t* to = l1.access(Access::kWrite, PIPE_MTE2, at, rows * kBlockBytes);
      const int64_t first = panel * per_block, count = std::min<int64_t>(per_block, columns - first);
      std::memset(to, 0, rows * kBlockBytes);
      for (int64_t row = 0; row < rows; ++row, to += kBlockBytes) {
        if (!by_columns) std::memcpy(to, from + row * src_stride + first * width, count * width);
        for (int64_t column = 0; by_columns && column < count; ++column) {
          std::memcpy(to + column * width, from + (first + column) * src_stride + row * width, width);
        }
      }
    }
  }
}

}  // namespace

void asc_set_gm2l1_nz_para(int64_t matrices, int64_t row_stride, int64_t panel_stride, int64_t matrix_stride) {
  core->nz_layout = {matrices, row_stride, panel_stride, matrix_stride};
}

void asc_copy_gm2l1_nd2nz(Address dst, Address src, int64_t src_stride, asc_load_l2_cache_mode, int64_t rows,
                          int64_t columns, int64_t src_matrix_stride, bool small_blocks) {
  copy_matrices(dst, src, src_stride, rows, columns, src_matrix_stride, small_blocks, false);
}

void asc_copy_gm2l1_dn2nz(Address dst, Address src, int64_t src_stride, asc_load_l2_cache_mode, int64_t rows,
                          int64_t columns, int64_t src_matrix_stride, bool small_blocks) {
  copy_matrices(dst, src, src_stride, rows, columns, src_matrix_stride, small_blocks, true);
}

void asc_fill_l1(Address dst, uint32_t bits, const asc_fill_value_config& config) {
  Memory& l1 = l1_for_mte2(dst);
  const size_t begin = offset_of(dst);
  l1.require_range(begin, "the fill's repeat count", config.repeat, kMax16Bits / 2);
  l1.require_range(begin, "the fill's block count", config.blk_num, kMax16Bits / 2);
  l1.require_range(begin, "the fill's gap", config.dst_gap, kMax16Bits / 2);
  if (config.repeat == 0 || config.blk_num == 0) return;
  const size_t bytes = config.blk_num * kBlockBytes, stride = bytes + config.dst_gap * kBlockBytes;
  l1.require_in_buffer(Access::kWrite, PIPE_MTE2, begin, span_of(config.repeat, stride, bytes));
  uint32_t block[kBlockBytes / sizeof bits];
  std::fill(std::begin(block), std::end(block), bits);
  for (size_t run = begin; run < begin + config.repeat * stride; run += stride) {
    for (size_t at = run; at < run + bytes; at += kBlockBytes) {
      // TileLang pads a tile's rows and its columns with two fills, which share a corner.
      const bool is_filled = std::memcmp(l1.data() + at, block, kBlockBytes) == 0;
      std::memcpy(l1.access(Access::kWrite, PIPE_MTE2, at, kBlockBytes, is_filled), block, kBlockBytes);
    }
  }
}

void asc_copy_ub2l1(void* dst, void* src, int64_t bursts, int64_t burst_blocks, int64_t src_gap, int64_t dst_gap) {
  if (!grid.is_mixed()) fail("undefined", "", "only a kernel with a Cube and two vector cores can copy from UB to L1");
  Memory &ub = own_ub(), &l1 = ai_core->l1;
  const size_t from = ub.offset_of(src), to = reinterpret_cast<size_t>(dst);
  ub.require_range(from, "the copy's burst count", bursts, (1 << 12) - 1);
  ub.require_range(from, "the copy's burst length", burst_blocks, kMax16Bits);
  ub.require_range(from, "the copy's UB gap", src_gap, kMax16Bits);
  l1.require_range(to, "the copy's L1 gap", dst_gap, kMax16Bits);
  if (bursts == 0 || burst_blocks == 0) return;
  ub.require_alignment(from, kBlockBytes);
  l1.require_alignment(to, kBlockBytes);
  issue(PIPE_MTE3);
  ++outcome->copies;
  const size_t bytes = burst_blocks * kBlockBytes;
  const size_t src_stride = bytes + src_gap * kBlockBytes, dst_stride = bytes + dst_gap * kBlockBytes;
  ub.require_in_buffer(Access::kRead, PIPE_MTE3, from, span_of(bursts, src_stride, bytes));
  l1.require_in_buffer(Access::kWrite, PIPE_MTE3, to, span_of(bursts, dst_stride, bytes));
  for (int64_t burst = 0; burst < bursts; ++burst) {
    const uint8_t* data = ub.access(Access::kRead, PIPE_MTE3, from + burst * src_stride, bytes);
    std::memcpy(l1.access(Access::kWrite, PIPE_MTE3, to + burst * dst_stride, bytes), data, bytes);
  }
}

}  // namespace ascend_sim
