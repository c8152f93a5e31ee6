// The fixpipe, which takes sums out of L0C to GM or UB, and changes their type and layout on the way.
#include "formats.h"
#include "fractals.h"
#include "gm.h"
#include "lanes.h"

namespace ascend_sim {
namespace {

// Sums in their new type, row after row.
struct Tile {
  size_t rows, columns, width;
  std::vector<uint8_t> bytes;

  const uint8_t* at(size_t row, size_t column) const { return &bytes[(row * columns + column) * width]; }
};

void require_plain(asc_relu_pre_mode relu, bool clip, bool split_channels, bool to_columns) {
  if (relu != asc_relu_pre_mode::NONE || clip) unmodelled("a ReLU in the fixpipe");
  if (split_channels) unmodelled("splitting channels in the fixpipe");
  if (to_columns) unmodelled("a transposing copy out of L0C");
}

void require_conversion(Type from, Type to, asc_quant_mode conversion) {
  const bool is_known = conversion == asc_quant_mode::NoQuant    ? to == from
                        : conversion == asc_quant_mode::F322F16  ? from == Type::f32 && to == Type::f16
                        : conversion == asc_quant_mode::F322BF16 ? from == Type::f32 && to == Type::bf16
                                                                 : false;
  if (!is_known) {
    fail("unmodelled", "", "a copy out of L0C from %s to %s is not modelled", name_of(from), name_of(to));
  }
}

Tile read_sums(Address src, Type type, int64_t rows, int64_t columns, int64_t stride, int unit_flag,
               asc_quant_mode conversion) {
  issue(PIPE_FIX);
  Memory& l0c = ai_core->l0c;
  const size_t begin = offset_of(src);
  if (!core->is_fixpipe_configured) fail("undefined", l0c.buffer_at(begin), "the copy out of L0C has no layout set");
  l0c.require_range(begin, "the copy's row count", rows, UINT16_MAX);
  l0c.require_range(begin, "the copy's column count", columns, (1 << 12) - 1);
  l0c.require_range(begin, "the copy's stride in L0C", stride, UINT16_MAX);
  if (rows == 0 || columns == 0) return {};
  l0c.require_alignment(begin, kSumRowBytes);
  require_conversion(src.type, type, conversion);
  ++outcome->copies;

  const size_t panels = round_up(columns, kSumColumns) / kSumColumns, panel_bytes = rows * kSumRowBytes;
  l0c.require_in_buffer(Access::kRead, PIPE_FIX, begin, span_of(panels, stride * kSumRowBytes, panel_bytes));
  const size_t width = width_of(type);
  Tile tile{size_t(rows), size_t(columns), width, std::vector<uint8_t>(rows * columns * width)};
  for (size_t panel = 0; panel < panels; ++panel) {
    const size_t at = begin + panel * stride * kSumRowBytes, first = panel * kSumColumns;
    pass_unit_flags(PIPE_FIX, unit_flag, at, panel_bytes);
    const auto* sums = reinterpret_cast<const float*>(l0c.access(Access::kRead, PIPE_FIX, at, panel_bytes));
    const size_t count = std::min<size_t>(kSumColumns, columns - first);
    for (int64_t row = 0; row < rows; ++row, sums += kSumColumns) {
      uint8_t* to = &tile.bytes[(row * columns + first) * width];
      if (type == src.type) {
        std::memcpy(to, sums, count * width);
      } else {
        std::transform(sums, sums + count, reinterpret_cast<uint16_t*>(to),
                       [=](float sum) { return narrow(type, sum, false); });
      }
    }
  }
  return tile;
}

// The part of a tile that goes to one vector core.
struct Share {
  size_t first_row, first_column, rows, columns;
};

// `stride` counts elements from one row to the next, or without `to_rows` from one panel to the next.
void write_share(Memory& ub, size_t begin, size_t stride, const Tile& tile, const Share& share, bool to_rows) {
  const size_t run_columns = to_rows ? share.columns : kSumColumns, run_bytes = run_columns * tile.width;
  if (share.columns % run_columns || run_bytes % kBlockBytes || stride * tile.width % kBlockBytes) {
    fail("alignment", ub.buffer_at(begin), "rows of %zu elements, %zu apart, do not fill whole blocks of UB",
         share.columns, stride);
  }
  ub.require_alignment(begin, kBlockBytes);
  const size_t panels = share.columns / run_columns, row_stride = to_rows ? stride * tile.width : run_bytes;
  const size_t span = span_of(panels, stride * tile.width, span_of(share.rows, row_stride, run_bytes));
  ub.require_in_buffer(Access::kWrite, PIPE_FIX, begin, span);
  for (size_t panel = 0; panel < panels; ++panel) {
    for (size_t row = 0; row < share.rows; ++row) {
      const size_t at = begin + panel * stride * tile.width + row * row_stride;
      std::memcpy(ub.access(Access::kWrite, PIPE_FIX, at, run_bytes),
                  tile.at(share.first_row + row, share.first_column + panel * run_columns), run_bytes);
    }
  }
}

}  // namespace

void asc_set_l0c_copy_nz_para(int64_t matrices, int64_t, int64_t) {
  if (matrices != 1) unmodelled("a copy of several matrices out of L0C");
  core->is_fixpipe_configured = true;
}

void asc_copy_l0c2gm(Address dst, Address src, int64_t columns, int64_t rows, int64_t dst_stride, int64_t src_stride,
                     asc_store_l2_cache_mode, asc_unit_flag_mode unit_flag, asc_quant_mode conversion,
                     asc_relu_pre_mode relu, bool split_channels, bool to_rows, bool to_columns, bool clip) {
  require_plain(relu, clip, split_channels, to_columns);
  if (!to_rows) unmodelled("a copy from L0C to GM that keeps the fractals");
  const Tile tile = read_sums(src, dst.type, rows, columns, src_stride, unit_flag, conversion);
  ai_core->l0c.require_range(offset_of(src), "the copy's GM stride", dst_stride, UINT32_MAX);
  for (size_t row = 0; row < tile.rows; ++row) {
    store_to_gm(PIPE_FIX, dst.bytes + row * dst_stride * tile.width, tile.at(row, 0), tile.columns * tile.width);
  }
}

void asc_copy_l0c2ub(Address dst, Address src, int64_t columns, int64_t rows, int64_t dst_stride, int64_t src_stride,
                     bool to_second_core, asc_dual_dst_mode split, asc_unit_flag_mode unit_flag,
                     asc_quant_mode conversion, asc_relu_pre_mode relu, bool split_channels, bool to_rows,
                     bool to_columns, bool clip) {
  require_plain(relu, clip, split_channels, to_columns);
  if (!grid.is_mixed()) fail("undefined", "", "only a kernel with a Cube and two vector cores can copy from L0C to UB");
  const Tile tile = read_sums(src, dst.type, rows, columns, src_stride, unit_flag, conversion);
  if (tile.bytes.empty()) return;
  const size_t begin = ai_core->ub[0].offset_of(dst.bytes);
  ai_core->ub[0].require_range(begin, "the copy's UB stride", dst_stride, UINT32_MAX);
  Share share{0, 0, tile.rows, tile.columns};
  if (split == asc_dual_dst_mode::kOneCore) {
    return write_share(ai_core->ub[to_second_core], begin, dst_stride, tile, share, to_rows);
  }
  const bool splits_rows = split == asc_dual_dst_mode::kSplitRows;
  if (splits_rows ? rows % 2 : columns % (2 * kSumColumns)) {
    fail("undefined", ai_core->l0c.buffer_at(offset_of(src)), "%d %s cannot be split between two vector cores",
         int(splits_rows ? rows : columns), splits_rows ? "rows" : "columns");
  }
  const size_t half_size = (splits_rows ? share.rows : share.columns) /= 2;
  for (Memory& ub : ai_core->ub) {
    write_share(ub, begin, dst_stride, tile, share, to_rows);
    (splits_rows ? share.first_row : share.first_column) += half_size;
  }
}

}  // namespace ascend_sim
