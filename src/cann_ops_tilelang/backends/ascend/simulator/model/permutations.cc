// Instructions that fill a register or move its lanes, and do not change their bits.
#include "lanes.h"

namespace ascend_sim {
namespace {

constexpr Types kMovable = kNumbers | kFp8;

// Two registers end to end.
struct Joined {
  alignas(16) uint8_t bytes[2 * kVectorBytes];

  Joined(In a, In b) {
    std::memcpy(bytes, a.bytes, kVectorBytes);
    std::memcpy(bytes + kVectorBytes, b.bytes, kVectorBytes);
  }
};

void duplicate_lane(const char* name, Out dst, In src, int source, Mask mask) {
  start_instruction(name, kMovable, src.type);
  move_lanes(dst, src.bytes, [=](int) { return source; });
  zero_inactive(dst, mask);
}

// Keeps the low half of each lane.
void pack_into_half(const char* name, Out dst, In src, int half_index) {
  start_instruction(name, kInt16 | kInt32, src.type);
  require_type(name, dst.type, unsigned_of(width_of(src.type) / 2));
  const int count = lanes_of(src.type);
  move_lanes(dst, src.bytes, [=](int lane) { return lane / count == half_index ? lane % count * 2 : -1; });
}

// Extends with the sign if the type has one.
void unpack_half(const char* name, Out dst, In src, int half_index) {
  start_instruction(name, kInt8 | kInt16, src.type);
  Lanes<int64_t> lanes;
  unpack(src, lanes);
  pack(dst, lanes + half_index * lanes_of(dst.type));
}

}  // namespace

void asc_duplicate_scalar(Out dst, Scalar value, Mask mask) {
  start_instruction(__func__, kMovable, dst.type);
  std::memcpy(dst.bytes, broadcast(dst.type, value).bytes, kVectorBytes);
  zero_inactive(dst, mask);
}

void asc_duplicate(Out dst, In src, Mask mask) { duplicate_lane(__func__, dst, src, 0, mask); }

void asc_duplicate_highest(Out dst, In src, Mask mask) {
  duplicate_lane(__func__, dst, src, lanes_of(src.type) - 1, mask);
}

void asc_arange(Out dst, Scalar first) {
  start_instruction(__func__, kSigned | kHalfAndFloat, dst.type);
  with_number(dst.type, [&]<typename Number>(Number) {
    Lanes<Number> lanes;
    unpack(broadcast(dst.type, first), lanes);
    for (int lane = 0; lane < lanes_of(dst.type); ++lane) lanes[lane] += lane;
    pack(dst, lanes);
  });
}

void asc_arange_descend(Out dst, Scalar last) {
  asc_arange(dst, last);
  move_lanes(dst, dst.bytes, [&](int lane) { return lanes_of(dst.type) - 1 - lane; });
}

void asc_select(Out dst, In a, In b, Mask mask) {
  start_instruction(__func__, kMovable & ~types({Type::e8m0}), a.type);
  const int width = width_of(a.type), count = lanes_of(a.type);
  move_lanes(dst, Joined(a, b).bytes, [&](int lane) { return bit(mask, lane * width) ? lane : count + lane; });
}

void asc_gather(Out dst, In src, In index) {
  start_instruction(__func__, kMovable, src.type);
  require_type(__func__, index.type, unsigned_of(width_of(src.type)));
  Lanes<int64_t> sources;
  unpack(index, sources);
  const int last = lanes_of(src.type) - 1;
  move_lanes(dst, src.bytes, [&](int lane) { return int(sources[lane] & last); });
}

void asc_squeeze(Out dst, In src, Mask mask) {
  start_instruction(__func__, kMovable, src.type);
  const int width = width_of(src.type);
  int active[kVectorBytes], count = 0;
  for (int lane = 0; lane < lanes_of(src.type); ++lane) {
    if (bit(mask, lane * width)) active[count++] = lane;
  }
  move_lanes(dst, src.bytes, [&](int lane) { return lane < count ? active[lane] : -1; });
}

// Each lane gets the number of active lanes before it.
void asc_unsqueeze(Out dst, Mask mask) {
  start_instruction(__func__, kIntegers, dst.type);
  Lanes<int64_t> counts = {};
  for (int lane = 1; lane < lanes_of(dst.type); ++lane) {
    counts[lane] = counts[lane - 1] + bit(mask, (lane - 1) * width_of(dst.type));
  }
  pack(dst, counts);
}

void asc_intlv(Out low, Out high, In a, In b) {
  start_instruction(__func__, kMovable, a.type);
  const Joined both(a, b);
  const int count = lanes_of(a.type);
  move_lanes(low, both.bytes, [=](int lane) { return lane % 2 * count + lane / 2; });
  move_lanes(high, both.bytes, [=](int lane) { return lane % 2 * count + count / 2 + lane / 2; });
}

void asc_deintlv(Out even, Out odd, In a, In b) {
  start_instruction(__func__, kMovable, a.type);
  const Joined both(a, b);
  move_lanes(even, both.bytes, [](int lane) { return 2 * lane; });
  move_lanes(odd, both.bytes, [](int lane) { return 2 * lane + 1; });
}

void asc_pack_to_low(Out dst, In src) { pack_into_half(__func__, dst, src, 0); }
void asc_pack_to_high(Out dst, In src) { pack_into_half(__func__, dst, src, 1); }
void asc_unpack_lower(Out dst, In src) { unpack_half(__func__, dst, src, 0); }
void asc_unpack_upper(Out dst, In src) { unpack_half(__func__, dst, src, 1); }

}  // namespace ascend_sim
