// Reductions over a register, over each of its blocks, or over pairs. Results fill the low lanes; the rest are zero.
#include <cmath>

#include "lanes.h"

namespace ascend_sim {
namespace {

// Adds neighbours as a binary tree, rounding to the element type at each level.
void sum_groups(const char* name, Types allowed, Out dst, In src, Mask mask, int group_bytes) {
  start_instruction(name, allowed, src.type);
  require_type(name, dst.type, src.type == Type::s16 ? Type::s32 : src.type == Type::u16 ? Type::u32 : src.type);
  Register active(src.type);
  std::memcpy(active.bytes, src.bytes, kVectorBytes);
  zero_inactive(active, mask);
  with_number(src.type, [&]<typename Number>(Number) {
    Lanes<Number> lanes;
    unpack(active, lanes);
    int count = lanes_of(src.type);
    for (int group = group_bytes / width_of(src.type); group > 1; group /= 2) {
      count /= 2;
      for (int lane = 0; lane < count; ++lane) lanes[lane] = lanes[2 * lane] + lanes[2 * lane + 1];
      if (src.type == Type::f16)
        std::transform(lanes, lanes + count, lanes, [](float sum) { return float(half(sum)); });
    }
    std::fill(lanes + count, lanes + lanes_of(dst.type), 0);
    pack(dst, lanes);
  });
}

// The value that an inactive lane counts as.
template <typename Number>
Number least_extreme(Type type, bool largest) {
  if constexpr (std::is_integral_v<Number>) {
    const int64_t values = int64_t{1} << 8 * width_of(type), lowest = contains(kSigned, type) ? -values / 2 : 0;
    return largest ? lowest : lowest + values - 1;
  } else {
    return largest ? -INFINITY : INFINITY;
  }
}

// Over a whole register, the second lane gets the index of the first extreme, as an integer.
template <bool kLargest>
void find_extremes(const char* name, Out dst, In src, Mask mask, int group_bytes) {
  start_instruction(name, kWideNumbers, src.type);
  const int width = width_of(src.type), group = group_bytes / width;
  int index = 0;
  with_number(src.type, [&]<typename Number>(Number) {
    Lanes<Number> lanes, extremes;
    unpack(src, lanes);
    std::fill_n(extremes, lanes_of(src.type), 0);
    for (int first = 0; first < lanes_of(src.type); first += group) {
      Number best = least_extreme<Number>(src.type, kLargest);
      for (int lane = first; lane < first + group; ++lane) {
        if (!bit(mask, lane * width)) continue;
        const Number next = kLargest ? maximum(best, lanes[lane]) : minimum(best, lanes[lane]);
        if (std::memcmp(&next, &best, sizeof best) != 0) index = lane;
        best = next;
      }
      extremes[first / group] = best;
    }
    pack(dst, extremes);
  });
  if (group_bytes == kVectorBytes) std::memcpy(dst.bytes + width, &index, width);
}

}  // namespace

void asc_reduce_sum(Out dst, In src, Mask mask) { sum_groups(__func__, kWideNumbers, dst, src, mask, kVectorBytes); }

void asc_reduce_sum_datablock(Out dst, In src, Mask mask) {
  sum_groups(__func__, kWideNumbers, dst, src, mask, kBlockBytes);
}

void asc_pair_reduce_sum(Out dst, In src, Mask mask) {
  sum_groups(__func__, kHalfAndFloat, dst, src, mask, 2 * width_of(src.type));
}

void asc_reduce_max(Out dst, In src, Mask mask) { find_extremes<true>(__func__, dst, src, mask, kVectorBytes); }
void asc_reduce_min(Out dst, In src, Mask mask) { find_extremes<false>(__func__, dst, src, mask, kVectorBytes); }

void asc_reduce_max_datablock(Out dst, In src, Mask mask) {
  find_extremes<true>(__func__, dst, src, mask, kBlockBytes);
}

void asc_reduce_min_datablock(Out dst, In src, Mask mask) {
  find_extremes<false>(__func__, dst, src, mask, kBlockBytes);
}

}  // namespace ascend_sim
