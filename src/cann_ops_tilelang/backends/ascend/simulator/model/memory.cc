#include "memory.h"

#include "core.h"

namespace ascend_sim {
namespace {

// Where buffers overlap, the model cannot tell which one is meant, and takes the bounds that allow the most.
struct BlockBounds {
  uint32_t buffer_end, version_end;
};

// A kind of memory, and the running kernel's buffers in it.
struct Plan {
  const char* name;
  size_t bytes;
  std::vector<Region> buffers;
  std::vector<BlockBounds> bounds;  // up to the end of the last buffer

  void add(const Region& buffer) {
    buffers.push_back(buffer);
    const size_t end = round_up_to_block(buffer.end());
    bounds.resize(std::max(bounds.size(), end / kBlockBytes), {0, uint32_t(bytes)});
    for (size_t at = 0; at < buffer.size; at += kBlockBytes) {
      BlockBounds& block = bounds[(buffer.begin + at) / kBlockBytes];
      const size_t version_end = std::min((at / buffer.version_size + 1) * buffer.version_size, buffer.size);
      block.buffer_end = std::max<size_t>(block.buffer_end, end);
      block.version_end = std::min<size_t>(block.version_end, round_up_to_block(buffer.begin + version_end));
    }
  }

  // Returns `text_of` each buffer at an offset, or else of the last one before it.
  std::string listed(ptrdiff_t offset, auto text_of) const {
    std::string texts;
    const Region* nearest = nullptr;
    for (const Region& buffer : buffers) {
      if (offset - buffer.begin < buffer.size) texts.append(texts.empty() ? "" : " or ").append(text_of(buffer));
      if (!nearest || ptrdiff_t(buffer.begin) <= offset) nearest = &buffer;
    }
    return texts.empty() && nearest ? text_of(*nearest) : texts;
  }
};

Plan plans[kSpaces] = {{"UB", kUbBytes},   {"L1", 512 << 10}, {"L0A", 64 << 10},   {"L0B", 64 << 10},
                       {"L0C", 256 << 10}, {"SS", 3 << 10},   {"L0A_MX", 4 << 10}, {"L0B_MX", 4 << 10}};

}  // namespace

void place_buffers(std::span<const Region> buffers) {
  for (Plan& plan : plans) plan = {plan.name, plan.bytes};
  for (Region buffer : buffers) {
    Plan& plan = plans[buffer.begin / kSpaceSpacing];
    buffer.begin %= kSpaceSpacing;
    plan.add(buffer);
  }
  // A block's scales have no buffer of their own: their place follows from that of the block.
  for (Plan* plan : {&plans[kL0AScales], &plans[kL0BScales]}) plan->add({"scales", 0, plan->bytes, plan->bytes, 8});
}

Memory::Memory(Space space)
    : space_(space), data_(static_cast<uint8_t*>(std::aligned_alloc(kVectorBytes, plans[space].bytes)), std::free) {}

// Only buffers can be written, so poison beyond them lasts from one block to the next.
void Memory::poison() {
  const Plan& plan = plans[space_];
  std::memset(data(), kPoison, std::exchange(is_poisoned_, true) ? plan.bounds.size() * kBlockBytes : plan.bytes);
}

void Memory::dump(uint8_t* all_spaces, size_t bytes) const {
  const size_t begin = space_ * kSpaceSpacing;
  if (is_poisoned_ && begin < bytes) {
    std::memcpy(all_spaces + begin, data(), std::min(bytes - begin, plans[space_].bytes));
  }
}

std::string Memory::buffer_at(ptrdiff_t offset) const {
  return plans[space_].listed(offset, [](const Region& buffer) { return buffer.name; });
}

std::string Memory::place(ptrdiff_t offset) const {
  const Plan& plan = plans[space_];
  const auto element = [=](const Region& buffer) { return element_of(buffer, offset - buffer.begin); };
  return plan.listed(offset, element) + " (" + plan.name + " offset " + std::to_string(offset) + ")";
}

size_t Memory::version_end(size_t offset) const { return plans[space_].bounds[offset / kBlockBytes].version_end; }

bool Memory::is_written(size_t begin, size_t end) const {
  const auto wrote = [=](const Visitor& one) { return one.writes.first_after(begin, end, ai_core->started) != end; };
  return std::any_of(visitors_.begin(), visitors_.end(), wrote);
}

void Memory::require_alignment(ptrdiff_t offset, size_t alignment) const {
  if (offset & (alignment - 1)) {
    fail("alignment", buffer_at(offset), "%s is not at a multiple of %zu bytes", place(offset).c_str(), alignment);
  }
}

void Memory::require_range(ptrdiff_t offset, const char* what, int64_t value, int64_t limit) const {
  if (value < 0 || value > limit) {
    fail("undefined", buffer_at(offset), "%s is %lld, outside 0 to %lld", what, (long long)value, (long long)limit);
  }
}

void Memory::require_in_buffer(Access access, pipe_t pipe, size_t offset, size_t bytes) const {
  const auto& bounds = plans[space_].bounds;
  if (offset / kBlockBytes >= bounds.size() || offset + bytes > bounds[offset / kBlockBytes].buffer_end) {
    fail("bounds", buffer_at(offset), "%s %s %zu bytes at %s, which leaves the buffer", kPipeNames[pipe],
         verb_of(access), bytes, place(offset).c_str());
  }
}

void Memory::require_after(Access access, pipe_t pipe, Access earlier, const Visitor& other, size_t begin,
                           size_t end) const {
  const AccessLog& log = earlier == Access::kRead ? other.reads : other.writes;
  const size_t at = log.first_after(begin, end, core->known[pipe][other.agent]);
  if (at == end) return;
  const char* remedy = other.agent / kPipes != core->unit ? "flag between the cores"
                       : other.agent != core->agent(pipe) ? "flag"
                       : pipe == PIPE_V                   ? "mem_bar(VST_VLD)"
                                                          : "pipe barrier";
  fail("race", buffer_at(at), "%s %s %s while %s still %s it in line %d: a %s is missing", kPipeNames[pipe],
       verb_of(access), place(at).c_str(), name_of(other.agent).c_str(), verb_of(earlier), log.line_at(at), remedy);
}

void Memory::record(Access access, pipe_t pipe, size_t begin, size_t end) {
  const Agent agent = core->agent(pipe);
  auto visitor = std::find_if(visitors_.begin(), visitors_.end(), [=](const Visitor& v) { return v.agent == agent; });
  if (visitor == visitors_.end()) {
    visitor = visitors_.insert(visitor, {agent, AccessLog(plans[space_].bytes), AccessLog(plans[space_].bytes)});
  }
  (access == Access::kRead ? visitor->reads : visitor->writes).record(begin, end, {now, source_line});
}

uint8_t* Memory::access(Access access, pipe_t pipe, size_t offset, size_t bytes, bool changes_nothing) {
  require_in_buffer(access, pipe, offset, bytes);
  const size_t end = offset + bytes;
  const Visitor* own = nullptr;
  for (const Visitor& other : visitors_) {
    if (other.agent == core->agent(pipe)) {
      own = &other;
      continue;
    }
    require_after(access, pipe, Access::kWrite, other, offset, end);
    if (access != Access::kRead) require_after(access, pipe, Access::kRead, other, offset, end);
  }
  // This comes last, because a missing flag also leaves a pipe unordered with itself.
  if (own && !runs_in_order(pipe) && !changes_nothing) require_after(access, pipe, Access::kWrite, *own, offset, end);
  record(access, pipe, offset, end);
  return data() + offset;
}

}  // namespace ascend_sim
