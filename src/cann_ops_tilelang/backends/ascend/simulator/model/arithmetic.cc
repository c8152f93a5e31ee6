// Arithmetic, lane by lane. Integers wrap around, and 16-bit floats are computed in fp32 and then rounded.
#include <cmath>

#include "lanes.h"

namespace ascend_sim {
namespace {

constexpr Types kMultipliable = kWideNumbers | kBf16;
constexpr Types kWithSign = kSigned | kHalfAndFloat;

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kMultiply = [](auto a, auto b) { return a * b; };
constexpr auto kMaximum = [](auto a, auto b) { return maximum(a, b); };
constexpr auto kMinimum = [](auto a, auto b) { return minimum(a, b); };
constexpr auto kLeak = [](float value, float slope) { return value > 0 ? value : value * slope; };

struct MultiplyAdd {
  float operator()(float a, float b, float c) const { return std::fma(a, b, c); }
  int64_t operator()(int64_t a, int64_t b, int64_t c) const { return a * b + c; }
};

// Division, roots, exponentials and logarithms treat subnormal inputs and results as zero.
struct Flush {
  float smallest_normal;

  explicit Flush(Type type) : smallest_normal(type == Type::f16 ? 0x1p-14f : 0x1p-126f) {}
  float operator()(float value) const { return std::fabs(value) < smallest_normal ? std::copysign(0.f, value) : value; }
};

template <Types kAllowed>
void multiply_add(const char* name, Out dst, In a, In b, In c, Mask mask, Mode mode) {
  Register result(dst.type);
  elementwise<kAllowed>(name, mode == Mode::kZeroing ? dst : Out(result), mask, MultiplyAdd{}, a, b, c);
  if (mode == Mode::kMerging) asc_select(dst, result, dst, mask);
}

}  // namespace

void asc_add(Out dst, In a, In b, Mask mask) { elementwise<kNumbers>(__func__, dst, mask, kAdd, a, b); }

void asc_sub(Out dst, In a, In b, Mask mask) { elementwise<kNumbers>(__func__, dst, mask, std::minus{}, a, b); }

void asc_mul(Out dst, In a, In b, Mask mask) { elementwise<kMultipliable>(__func__, dst, mask, kMultiply, a, b); }

void asc_max(Out dst, In a, In b, Mask mask) { elementwise<kNumbers>(__func__, dst, mask, kMaximum, a, b); }

void asc_min(Out dst, In a, In b, Mask mask) { elementwise<kNumbers>(__func__, dst, mask, kMinimum, a, b); }

void asc_add_scalar(Out dst, In a, Scalar b, Mask mask) {
  elementwise<kNumbers>(__func__, dst, mask, kAdd, a, broadcast(a.type, b));
}

void asc_mul_scalar(Out dst, In a, Scalar b, Mask mask) {
  elementwise<kWideNumbers>(__func__, dst, mask, kMultiply, a, broadcast(a.type, b));
}

void asc_max_scalar(Out dst, In a, Scalar b, Mask mask) {
  elementwise<kNumbers>(__func__, dst, mask, kMaximum, a, broadcast(a.type, b));
}

void asc_min_scalar(Out dst, In a, Scalar b, Mask mask) {
  elementwise<kNumbers>(__func__, dst, mask, kMinimum, a, broadcast(a.type, b));
}

void asc_abs(Out dst, In a, Mask mask) {
  elementwise<kWithSign>(__func__, dst, mask, [](auto x) { return std::abs(x); }, a);
}

void asc_abs_sub(Out dst, In a, In b, Mask mask) {
  elementwise<kHalfAndFloat>(__func__, dst, mask, [](float x, float y) { return std::fabs(x - y); }, a, b);
}

void asc_neg(Out dst, In a, Mask mask) { elementwise<kWithSign>(__func__, dst, mask, std::negate{}, a); }

// NaN stays, so that poison does.
void asc_relu(Out dst, In a, Mask mask) {
  elementwise<kHalfAndFloat | types({Type::s32})>(__func__, dst, mask, [](auto x) { return x < 0 ? 0 : x; }, a);
}

void asc_prelu(Out dst, In a, In slope, Mask mask) { elementwise<kHalfAndFloat>(__func__, dst, mask, kLeak, a, slope); }

void asc_leakyrelu(Out dst, In a, Scalar slope, Mask mask) {
  elementwise<kHalfAndFloat>(__func__, dst, mask, kLeak, a, broadcast(a.type, slope));
}

void asc_mull(Out low, Out high, In a, In b, Mask mask) {
  Register product(low.type);
  elementwise<kInt32>(__func__, product, mask, kMultiply, a, b);
  map_lanes<int64_t>(high, mask, [](int64_t x, int64_t y) { return x * y >> 32; }, a, b);
  std::memcpy(low.bytes, product.bytes, kVectorBytes);
}

void asc_div(Out dst, In a, In b, Mask mask) {
  const Flush flush(dst.type);
  const auto divide = [=]<typename Number>(Number x, Number y) -> Number {
    if constexpr (std::is_integral_v<Number>) {
      return y ? x / y : -1;
    } else {
      return flush(flush(x) / flush(y));
    }
  };
  elementwise<kWideNumbers>(__func__, dst, mask, divide, a, b);
}

void asc_sqrt(Out dst, In a, Mask mask) {
  const Flush flush(dst.type);
  elementwise<kHalfAndFloat>(__func__, dst, mask, [=](float x) { return std::sqrt(flush(x)); }, a);
}

void asc_exp(Out dst, In a, Mask mask) {
  const Flush flush(dst.type);
  elementwise<kHalfAndFloat>(__func__, dst, mask, [=](float x) { return flush(std::exp(x)); }, a);
}

void asc_ln(Out dst, In a, Mask mask) {
  const Flush flush(dst.type);
  elementwise<kHalfAndFloat>(__func__, dst, mask, [=](float x) { return std::log(flush(x)); }, a);
}

void asc_exp_sub(Out dst, In a, In b, Mask mask) {
  const Flush flush(dst.type);
  elementwise<types({Type::f32})>(__func__, dst, mask, [=](float x, float y) { return flush(std::exp(x - y)); }, a, b);
}

void asc_axpy(Out dst, In a, Scalar b, Mask mask) {
  multiply_add<kHalfAndFloat>(__func__, dst, a, broadcast(a.type, b), dst, mask, Mode::kZeroing);
}

void asc_madd(Out dst, In a, In b, Mask mask) { vmadd(dst, a, b, mask, Mode::kZeroing); }

void vmadd(Out dst, In a, In b, Mask mask, Mode mode) {
  multiply_add<kHalfAndFloat | kBf16>(__func__, dst, dst, a, b, mask, mode);
}

void vmula(Out dst, In a, In b, Mask mask, Mode mode) {
  multiply_add<kMultipliable>(__func__, dst, a, b, dst, mask, mode);
}

}  // namespace ascend_sim
