// Copies between GM and UB. Each moves `bursts` rows, which in UB either start on blocks or are packed together.
#include <cstring>

#include "gm.h"
#include "lanes.h"
#include "ub.h"

namespace ascend_sim {
namespace {

constexpr int64_t kMaxBursts = (1 << 12) - 1;
constexpr int64_t kMaxUbLength = (1 << 21) - 1;

void require_range(const uint8_t* ub, const char* name, int64_t value, int64_t limit) {
  own_ub().require_range(own_ub().offset_of(ub), name, value, limit);
}

// Checks a copy and starts it. Returns false if it is empty.
bool start_copy(pipe_t pipe, const uint8_t* ub, int64_t bursts, int64_t burst_bytes, int64_t ub_stride,
                int64_t gm_stride) {
  require_range(ub, "the copy's burst count", bursts, kMaxBursts);
  require_range(ub, "the copy's burst length", burst_bytes, kMaxUbLength);
  if (bursts == 0 || burst_bytes == 0) return false;
  require_ub_alignment(ub, kBlockBytes);
  if (bursts > 1) {
    require_range(ub, "the copy's UB stride", ub_stride, kMaxUbLength);
    require_range(ub, "the copy's GM stride", gm_stride, kMaxGmStride);
    if (ub_stride == 0) fail("undefined", ub_buffer_name(ub), "the copy's UB stride is 0");
    if (ub_stride != burst_bytes) require_ub_alignment(ub + ub_stride, kBlockBytes);
  }
  issue(pipe);
  ++outcome->copies;
  return true;
}

void fill_pattern(uint8_t* begin, uint8_t* end, const void* element, int element_bytes) {
  for (; begin < end; begin += element_bytes) std::memcpy(begin, element, element_bytes);
}

}  // namespace

void set_padding(uint32_t bits) { core->padding = bits; }

void asc_copy_gm2ub_align(Address dst, Address src, int64_t bursts, int64_t burst_bytes, int left_padding,
                          int right_padding, bool constant_padding, asc_load_l2_cache_mode, int64_t src_stride,
                          int64_t dst_stride) {
  if (!start_copy(PIPE_MTE2, dst.bytes, bursts, burst_bytes, dst_stride, src_stride)) return;
  const int width = width_of(dst.type);
  const int left_bytes = left_padding * width, right_bytes = right_padding * width;
  const bool packed = bursts > 1 && dst_stride == burst_bytes;
  const bool explicit_padding = left_bytes || right_bytes;
  require_range(dst.bytes, "the copy's left padding", left_bytes, packed ? 0 : kBlockBytes);
  require_range(dst.bytes, "the copy's right padding", right_bytes, packed ? 0 : kBlockBytes);
  if ((explicit_padding || constant_padding) && !core->padding) {
    fail("undefined", ub_buffer_name(dst.bytes), "the copy pads, but no padding value is set");
  }

  for (int64_t burst = 0; burst < bursts; ++burst) {
    const uint8_t* from = src.bytes + burst * src_stride;
    uint8_t* row = dst.bytes + burst * dst_stride;
    uint8_t* data_end = row + left_bytes + burst_bytes;
    const bool pads = !packed || burst == bursts - 1;
    uint8_t* row_end = pads ? dst.bytes + round_up_to_block(data_end + right_bytes - dst.bytes) : data_end;
    check_gm(Access::kRead, PIPE_MTE2, from, burst_bytes);
    check_ub(Access::kWrite, PIPE_MTE2, row, row_end - row);
    std::memcpy(row + left_bytes, from, burst_bytes);
    // Without a value, the hardware repeats the first element.
    const void* element = explicit_padding || constant_padding ? static_cast<const void*>(&*core->padding) : from;
    fill_pattern(row, row + left_bytes, element, width);
    fill_pattern(data_end, row_end, element, width);
  }
}

void asc_copy_ub2gm_align(Address dst, Address src, int64_t bursts, int64_t burst_bytes, asc_store_l2_cache_mode,
                          int64_t dst_stride, int64_t src_stride) {
  if (!start_copy(PIPE_MTE3, src.bytes, bursts, burst_bytes, src_stride, dst_stride)) return;
  for (int64_t burst = 0; burst < bursts; ++burst) {
    const uint8_t* from = src.bytes + burst * src_stride;
    uint8_t* to = dst.bytes + burst * dst_stride;
    check_ub(Access::kRead, PIPE_MTE3, from, burst_bytes);
    store_to_gm(PIPE_MTE3, to, from, burst_bytes);
  }
}

}  // namespace ascend_sim
