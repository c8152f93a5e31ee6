// The matrix unit: C in L0C becomes, or grows by, the product of A in L0A and B in L0B.
//
// Like the device it computes whole fractals of C, so the rows and columns past the product's own hold no result.
#include "formats.h"
#include "fractals.h"
#include "lanes.h"

namespace ascend_sim {
namespace {

constexpr int kMaxProductSize = 4095;
constexpr int kScaledColumns = 32;
constexpr int kAddressesPerScale = 16;
constexpr Types kFp8Operands = types({Type::e4m3, Type::e5m2});

struct Product {
  Address c, a, b;
  size_t m, k, n;  // m and n in whole fractals
  bool is_scaled, from_zero;
};

void require_product_types(const char* name, const Product& product) {
  const Type a = product.a.type, b = product.b.type;
  const Types alike = product.is_scaled ? types({Type::e2m1}) : kHalfAndFloat | kBf16 | types({Type::s8});
  const bool is_known = (contains(kFp8Operands, a) && contains(kFp8Operands, b)) || (a == b && contains(alike, a));
  if (!is_known || product.c.type != (a == Type::s8 ? Type::s32 : Type::f32)) {
    fail("unmodelled", "", "%s does not multiply %s by %s into %s", name, name_of(a), name_of(b),
         name_of(product.c.type));
  }
}

// HF32 keeps 10 of fp32's 23 bits of mantissa.
float to_hf32(float value) {
  if (std::isnan(value)) return value;
  const bool away = core->hf32_rounding == asc_hf32_round_mode::NEAREST_AWAY;
  const uint32_t magnitude = std::bit_cast<uint32_t>(std::fabs(value));
  const uint32_t kept = round_off(magnitude, 13, false, away ? Rounding::kNearestAway : Rounding::kNearestEven);
  return std::copysign(std::bit_cast<float>(kept << 13), value);
}

// Decodes the first `count` elements of one block.
template <typename Number>
void decode_block(Type type, const uint8_t* block, size_t count, Number* values, size_t step) {
  const auto each = [&](auto element) {
    for (size_t index = 0; index < count; ++index) values[index * step] = element(index);
  };
  const auto* floats = reinterpret_cast<const float*>(block);
  if (type == Type::s8) return each([=](size_t index) { return int8_t(block[index]); });
  if (type == Type::f32 && core->uses_hf32) return each([=](size_t index) { return to_hf32(floats[index]); });
  if (type == Type::f32) return each([=](size_t index) { return floats[index]; });
  const Format format = format_of(type);
  each([=](size_t index) {
    return decode(format, format.bits == 16  ? reinterpret_cast<const uint16_t*>(block)[index]
                          : format.bits == 8 ? block[index]
                                             : block[index / 2] >> index % 2 * 4 & 0xf);
  });
}

// Returns an operand with its scales applied, in groups of 16 rows. A group is stored by columns.
template <typename Number>
std::vector<Number> read_operand(Operand operand, Address address, size_t rows, const Product& product) {
  const size_t k = product.k, begin = offset_of(address), per_block = 8 * kBlockBytes / bits_of(address.type);
  Memory& l0 = ai_core->l0[int(operand)];
  l0.require_alignment(begin, product.is_scaled && address.type != Type::e2m1 ? 2 * kFractalBytes : kFractalBytes);
  const uint8_t* block =
      l0.access(Access::kRead, PIPE_M, begin, round_up(k, per_block) / per_block * rows * kBlockBytes);
  std::vector<Number> values(rows * k);
  const auto at = [&](size_t row, size_t column) -> Number& {
    return values[(row / kFractalRows * k + column) * kFractalRows + row % kFractalRows];
  };
  for (size_t column = 0; column < k; column += per_block) {
    for (size_t row = 0; row < rows; ++row, block += kBlockBytes) {
      decode_block(address.type, block, std::min(per_block, k - column), &at(row, column), kFractalRows);
    }
  }
  if (!product.is_scaled) return values;

  const size_t groups = k / kScaledColumns;
  const uint8_t* scales =
      ai_core->scales[int(operand)].access(Access::kRead, PIPE_M, begin / kAddressesPerScale, rows * groups);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t group = 0; group < groups; ++group) {
      const size_t fractal = row / kFractalRows * groups / 2 + group / 2;
      const int code = scales[fractal * kScaleFractalBytes + row % kFractalRows * 2 + group % 2];
      const double scale = code == 0xff ? NAN : std::ldexp(1.0, code - 127);
      for (int column = 0; column < kScaledColumns; ++column) at(row, group * kScaledColumns + column) *= scale;
    }
  }
  return values;
}

