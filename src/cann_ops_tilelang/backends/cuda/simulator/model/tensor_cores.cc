// A warp's instructions for tiles: mma.sync, ldmatrix and stmatrix.
#include <bit>
#include <cmath>
#include <cstring>

#include "memory.h"
#include "tiles.h"
#include "warps.h"

namespace cuda_sim {

using tl::DataType;

namespace {

template <typename Part>
Part* const* meet_whole_warp(const char* instruction, Part* part) {
  void* const* lanes = meet_in_warp(instruction, ~0u, part);
  if (lanes_met() != ~0u) {
    fail("undefined", "", "%s needs all of warp %d, but only the lanes %#x are running", instruction,
         thread_number() / kWarp, lanes_met());
  }
  return (Part* const*)lanes;
}

// What `poison` leaves in an array. A NaN that a product computes has other bits.
bool is_unwritten(DataType type, const void* sums, int index) {
  if (type == DataType::kFloat16) return ((const uint16_t*)sums)[index] == 0xffff;
  if (type == DataType::kFloat64) return ((const uint64_t*)sums)[index] == ~uint64_t(0);
  const uint32_t bits = ((const uint32_t*)sums)[index];
  return type == DataType::kInt32 ? bits == 0x81818181 || bits == 0x7e7e7e7e : bits == ~0u;
}

void set_sum(DataType type, void* sums, int index, double value) {
  if (value != value) value = NAN;
  if (type == DataType::kFloat32) ((float*)sums)[index] = value;
  if (type == DataType::kFloat64) ((double*)sums)[index] = value;
  if (type == DataType::kFloat16) ((half_t*)sums)[index] = half_t(value);
  if (type == DataType::kInt32) ((int32_t*)sums)[index] = int64_t(value);
}

}  // namespace

int bits_of(DataType type) {
  constexpr int kBits[] = {4, 4, 8, 8, 8, 8, 16, 16, 32, 32, 32, 64};
  return kBits[int(type)];
}

double element_of(DataType type, const void* elements, int index) {
  const uint8_t* bytes = (const uint8_t*)elements;
  switch (type) {
    case DataType::kInt4:
      return int8_t(bytes[index / 2] << (index % 2 ? 0 : 4)) >> 4;
    case DataType::kUInt4:
      return bytes[index / 2] >> index % 2 * 4 & 15;
    case DataType::kInt8:
      return int8_t(bytes[index]);
    case DataType::kUInt8:
      return bytes[index];
    case DataType::kFloat8_e4m3:
      return widen(Narrow::kE4m3, bytes[index]);
    case DataType::kFloat8_e5m2:
      return widen(Narrow::kE5m2, bytes[index]);
    case DataType::kFloat16:
      return widen(Narrow::kFp16, ((const uint16_t*)bytes)[index]);
    case DataType::kBFloat16:
      return widen(Narrow::kBf16, ((const uint16_t*)bytes)[index]);
    case DataType::kTensorFloat32:
      return tfloat32_t::bitcast(((const uint32_t*)bytes)[index]);
    case DataType::kFloat32:
      return ((const float*)bytes)[index];
    case DataType::kInt32:
      return ((const int32_t*)bytes)[index];
    default:
      return ((const double*)bytes)[index];
  }
}

void gather_row(DataType type, const void* const (&lanes)[4], int first, int step, int depth, double* row) {
  const int held = std::max(32 / bits_of(type), 1);  // by one register
  for (int turn = 0; turn * held < depth; ++turn) {
    for (int i = 0; i < held; ++i) *row++ = element_of(type, lanes[turn % 4], (first + turn / 4 * step) * held + i);
  }
}

// Each sum is rounded once, to nearest. The hardware truncates, so its last bits may differ.
void multiply_row(const Product& product, const TileRow& a, const Tile& b, const Sums* const (&lanes)[4], int first,
                  int step, bool accumulates) {
  const auto index_of = [&](int column) { return (first + column / 8 * step) * 2 + column % 2; };
  double sums[kWidestTile];
  for (int column = 0; column < product.n; ++column) {
    const Sums& own = *lanes[column / 2 % 4];
    if (accumulates && is_unwritten(product.sums, own.registers, index_of(column))) {
      const ptrdiff_t offset =
          (char*)own.registers - (char*)own.array.base + index_of(column) * bits_of(product.sums) / 8;
      fail("undefined", own.array.name,
           "a product adds to %s[%td] of thread %d, which was never written; is T.clear missing?", own.array.name,
           offset / own.array.element_bytes, own.thread);
    }
    sums[column] = accumulates ? element_of(product.sums, own.registers, index_of(column)) : 0;
  }
  for (int k = 0; k < product.k; ++k) {
    for (int column = 0; column < product.n; ++column) sums[column] += a[k] * b[k][column];
  }
  for (int column = 0; column < product.n; ++column) {
    set_sum(product.sums, lanes[column / 2 % 4]->registers, index_of(column), sums[column]);
  }
}

// The lanes 4r to 4r + 3 hold column r of `b`, and rows r and r + 8 of `a` and of the sums.
void multiply_tiles(const Product& product, void* sums, const void* a, const void* b) {
  struct Part {
    Sums sums;
    const void *a, *b;
  } own = {Sums(sums), a, b};
  Part* const* lanes = meet_whole_warp("mma.sync", &own);
  if (!lanes) return;
  static Tile right;
  TileRow line;
  for (int column = 0; column < 8; ++column) {
    Part* const* quad = lanes + 4 * column;
    gather_row(product.b, {quad[0]->b, quad[1]->b, quad[2]->b, quad[3]->b}, 0, 1, product.k, line);
    for (int k = 0; k < product.k; ++k) right[k][column] = line[k];
  }
  for (int row = 0; row < product.m; ++row) {
    Part* const* quad = lanes + row % 8 * 4;
    gather_row(product.a, {quad[0]->a, quad[1]->a, quad[2]->a, quad[3]->a}, row / 8, product.m / 8, product.k, line);
    multiply_row(product, line, right, {&quad[0]->sums, &quad[1]->sums, &quad[2]->sums, &quad[3]->sums}, row / 8, 0,
                 true);
  }
  ++outcome->matrix_instructions;
}

// Lane 8m + r gives the address of row r of matrix m. Lane 4r + q holds pair q of that row, or transposed of that
// column.
void move_matrices(Access access, int count, bool transposes, const void* row, void* registers) {
  const Buffer buffer = buffer_of(row);
  struct Part {
    uint16_t elements[8], *registers;
  } own = {{}, (uint16_t*)registers};
  const bool has_row = lane() < 8 * count;
  if (has_row && access == Access::kRead) {
    check(access, buffer, row, sizeof own.elements, nullptr);
    std::memcpy(own.elements, row, sizeof own.elements);
  }
  if (Part* const* lanes = meet_whole_warp(access == Access::kRead ? "ldmatrix" : "stmatrix", &own)) {
    for (int owner = 0; owner < 8 * count; ++owner) {
      for (int i = 0; i < 8; ++i) {
        const int major = transposes ? i : owner % 8, minor = transposes ? owner % 8 : i;
        uint16_t &stored = lanes[owner]->elements[i],
                 &held = lanes[4 * major + minor / 2]->registers[owner / 8 * 2 + minor % 2];
        access == Access::kRead ? held = stored : stored = held;
      }
    }
  }
  if (has_row && access == Access::kWrite) {
    check(access, buffer, row, sizeof own.elements, own.elements);
    std::memcpy((void*)row, own.elements, sizeof own.elements);
  }
}

}  // namespace cuda_sim
