// Mask registers.
#include "lanes.h"

namespace ascend_sim {
namespace {

vector_bool first_lanes(uint32_t count, int width) {
  vector_bool mask;
  int64_t bits = int64_t{count} * width;
  for (uint64_t& word : mask.words) {
    word = lane_bits(width) & (bits >= 64 ? ~uint64_t{0} : bits > 0 ? (uint64_t{1} << bits) - 1 : 0);
    bits -= 64;
  }
  return mask;
}

// Not counted as an instruction: TileLang emits one for nearly every operation, and a compiler can hoist them.
vector_bool create_mask(Pattern pattern, int width) {
  const int lanes = kVectorBytes / width;
  if (pattern >= 0) return first_lanes(pattern, width);
  if (pattern == PAT_H || pattern == PAT_Q) return first_lanes(lanes / (pattern == PAT_H ? 2 : 4), width);
  vector_bool mask = {};
  for (int lane = 0; lane < lanes; lane += pattern == PAT_M3 ? 3 : 4) set_bit(mask, lane * width, true);
  return mask;
}

vector_bool update_mask(uint32_t& remaining, int width) {
  ++outcome->vector_instructions;
  const vector_bool mask = first_lanes(remaining, width);
  remaining -= std::min<uint32_t>(remaining, kVectorBytes / width);
  return mask;
}

template <typename Function>
void map_words(vector_bool& dst, Function function, const auto&... sources) {
  ++outcome->vector_instructions;
  for (size_t word = 0; word < std::size(dst.words); ++word) dst.words[word] = function(sources.words[word]...);
}

template <typename Function>
vector_bool from_bits(Function bit_at) {
  vector_bool mask = {};
  for (int index = 0; index < kVectorBytes; ++index) set_bit(mask, index, bit_at(index));
  return mask;
}

constexpr int kHalfMask = kVectorBytes / 2;

void pack_mask(vector_bool& dst, Mask src, int half_index) {
  ++outcome->vector_instructions;
  dst = from_bits([&](int index) { return index / kHalfMask == half_index && bit(src, index % kHalfMask * 2); });
}

void unpack_mask(vector_bool& dst, Mask src, int half_index) {
  ++outcome->vector_instructions;
  dst = from_bits([&](int index) { return index % 2 == 0 && bit(src, half_index * kHalfMask + index / 2); });
}

void interleave_masks(vector_bool& low, vector_bool& high, vector_bool a, vector_bool b, int width) {
  ++outcome->vector_instructions;
  const auto merged = [&](int index) {
    const int lane = index / width;
    return bit(lane % 2 ? b : a, lane / 2 * width + index % width);
  };
  low = from_bits(merged);
  high = from_bits([&](int index) { return merged(kVectorBytes + index); });
}

void deinterleave_masks(vector_bool& even, vector_bool& odd, vector_bool a, vector_bool b, int width) {
  ++outcome->vector_instructions;
  const auto every_other = [&](int index, int first) {
    const int from = (index / width * 2 + first) * width + index % width;
    return bit(from < kVectorBytes ? a : b, from % kVectorBytes);
  };
  even = from_bits([&](int index) { return every_other(index, 0); });
  odd = from_bits([&](int index) { return every_other(index, 1); });
}

}  // namespace

vector_bool asc_create_mask_b8(Pattern pattern) { return create_mask(pattern, 1); }
vector_bool asc_create_mask_b16(Pattern pattern) { return create_mask(pattern, 2); }
vector_bool asc_create_mask_b32(Pattern pattern) { return create_mask(pattern, 4); }

vector_bool asc_update_mask_b8(uint32_t& remaining) { return update_mask(remaining, 1); }
vector_bool asc_update_mask_b16(uint32_t& remaining) { return update_mask(remaining, 2); }
vector_bool asc_update_mask_b32(uint32_t& remaining) { return update_mask(remaining, 4); }

void asc_and(vector_bool& dst, Mask a, Mask b, Mask mask) {
  map_words(dst, [](uint64_t x, uint64_t y, uint64_t active) { return x & y & active; }, a, b, mask);
}

void asc_or(vector_bool& dst, Mask a, Mask b, Mask mask) {
  map_words(dst, [](uint64_t x, uint64_t y, uint64_t active) { return (x | y) & active; }, a, b, mask);
}

void asc_xor(vector_bool& dst, Mask a, Mask b, Mask mask) {
  map_words(dst, [](uint64_t x, uint64_t y, uint64_t active) { return (x ^ y) & active; }, a, b, mask);
}

void asc_not(vector_bool& dst, Mask a, Mask mask) {
  map_words(dst, [](uint64_t x, uint64_t active) { return ~x & active; }, a, mask);
}

void asc_select(vector_bool& dst, Mask a, Mask b, Mask mask) {
  map_words(dst, [](uint64_t x, uint64_t y, uint64_t first) { return (x & first) | (y & ~first); }, a, b, mask);
}

void asc_pack_to_low(vector_bool& dst, Mask src) { pack_mask(dst, src, 0); }
void asc_pack_to_high(vector_bool& dst, Mask src) { pack_mask(dst, src, 1); }
void asc_unpack_lower(vector_bool& dst, Mask src) { unpack_mask(dst, src, 0); }
void asc_unpack_upper(vector_bool& dst, Mask src) { unpack_mask(dst, src, 1); }

void asc_intlv_b8(vector_bool& low, vector_bool& high, Mask a, Mask b) { interleave_masks(low, high, a, b, 1); }
void asc_intlv_b16(vector_bool& low, vector_bool& high, Mask a, Mask b) { interleave_masks(low, high, a, b, 2); }
void asc_intlv_b32(vector_bool& low, vector_bool& high, Mask a, Mask b) { interleave_masks(low, high, a, b, 4); }

void asc_deintlv_b8(vector_bool& even, vector_bool& odd, Mask a, Mask b) { deinterleave_masks(even, odd, a, b, 1); }
void asc_deintlv_b16(vector_bool& even, vector_bool& odd, Mask a, Mask b) { deinterleave_masks(even, odd, a, b, 2); }
void asc_deintlv_b32(vector_bool& even, vector_bool& odd, Mask a, Mask b) { deinterleave_masks(even, odd, a, b, 4); }

}  // namespace ascend_sim
