// Global and shared memory: where an address points, and whether an access keeps within bounds and is aligned.
#include "memory.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "history.h"
#include "ordering.h"

namespace cuda_sim {

namespace {

constexpr uint8_t kPoison = 0xff;  // NaN in every float format that has one
constexpr size_t kSharedBytes = 227 << 10;

// A tensor, or a piece of shared memory.
struct Memory {
  const char* name;
  uint8_t* begin;
  size_t size;
  int element_bytes;
  bool is_shared;
  int line;  // that declares it, if it is static
  History history{begin, size, is_shared};
};

// Tensors that overlap count as one, as do those whose rows interleave.
std::vector<Memory> memories;
alignas(1024) uint8_t shared[kSharedBytes];
size_t shared_used;

// An instruction's addresses are taken just before it runs.
std::pair<const void*, Buffer> taken_addresses[4];
size_t addresses_taken;

Memory* holding(const void* address) {
  for (Memory& memory : memories) {
    if (size_t((const uint8_t*)address - memory.begin) < memory.size) return &memory;
  }
  return nullptr;
}

}  // namespace

std::string described(Access access, const Buffer& buffer, const void* address) {
  const char* verb = access == Access::kRead ? " reads " : access == Access::kWrite ? " writes " : " updates ";
  const ptrdiff_t index = ((const char*)address - (const char*)buffer.base) / buffer.element_bytes;
  return "thread " + std::to_string(thread_number()) + verb + buffer.name + "[" + std::to_string(index) + "]";
}

void place_memory(const simulator::Request& request) {
  std::vector tensors(request.tensors, request.tensors + request.tensor_count);
  std::ranges::sort(tensors, {}, &simulator::Region::begin);
  for (const simulator::Region& tensor : tensors) {
    uint8_t* begin = (uint8_t*)tensor.begin;
    if (Memory* earlier = holding(begin)) {
      earlier->size = std::max(earlier->size, size_t(begin - earlier->begin) + tensor.size);
      earlier->history = {earlier->begin, earlier->size, false};
    } else {
      memories.push_back({tensor.name, begin, tensor.size, int(tensor.element_bits / 8), false});
    }
  }
  shared_used = request.memory_bytes;
  memories.push_back({"shared memory", shared, shared_used, 1, true});
  std::ranges::fill(taken_addresses, std::pair<const void*, Buffer>());
}

void poison_shared_memory() { std::memset(shared, kPoison, shared_used); }

std::function<void()> set_shared_memory_aside() {
  return [kept = std::vector(shared, shared + shared_used)] {
    poison_shared_memory();  // other blocks may have declared more
    std::ranges::copy(kept, shared);
  };
}

void release_memory() {
  memories.clear();
  release_earlier_accesses();
}

void* dynamic_shared() { return shared; }

void* static_shared(int line, size_t bytes, size_t alignment) {
  if (auto known = std::ranges::find(memories, line, &Memory::line); known != memories.end()) return known->begin;
  const size_t start = (shared_used + alignment - 1) / alignment * alignment;
  shared_used = start + bytes;
  if (shared_used > kSharedBytes) fail("bounds", "", "a block needs %zu bytes of shared memory", shared_used);
  memories.push_back({"shared memory", shared + start, bytes, 1, true, line});
  return std::memset(shared + start, kPoison, bytes);
}

void take_address(const Buffer& buffer, const void* address) {
  taken_addresses[addresses_taken++ % std::size(taken_addresses)] = {address, buffer};
}

Buffer buffer_of(const void* address) {
  for (size_t age = 1; age <= std::size(taken_addresses); ++age) {
    const auto& [taken, buffer] = taken_addresses[(addresses_taken - age) % std::size(taken_addresses)];
    if (taken == address && buffer.name) return buffer;
  }
  const Memory* memory = holding(address);
  return memory ? Buffer{memory->name, memory->begin, memory->element_bytes} : Buffer{"memory", address, 1};
}

void outside_array(Access access, const Buffer& array, const void* address, size_t length) {
  fail("bounds", array.name, "%s, outside its %zu elements", described(access, array, address).c_str(), length);
}

bool is_shared(const void* address) { return size_t((const uint8_t*)address - shared) < shared_used; }

void require_written(const Buffer& buffer, const void* address, size_t bytes) {
  const uint8_t* first = (const uint8_t*)address;
  Memory* memory = is_shared(first) ? holding(first) : nullptr;
  if (!memory || memory != holding(first + bytes - 1) || std::count(first, first + bytes, kPoison) < bytes) return;
  if (memory->history.is_unwritten(first, bytes)) {
    fail("undefined", buffer.name, "%s, which was never written; is T.clear missing?",
         described(Access::kAtomic, buffer, address).c_str());
  }
}

uint32_t shared_offset(const Buffer& buffer, const void* address) {
  if (!is_shared(address)) {
    fail("bounds", buffer.name, "%s, outside shared memory", described(Access::kAtomic, buffer, address).c_str());
  }
  return (const uint8_t*)address - shared;
}

void require_alignment(const Buffer& buffer, const void* address, size_t alignment) {
  if (const size_t excess = uintptr_t(address) % alignment) {
    fail("alignment", buffer.name, "thread %d needs a multiple of %zu bytes, but %s[%td] lies %zu past one",
         thread_number(), alignment, buffer.name,
         ((const char*)address - (const char*)buffer.base) / buffer.element_bytes, excess);
  }
}

void touch(int actor, Access access, const Buffer& buffer, const void* address, size_t bytes, const void* value) {
  Memory* memory = holding(buffer.base);
  if (!memory) {
    fail("bounds", buffer.name, "%s, which points into no tensor", described(access, buffer, address).c_str());
  }
  const uint8_t *base = (const uint8_t*)buffer.base, *first = (const uint8_t*)address;
  const uint8_t* end = buffer.bytes ? base + buffer.bytes : memory->begin + memory->size;
  if (first < (buffer.bytes ? base : memory->begin) || first + bytes > end) {
    fail("bounds", buffer.name, "%s (%zu bytes), outside its %td elements", described(access, buffer, address).c_str(),
         bytes, (end - base) / buffer.element_bytes);
  }
  clock.has_asynchronous_actors |= actor >= kMostThreads;

  // TileLang lets all threads that hold a copy of a value write it.
  const bool is_repeated = access == Access::kWrite && !std::memcmp(address, value, bytes);
  const size_t new_bytes = memory->history.record({actor, access, buffer, first, bytes, is_repeated});
  if (!memory->is_shared) {
    (access == Access::kRead ? outcome->global_read_bytes : outcome->global_written_bytes) += new_bytes;
    ++outcome->global_accesses;
  }
}

void take_over(int actor, const void* address, size_t bytes) {
  holding(address)->history.take_over(actor, (const uint8_t*)address, bytes);
}

void check(Access access, const Buffer& buffer, const void* address, size_t bytes, const void* value) {
  if (std::has_single_bit(bytes)) require_alignment(buffer, address, bytes);
  touch(thread_number(), access, buffer, address, bytes, value);
}

void check(Access access, const void* address, size_t bytes, const void* value) {
  check(access, buffer_of(address), address, bytes, value);
}

}  // namespace cuda_sim
