// Bit operations, shifts and comparisons.
#include "lanes.h"

namespace ascend_sim {
namespace {

// A count beyond the lane's width shifts every bit out.
constexpr auto kShiftLeft = [](int64_t value, int64_t count) { return value << std::clamp<int64_t>(count, 0, 32); };
constexpr auto kShiftRight = [](int64_t value, int64_t count) { return value >> std::clamp<int64_t>(count, 0, 32); };

void require_shift(int64_t count) {
  if (count < 0) fail("undefined", "", "a shift by %d bits", int(count));
}

template <typename Shift>
void shift_by_lanes(const char* name, Out dst, In a, In counts, Mask mask, Shift shift) {
  start_instruction(name, kIntegers, a.type);
  const int width = width_of(a.type);
  require_type(name, counts.type, width == 1 ? Type::s8 : width == 2 ? Type::s16 : Type::s32);
  Lanes<int64_t> lanes;
  unpack(counts, lanes);
  for (int lane = 0; lane < lanes_of(a.type); ++lane) {
    if (bit(mask, lane * width)) require_shift(lanes[lane]);
  }
  map_lanes<int64_t>(dst, mask, shift, a, counts);
}

template <typename Shift>
void shift_by_scalar(const char* name, Out dst, In a, int count, Mask mask, Shift shift) {
  require_shift(count);
  elementwise<kIntegers>(name, dst, mask, [=](int64_t value) { return shift(value, count); }, a);
}

// A comparison is the set of outcomes that make it true.
enum Relation { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

void compare(const char* name, vector_bool& dst, In a, In b, Mask mask, int relations) {
  start_instruction(name, kNumbers, a.type);
  require_type(name, b.type, a.type);
  const int width = width_of(a.type);
  vector_bool result = {};
  with_number(a.type, [&]<typename Number>(Number) {
    Lanes<Number> x, y;
    unpack(a, x);
    unpack(b, y);
    for (int lane = 0; lane < kVectorBytes / width; ++lane) {
      const int found = (x[lane] < y[lane]) * kLess + (x[lane] == y[lane]) * kEqual + (x[lane] > y[lane]) * kGreater;
      set_bit(result, lane * width, (found ? found : kUnordered) & relations);
    }
  });
  for (size_t word = 0; word < std::size(dst.words); ++word) dst.words[word] = result.words[word] & mask.words[word];
}

}  // namespace

// The vendor lists only integers, but TileKernels clears the sign of floats this way.
void asc_and(Out dst, In a, In b, Mask mask) {
  start_instruction(__func__, kIntegers | types({Type::bf16, Type::f32}), a.type);
  require_type(__func__, b.type, a.type);
  std::transform(a.bytes, a.bytes + kVectorBytes, b.bytes, dst.bytes, std::bit_and{});
  zero_inactive(dst, mask);
}

void asc_or(Out dst, In a, In b, Mask mask) { elementwise<kIntegers>(__func__, dst, mask, std::bit_or{}, a, b); }

void asc_xor(Out dst, In a, In b, Mask mask) { elementwise<kIntegers>(__func__, dst, mask, std::bit_xor{}, a, b); }

void asc_not(Out dst, In a, Mask mask) { elementwise<kIntegers>(__func__, dst, mask, std::bit_not{}, a); }

void asc_shiftleft(Out dst, In a, In shift, Mask mask) { shift_by_lanes(__func__, dst, a, shift, mask, kShiftLeft); }

void asc_shiftright(Out dst, In a, In shift, Mask mask) { shift_by_lanes(__func__, dst, a, shift, mask, kShiftRight); }

void asc_shiftleft_scalar(Out dst, In a, int16_t shift, Mask mask) {
  shift_by_scalar(__func__, dst, a, shift, mask, kShiftLeft);
}

void asc_shiftright_scalar(Out dst, In a, int16_t shift, Mask mask) {
  shift_by_scalar(__func__, dst, a, shift, mask, kShiftRight);
}

void asc_eq(vector_bool& dst, In a, In b, Mask mask) { compare(__func__, dst, a, b, mask, kEqual); }
void asc_ne(vector_bool& dst, In a, In b, Mask mask) { compare(__func__, dst, a, b, mask, ~kEqual); }
void asc_lt(vector_bool& dst, In a, In b, Mask mask) { compare(__func__, dst, a, b, mask, kLess); }
void asc_le(vector_bool& dst, In a, In b, Mask mask) { compare(__func__, dst, a, b, mask, kLess | kEqual); }
void asc_gt(vector_bool& dst, In a, In b, Mask mask) { compare(__func__, dst, a, b, mask, kGreater); }
void asc_ge(vector_bool& dst, In a, In b, Mask mask) { compare(__func__, dst, a, b, mask, kGreater | kEqual); }

void asc_eq_scalar(vector_bool& dst, In a, Scalar b, Mask mask) { asc_eq(dst, a, broadcast(a.type, b), mask); }
void asc_ne_scalar(vector_bool& dst, In a, Scalar b, Mask mask) { asc_ne(dst, a, broadcast(a.type, b), mask); }
void asc_lt_scalar(vector_bool& dst, In a, Scalar b, Mask mask) { asc_lt(dst, a, broadcast(a.type, b), mask); }
void asc_le_scalar(vector_bool& dst, In a, Scalar b, Mask mask) { asc_le(dst, a, broadcast(a.type, b), mask); }
void asc_gt_scalar(vector_bool& dst, In a, Scalar b, Mask mask) { asc_gt(dst, a, broadcast(a.type, b), mask); }
void asc_ge_scalar(vector_bool& dst, In a, Scalar b, Mask mask) { asc_ge(dst, a, broadcast(a.type, b), mask); }

}  // namespace ascend_sim