// Sums in the order of K as `Number`, and adds that to C as `Sum`.
template <typename Number, typename Sum>
void multiply_matrices(const Product& product, uint8_t* c) {
  // The compiler keeps a row of sums in registers only if it is written as the host's vectors.
  typedef Number HostVector __attribute__((vector_size(16), aligned(alignof(Number))));
  constexpr int kLanes = sizeof(HostVector) / sizeof(Number), kParts = kSumColumns / kLanes;
  const size_t k = product.k;
  const auto a = read_operand<Number>(Operand::kA, product.a, product.m, product);
  const auto b = read_operand<Number>(Operand::kB, product.b, product.n, product);
  Sum* sums = reinterpret_cast<Sum*>(c);
  for (size_t column = 0; column < product.n; column += kSumColumns) {
    const auto* right = reinterpret_cast<const HostVector*>(&b[column * k]);
    for (size_t row = 0; row < product.m; ++row, sums += kSumColumns) {
      const Number* left = &a[row / kFractalRows * k * kFractalRows + row % kFractalRows];
      HostVector totals[kParts] = {};
      for (size_t step = 0; step < k; ++step) {
        const Number factor = left[step * kFractalRows];
        for (int part = 0; part < kParts; ++part) totals[part] += factor * right[step * kParts + part];
      }
      for (int lane = 0; lane < kSumColumns; ++lane) {
        sums[lane] = (product.from_zero ? 0 : sums[lane]) + Sum(totals[lane / kLanes][lane % kLanes]);
      }
    }
  }
}

void run_product(const char* name, Address c, Address a, Address b, int64_t m, int64_t k, int64_t n, int unit_flag,
                 bool disable_gemv, bool from_bias, bool from_zero, bool is_scaled) {
  issue(PIPE_M);
  Memory& l0c = ai_core->l0c;
  const size_t begin = offset_of(c);
  l0c.require_range(begin, "the product's M", m, kMaxProductSize);
  l0c.require_range(begin, "the product's K", k, kMaxProductSize);
  l0c.require_range(begin, "the product's N", n, kMaxProductSize);
  if (m == 0 || k == 0 || n == 0) return;
  if (m == 1 && !disable_gemv) unmodelled("a product in GEMV mode");
  if (from_bias && !from_zero) unmodelled("a product with a bias");
  if (is_scaled && k % (2 * kScaledColumns)) {
    fail("undefined", l0c.buffer_at(begin), "K of a scaled product is %d, not a multiple of 64", int(k));
  }
  const Product product{c, a, b, round_up(m, kFractalRows), size_t(k), round_up(n, kSumColumns), is_scaled, from_zero};
  require_product_types(name, product);
  l0c.require_alignment(begin, kSumFractalBytes);
  const size_t bytes = product.m * product.n * sizeof(float);
  l0c.require_in_buffer(Access::kWrite, PIPE_M, begin, bytes);
  if (!from_zero && !l0c.is_written(begin, begin + bytes)) {
    fail("undefined", l0c.buffer_at(begin), "the product adds to %s, which was never written: clear_accum is missing",
         l0c.place(begin).c_str());
  }
  pass_unit_flags(PIPE_M, unit_flag, begin, bytes);
  uint8_t* sums = l0c.access(Access::kWrite, PIPE_M, begin, bytes);
  ++outcome->matrix_instructions;
  outcome->multiply_adds += product.m * product.k * product.n;
  // A scaled operand may be beyond fp32 where its product is not.
  if (is_scaled) return multiply_matrices<double, float>(product, sums);
  if (a.type == Type::s8) return multiply_matrices<int32_t, int32_t>(product, sums);
  multiply_matrices<float, float>(product, sums);
}

}  // namespace

void asc_enable_hf32() { core->uses_hf32 = true; }
void asc_disable_hf32() { core->uses_hf32 = false; }
void asc_set_hf32_round_mode(asc_hf32_round_mode mode) { core->hf32_rounding = mode; }

void asc_mmad(Address c, Address a, Address b, int64_t m, int64_t k, int64_t n, int unit_flag, bool disable_gemv,
              bool from_bias, bool from_zero) {
  run_product(__func__, c, a, b, m, k, n, unit_flag, disable_gemv, from_bias, from_zero, false);
}

void asc_mmad_mx(Address c, Address a, Address b, int64_t m, int64_t k, int64_t n, int unit_flag, bool disable_gemv,
                 bool from_bias, bool from_zero) {
  run_product(__func__, c, a, b, m, k, n, unit_flag, disable_gemv, from_bias, from_zero, true);
}

}  // namespace ascend_sim
