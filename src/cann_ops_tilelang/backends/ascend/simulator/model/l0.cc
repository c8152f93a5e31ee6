// MTE1, which moves whole fractals of operands and of their scales from L1 into L0A and L0B.
#include "fractals.h"
#include "lanes.h"

namespace ascend_sim {
namespace {

// Runs of fractals in one memory.
struct Runs {
  Memory& memory;
  size_t base, first, count, stride, length;  // the pointer that the kernel gave, and bytes from there

  std::vector<uint8_t*> access(Access access) const {
    memory.require_in_buffer(access, PIPE_MTE1, base, first + span_of(count, stride, length));
    std::vector<uint8_t*> runs(count);
    for (size_t run = 0; run < count; ++run) {
      runs[run] = memory.access(access, PIPE_MTE1, base + first + run * stride, length);
    }
    return runs;
  }
};

// Checks a load and starts it. Returns false if it is empty.
bool start_load(Address src, const Fractals& fractals) {
  issue(PIPE_MTE1);
  const Memory& l1 = ai_core->l1;
  l1.require_range(offset_of(src), "the load's first row of fractals", fractals.first_row, UINT16_MAX);
  l1.require_range(offset_of(src), "the load's first column of fractals", fractals.first_column, UINT16_MAX);
  l1.require_range(offset_of(src), "the load's count of rows of fractals", fractals.rows, UINT8_MAX);
  l1.require_range(offset_of(src), "the load's count of columns of fractals", fractals.columns, UINT8_MAX);
  if (fractals.src_stride < 0) unmodelled("a load from L1 with a negative stride");
  l1.require_range(offset_of(src), "the load's stride in L0", fractals.dst_stride, UINT16_MAX);
  l1.require_alignment(offset_of(src), kBlockBytes);
  return fractals.rows && fractals.columns;
}

void copy_runs(const Runs& to, const Runs& from) {
  const auto sources = from.access(Access::kRead), targets = to.access(Access::kWrite);
  for (size_t run = 0; run < from.count; ++run) std::memcpy(targets[run], sources[run], from.length);
}

// Element (row, column) of the panels `from` becomes (column, row) of the panels `to`.
void transpose_panels(const Runs& to, const Runs& from, int bits) {
  const auto sources = from.access(Access::kRead), targets = to.access(Access::kWrite);
  const size_t per_block = 8 * kBlockBytes / bits;
  for (size_t row = 0; row < from.length / kBlockBytes; ++row) {
    for (size_t column = 0; column < from.count * per_block; ++column) {
      const uint8_t* source = sources[column / per_block] + row * kBlockBytes + column % per_block * bits / 8;
      uint8_t* target = targets[row / per_block] + column * kBlockBytes + row % per_block * bits / 8;
      if (bits == 4) {
        const int code = *source >> column % 2 * 4 & 0xf;
        *target = row % 2 ? *target | code << 4 : code;
      } else {
        std::copy_n(source, bits / 8, target);
      }
    }
  }
}

}  // namespace

void load_operand(Operand operand, Address dst, Address src, const Fractals& fractals, bool transpose) {
  if (!start_load(src, fractals)) return;
  const auto [first_row, first_column, rows, columns, src_stride, dst_stride] = fractals;
  Memory& l0 = ai_core->l0[int(operand)];
  l0.require_alignment(offset_of(dst), kFractalBytes);
  const auto bytes = [](int64_t count) { return size_t(count) * kFractalBytes; };
  const Runs from{ai_core->l1,     offset_of(src),    bytes(first_column * src_stride + first_row),
                  size_t(columns), bytes(src_stride), bytes(rows)};
  outcome->l0_loaded_bytes += bytes(rows * columns);
  if (!transpose) return copy_runs({l0, offset_of(dst), 0, from.count, bytes(dst_stride), from.length}, from);

  const int bits = bits_of(src.type), per_block = 8 * kBlockBytes / bits;
  const size_t new_rows = columns * per_block, new_columns = rows * kFractalRows;
  if (new_rows % kFractalRows || new_columns % per_block) {
    fail("undefined", ai_core->l1.buffer_at(offset_of(src)), "%d by %d fractals of %s do not transpose to whole ones",
         int(rows), int(columns), name_of(src.type));
  }
  transpose_panels({l0, offset_of(dst), 0, new_columns / per_block, bytes(dst_stride), new_rows * kBlockBytes}, from,
                   bits);
}

// Unlike an operand's, the fractals of scales follow each other along a row.
void load_scales(Operand operand, uint64_t dst, Address src, const Fractals& fractals) {
  if (!start_load(src, fractals)) return;
  const auto [first_row, first_column, rows, columns, src_stride, dst_stride] = fractals;
  Memory& scales = ai_core->scales[int(operand)];
  scales.require_alignment(dst, kScaleFractalBytes);
  const auto bytes = [](int64_t count) { return size_t(count) * kScaleFractalBytes; };
  const Runs from{ai_core->l1,  offset_of(src),    bytes(first_row * src_stride + first_column),
                  size_t(rows), bytes(src_stride), bytes(columns)};
  outcome->l0_loaded_bytes += bytes(rows * columns);
  copy_runs({scales, dst, 0, from.count, bytes(dst_stride), from.length}, from);
}

}  // namespace ascend_sim
