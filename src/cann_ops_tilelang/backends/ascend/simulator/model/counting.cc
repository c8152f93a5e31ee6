// Sums with carries, and histograms.
#include <numeric>

#include "lanes.h"

namespace ascend_sim {
namespace {

// A subtraction adds the complement, so its carry says that nothing was borrowed.
void add_with_carry(const char* name, vector_bool& carry, Out dst, In a, In b, bool subtract, vector_bool carry_in,
                    vector_bool mask) {
  start_instruction(name, kInt32, dst.type);
  const auto *x = reinterpret_cast<const uint32_t*>(a.bytes), *y = reinterpret_cast<const uint32_t*>(b.bytes);
  carry = {};
  for (int lane = 0; lane < lanes_of(dst.type); ++lane) {
    const uint64_t sum = uint64_t{x[lane]} + (subtract ? ~y[lane] : y[lane]) + bit(carry_in, 4 * lane);
    reinterpret_cast<uint32_t*>(dst.bytes)[lane] = sum;
    set_bit(carry, 4 * lane, sum >> 32 && bit(mask, 4 * lane));
  }
  zero_inactive(dst, mask);
}

// A register has the counts of half of the 256 values. They are added to what it holds.
void count_values(const char* name, Out dst, In src, Mask mask, int half_index, bool cumulative) {
  start_instruction(name, types({Type::u8}), src.type);
  require_type(name, dst.type, Type::u16);
  uint16_t counts[256] = {};
  for (int lane = 0; lane < kVectorBytes; ++lane) counts[src.bytes[lane]] += bit(mask, lane);
  if (cumulative) std::partial_sum(std::begin(counts), std::end(counts), counts);
  const int bins = lanes_of(dst.type);
  for (int bin = 0; bin < bins; ++bin) reinterpret_cast<uint16_t*>(dst.bytes)[bin] += counts[half_index * bins + bin];
}

}  // namespace

void asc_add(vector_bool& carry, Out dst, In a, In b, Mask mask) {
  add_with_carry(__func__, carry, dst, a, b, false, {}, mask);
}

void asc_sub(vector_bool& carry, Out dst, In a, In b, Mask mask) {
  add_with_carry(__func__, carry, dst, a, b, true, asc_create_mask_b32(PAT_ALL), mask);
}

void asc_addc(vector_bool& carry, Out dst, In a, In b, Mask carry_in, Mask mask) {
  add_with_carry(__func__, carry, dst, a, b, false, carry_in, mask);
}

void asc_subc(vector_bool& carry, Out dst, In a, In b, Mask carry_in, Mask mask) {
  add_with_carry(__func__, carry, dst, a, b, true, carry_in, mask);
}

void asc_frequency_histogram_bin0(Out dst, In src, Mask mask) { count_values(__func__, dst, src, mask, 0, false); }
void asc_frequency_histogram_bin1(Out dst, In src, Mask mask) { count_values(__func__, dst, src, mask, 1, false); }
void asc_cumulative_histogram_bin0(Out dst, In src, Mask mask) { count_values(__func__, dst, src, mask, 0, true); }
void asc_cumulative_histogram_bin1(Out dst, In src, Mask mask) { count_values(__func__, dst, src, mask, 1, true); }

}  // namespace ascend_sim
