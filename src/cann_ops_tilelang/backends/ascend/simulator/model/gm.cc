#include "gm.h"

#include <map>

namespace ascend_sim {
namespace {

struct GmAccess {
  uint64_t begin, end;
  int core, line;
  pipe_t pipe;
  Time time;
  Phase phase;
};

std::span<const Region> gm_tensors;
std::map<uint64_t, GmAccess> last_writes;  // disjoint, by their end
std::vector<GmAccess> gm_reads;

const Region* nearest_tensor(uint64_t address) {
  const auto distance = [&](const Region& tensor) {
    return address < tensor.begin ? tensor.begin - address : address < tensor.end() ? 0 : address - tensor.end() + 1;
  };
  const auto closer = [&](const Region& a, const Region& b) { return distance(a) < distance(b); };
  return gm_tensors.empty() ? nullptr : &*std::min_element(gm_tensors.begin(), gm_tensors.end(), closer);
}

void require_in_tensor(Access access, const GmAccess& range) {
  for (const Region& tensor : gm_tensors) {
    if (tensor.begin <= range.begin && range.begin <= range.end && range.end <= tensor.end()) return;
  }
  const Region* tensor = nearest_tensor(range.begin);
  if (!tensor) fail("bounds", "", "the kernel accesses GM, but was given no tensor");
  fail("bounds", tensor->name, "%s %s %zu bytes at offset %td of a tensor of %zu bytes", kPipeNames[range.pipe],
       access == Access::kRead ? "reads" : "writes", size_t(range.end - range.begin),
       ptrdiff_t(range.begin - tensor->begin), size_t(tensor->size));
}

// Calls `visit` with each last write that overlaps `range`.
template <typename Visit>
void for_each_write(const GmAccess& range, Visit visit) {
  for (auto at = last_writes.upper_bound(range.begin); at != last_writes.end() && at->second.begin < range.end; ++at) {
    visit(at->second);
  }
}

[[noreturn]] void fail_overlap(const char* kind, const char* action, const GmAccess& access, const GmAccess& write,
                               const char* missing) {
  const uint64_t address = std::max(access.begin, write.begin);
  const Region& tensor = *nearest_tensor(address);
  fail(kind, tensor.name, "%s %s offset %zu, which %s of core %d writes at line %d with no %s between",
       kPipeNames[access.pipe], action, size_t(address - tensor.begin), kPipeNames[write.pipe], write.core, write.line,
       missing);
}

bool barrier_between(const GmAccess& a, const GmAccess& b) {
  return a.phase.passed > b.phase.arrived || b.phase.passed > a.phase.arrived;
}

void require_after(const char* action, const GmAccess& access, const GmAccess& write) {
  if (barrier_between(access, write)) return;
  if (write.core != access.core) fail_overlap("conflict", action, access, write, "barrier");
  const bool in_order = write.pipe == access.pipe && write.pipe != PIPE_MTE3;
  if (!in_order && write.time > core->known[access.pipe][write.pipe]) {
    fail_overlap("race", action, access, write, write.pipe == access.pipe ? "pipe barrier" : "flag");
  }
}

void record_write(const GmAccess& write) {
  auto at = last_writes.upper_bound(write.begin);
  while (at != last_writes.end() && at->second.begin < write.end) {
    GmAccess& old = at->second;
    if (old.begin < write.begin) last_writes.emplace(write.begin, old).first->second.end = write.begin;
    old.begin = write.end;
    at = old.end <= write.end ? last_writes.erase(at) : std::next(at);
  }
  last_writes.emplace(write.end, write);
}

}  // namespace

void place_tensors(std::span<const Region> tensors) {
  gm_tensors = tensors;
  last_writes.clear();
  gm_reads = {};
}

void check_gm(Access access, pipe_t pipe, const void* address, size_t bytes) {
  const uint64_t begin = reinterpret_cast<uint64_t>(address);
  const GmAccess range{begin, begin + bytes, int(block_idx), source_line, pipe, core->now, core->phase};
  require_in_tensor(access, range);
  if (access != Access::kWrite) outcome->gm_read_bytes += bytes;
  if (access != Access::kRead) outcome->gm_written_bytes += bytes;
  const char* action = access == Access::kRead ? "reads" : "writes";
  for_each_write(range, [&](const GmAccess& write) { require_after(action, range, write); });
  if (access == Access::kRead) gm_reads.push_back(range);
  if (access == Access::kWrite) record_write(range);
}

void check_gm_reads() {
  for (const GmAccess& read : gm_reads) {
    for_each_write(read, [&](const GmAccess& write) {
      if (write.core == read.core || barrier_between(read, write)) return;
      block_idx = read.core;
      source_line = read.line;
      fail_overlap("conflict", "reads", read, write, "barrier");
    });
  }
}

void check_gm_element(Access access, const void* address, size_t bytes, size_t alignment) {
  if (core->scalar_pipe == PIPE_S) issue(PIPE_S);
  check_gm(access, core->scalar_pipe, address, bytes);
  const uint64_t at = reinterpret_cast<uint64_t>(address);
  if (at % alignment) fail("alignment", nearest_tensor(at)->name, "an address is not a multiple of %zu", alignment);
}

}  // namespace ascend_sim
