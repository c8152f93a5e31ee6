#include "ub.h"

#include <cstring>

namespace ascend_sim {
namespace {

// Where buffers overlap, the model cannot tell which one is meant, and takes the bounds that allow the most.
struct BlockBounds {
  uint32_t buffer_end, version_end;
};

constexpr size_t kUsableUbBytes = 248 << 10;

std::span<const Region> ub_buffers;
BlockBounds bounds[kUbBytes / kBlockBytes];

// The hardware keeps a store and a load in order if they use the same register.
const void* current_register;
const void* stored_from[kUbBytes / kBlockBytes];

bool stored_from_current_register(size_t begin, size_t end) {
  const auto* first = stored_from + begin / kBlockBytes;
  const auto* last = stored_from + round_up_to_block(end) / kBlockBytes;
  return current_register && std::count(first, last, current_register) == last - first;
}

ptrdiff_t offset_of(const void* address) { return static_cast<const uint8_t*>(address) - core->ub; }

const char* verb(Access access) { return access == Access::kRead ? "reads" : "writes"; }

// Returns the offset of bytes that lie in one buffer.
size_t require_in_buffer(Access access, pipe_t pipe, const void* address, size_t bytes) {
  const size_t begin = offset_of(address);
  if (begin >= kUbBytes || begin + bytes > bounds[begin / kBlockBytes].buffer_end) {
    fail("bounds", ub_buffer_name(address), "%s %s %zu bytes at UB offset %td, outside the buffer", kPipeNames[pipe],
         verb(access), bytes, offset_of(address));
  }
  return begin;
}

void require_ordered(Access access, pipe_t pipe, Access earlier, int other, size_t begin, size_t end) {
  const AccessLog& log = earlier == Access::kRead ? core->reads[other] : core->writes[other];
  const size_t at = log.first_after(begin, end, core->known[pipe][other]);
  if (at == end) return;
  const char* remedy = other != pipe ? "flag" : pipe == PIPE_V ? "mem_bar(VST_VLD)" : "pipe barrier";
  fail("race", ub_buffer_name(core->ub + at), "%s %s UB offset %zu while %s still %s it: a %s is missing",
       kPipeNames[pipe], verb(access), at, kPipeNames[other], verb(earlier), remedy);
}

}  // namespace

NamedRegister::NamedRegister(const void* variable) { current_register = variable; }
NamedRegister::~NamedRegister() { current_register = nullptr; }

void place_buffers(std::span<const Region> buffers) {
  current_register = nullptr;
  ub_buffers = buffers;
  std::fill(std::begin(bounds), std::end(bounds), BlockBounds{0, kUbBytes});
  for (const Region& buffer : buffers) {
    for (size_t at = 0; at < buffer.size; at += kBlockBytes) {
      BlockBounds& block = bounds[(buffer.begin + at) / kBlockBytes];
      const size_t version_end = std::min((at / buffer.version_size + 1) * buffer.version_size, buffer.size);
      block.buffer_end = std::max<size_t>(block.buffer_end, round_up_to_block(buffer.end()));
      block.version_end = std::min<size_t>(block.version_end, round_up_to_block(buffer.begin + version_end));
    }
  }
}

std::string ub_buffer_name(const void* address) {
  const ptrdiff_t offset = offset_of(address);
  std::string names;
  const Region* nearest = nullptr;
  for (const Region& buffer : ub_buffers) {
    if (!nearest || ptrdiff_t(buffer.begin) <= offset) nearest = &buffer;
    if (offset - buffer.begin < buffer.size) names.append(names.empty() ? "" : " or ").append(buffer.name);
  }
  return names.empty() && nearest ? nearest->name : names;
}

void require_ub_alignment(const void* address, size_t alignment) {
  if (offset_of(address) & (alignment - 1)) {
    fail("alignment", ub_buffer_name(address), "UB offset %td is not a multiple of %zu", offset_of(address), alignment);
  }
}

void check_ub(Access access, pipe_t pipe, const void* address, size_t bytes) {
  const size_t begin = require_in_buffer(access, pipe, address, bytes), end = begin + bytes;
  for (int other = 0; other < kPipes; ++other) {
    // Two copies on one pipe may overlap in time.
    if (other != pipe || pipe == PIPE_MTE2) require_ordered(access, pipe, Access::kWrite, other, begin, end);
    if (other != pipe && access != Access::kRead) require_ordered(access, pipe, Access::kRead, other, begin, end);
  }
  (access == Access::kRead ? core->reads : core->writes)[pipe].record(begin, end, core->now);
  if (pipe == PIPE_V && access != Access::kRead) {
    std::fill(stored_from + begin / kBlockBytes, stored_from + round_up_to_block(end) / kBlockBytes, current_register);
  }
}

void load_from_ub(uint8_t* dst, const uint8_t* address, size_t bytes) {
  const size_t begin = require_in_buffer(Access::kRead, PIPE_V, address, 1), end = begin + bytes;
  if (end > kUsableUbBytes) {
    fail("bounds", ub_buffer_name(address), "V reads %zu bytes at UB offset %zu, past the usable UB", bytes, begin);
  }
  const size_t checked_end = std::min<size_t>(end, bounds[begin / kBlockBytes].version_end);
  std::memcpy(dst, address, bytes);
  for (int other = 0; other < kPipes; ++other) {
    if (other == PIPE_V && stored_from_current_register(begin, end)) continue;
    require_ordered(Access::kRead, PIPE_V, Access::kWrite, other, begin, checked_end);
    const size_t racing = core->writes[other].first_after(checked_end, end, core->known[PIPE_V][other]);
    std::fill(dst + (racing - begin), dst + bytes, kPoison);
  }
  core->reads[PIPE_V].record(begin, checked_end, core->now);
}

void check_ub_element(Access access, const void* address, size_t bytes, size_t alignment) {
  if (core->scalar_pipe == PIPE_S) issue(PIPE_S);
  require_ub_alignment(address, alignment);
  check_ub(access, core->scalar_pipe, address, bytes);
}

}  // namespace ascend_sim
