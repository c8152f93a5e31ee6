#include "gm.h"

#include "lanes.h"
#include "signals.h"
#include "thread_races.h"

namespace ascend_sim {
namespace {

struct GmAccess {
  uint64_t begin, end;
  int block, line;
  Agent agent;
  Time time;
  uint32_t clock;  // in `gm_clocks`
  Access access;
};

std::span<const Region> gm_tensors;
std::vector<Clock> gm_clocks;              // what accesses knew to be complete. Most share that of the one before
std::map<uint64_t, GmAccess> last_writes;  // disjoint, by their end
std::vector<GmAccess> gm_reads;            // with the atomic updates, which conflict with the same accesses

void require_in_tensor(const GmAccess& range) {
  for (const Region& tensor : gm_tensors) {
    if (tensor.begin <= range.begin && range.begin <= range.end && range.end <= tensor.end()) return;
  }
  const Region* tensor = nearest_tensor(range.begin);
  if (!tensor) fail("bounds", "", "the kernel accesses GM, but was given no tensor");
  fail("bounds", tensor->name, "%s %s %zu bytes at %s, but the tensor spans %zu elements",
       kPipeNames[range.agent % kPipes], verb_of(range.access), size_t(range.end - range.begin),
       element_of(*tensor, range.begin - tensor->begin).c_str(), size_t(8 * tensor->size / tensor->element_bits));
}

// Calls `visit` with each last write that overlaps `range`.
template <typename Visit>
void for_each_write(const GmAccess& range, Visit visit) {
  for (auto at = last_writes.upper_bound(range.begin); at != last_writes.end() && at->second.begin < range.end; ++at) {
    visit(at->second);
  }
}

bool is_same_core(const GmAccess& a, const GmAccess& b) {
  return a.block == b.block && a.agent / kPipes == b.agent / kPipes;
}

bool is_ordered(const GmAccess& earlier, const GmAccess& later) {
  const Clock& known = gm_clocks[later.clock];
  if (earlier.block != later.block) return is_after_barrier(known, earlier.block, earlier.agent, earlier.time);
  const bool in_order = earlier.agent == later.agent && runs_in_order(pipe_t(later.agent % kPipes));
  return in_order || earlier.time <= known[earlier.agent];
}

[[noreturn]] void fail_overlap(const GmAccess& access, const GmAccess& write) {
  const uint64_t address = std::max(access.begin, write.begin);
  const Region& tensor = *nearest_tensor(address);
  const char* missing = access.block != write.block    ? "barrier"
                        : !is_same_core(access, write) ? "cross-core flag"
                        : access.agent != write.agent  ? "flag"
                                                       : "pipe barrier";
  const std::string block = "core " + std::to_string(write.block), unit = kUnitNames[write.agent / kPipes];
  const std::string writer = !grid.is_mixed() ? block : access.block == write.block ? unit : unit + " of " + block;
  const bool is_repeated = access.block == write.block && !is_same_core(access, write) && access.line == write.line;
  fail(is_same_core(access, write) ? "race" : "conflict", tensor.name,
       "%s %s %s, which %s of %s writes in line %d, with no %s between%s", kPipeNames[access.agent % kPipes],
       verb_of(access.access), element_of(tensor, address - tensor.begin).c_str(), kPipeNames[write.agent % kPipes],
       writer.c_str(), write.line, missing, is_repeated ? "; both vector cores of a block run this line" : "");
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

// Combines up to a register's worth of elements.
void combine_into(uint8_t* dst, const uint8_t* src, size_t bytes, AtomicMode mode) {
  Register old(mode.type), given(mode.type);
  for (Register* unused : {&old, &given}) std::memset(unused->bytes, 0, kVectorBytes);
  std::memcpy(old.bytes, dst, bytes);
  std::memcpy(given.bytes, src, bytes);
  const auto combine = [=](auto a, auto b) {
    return mode.combination == Combination::kAdd   ? a + b
           : mode.combination == Combination::kMax ? maximum(a, b)
                                                   : minimum(a, b);
  };
  with_number(mode.type, [&]<typename Number>(Number) {
    map_lanes<Number>(old, asc_create_mask_b8(PAT_ALL), combine, In(old), In(given));
  });
  std::memcpy(dst, old.bytes, bytes);
}

}  // namespace

void place_tensors(std::span<const Region> tensors) {
  gm_tensors = tensors;
  last_writes.clear();
  gm_clocks = {};
  gm_reads = {};
}

const Region* nearest_tensor(uint64_t address) {
  const auto distance = [&](const Region& tensor) {
    return address < tensor.begin ? tensor.begin - address : address < tensor.end() ? 0 : address - tensor.end() + 1;
  };
  const auto closer = [&](const Region& a, const Region& b) { return distance(a) < distance(b); };
  return gm_tensors.empty() ? nullptr : &*std::min_element(gm_tensors.begin(), gm_tensors.end(), closer);
}

void check_gm(Access access, pipe_t pipe, const void* address, size_t bytes) {
  if (gm_clocks.empty() || gm_clocks.back() != core->known[pipe]) gm_clocks.push_back(core->known[pipe]);
  const uint64_t begin = reinterpret_cast<uint64_t>(address);
  const uint32_t clock = gm_clocks.size() - 1;
  const GmAccess range{begin, begin + bytes, int(block_idx), source_line, core->agent(pipe), now, clock, access};
  require_in_tensor(range);
  if (access != Access::kWrite) outcome->gm_read_bytes += bytes;
  if (access != Access::kRead) outcome->gm_written_bytes += bytes;
  for_each_write(range, [&](const GmAccess& write) {
    if (!is_ordered(write, range)) fail_overlap(range, write);
  });
  access == Access::kWrite ? record_write(range) : gm_reads.push_back(range);
}

void check_gm_reads() {
  for (const GmAccess& read : gm_reads) {
    for_each_write(read, [&](const GmAccess& write) {
      if (is_same_core(read, write) || write.time < read.time || is_ordered(read, write)) return;
      block_idx = read.block;
      source_line = read.line;
      fail_overlap(read, write);
    });
  }
}

void set_atomic_mode(Combination combination, Type type) { core->atomic_mode = {combination, type}; }

void asc_set_atomic_none() { core->atomic_mode.reset(); }

void store_to_gm(pipe_t pipe, uint8_t* dst, const uint8_t* src, size_t bytes) {
  check_gm(core->atomic_mode ? Access::kAtomic : Access::kWrite, pipe, dst, bytes);
  if (!core->atomic_mode) return void(std::memcpy(dst, src, bytes));
  for (size_t at = 0; at < bytes; at += kVectorBytes) {
    combine_into(dst + at, src + at, std::min<size_t>(bytes - at, kVectorBytes), *core->atomic_mode);
  }
}

void check_gm_element(Access access, const void* address, size_t bytes, size_t alignment) {
  if (core->scalar_pipe == PIPE_S) issue(PIPE_S);
  check_gm(access, core->scalar_pipe, address, bytes);
  const uint64_t at = reinterpret_cast<uint64_t>(address);
  if (at % alignment) {
    const Region& tensor = *nearest_tensor(at);
    fail("alignment", tensor.name, "%s is not at a multiple of %zu bytes",
         element_of(tensor, at - tensor.begin).c_str(), alignment);
  }
  check_between_threads(access, address, bytes);
}

}  // namespace ascend_sim
