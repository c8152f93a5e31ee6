// Global and shared memory: bounds, alignment, and accesses that nothing orders.
//
// Each byte remembers its last write and read, and the earlier ones that those were not ordered after. So a race is
// found whichever of its threads ran first.
#include "memory.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "atomics.h"
#include "ordering.h"

namespace cuda_sim {

namespace {

constexpr uint8_t kPoison = 0xff;  // NaN in every float format that has one
constexpr size_t kSharedBytes = 227 << 10;

// Who made an access, and when.
struct Mark {
  uint32_t time;
  uint32_t earlier;  // its place in `earlier_marks`, counted from 1
  uint32_t actor : 11;
  uint32_t has_lost_blocks : 1;  // another block made an earlier access that no release follows, and that is not kept
  uint32_t is_atomic : 1, line : 19;
};

struct Cell {
  Mark write, read;
};

std::vector<Mark> earlier_marks;

// Zeroed by the system, so that the cells of bytes that no thread touches cost nothing.
using Cells = std::unique_ptr<Cell[], decltype([](Cell* cells) { std::free(cells); })>;

Cells new_cells(size_t count) {
  Cells cells((Cell*)std::calloc(count, sizeof(Cell)));
  if (!cells) fail("unmodelled", "", "there is no memory to follow %zu pieces of a tensor", count);
  return cells;
}

// A tensor, or a piece of shared memory.
struct Memory {
  const char* name;
  uint8_t* begin;
  size_t size;
  int element_bytes;
  bool is_shared;
  int line;  // that declares it, if it is static
  // Bytes share a cell until an access tells them apart.
  int cell_shift = 4;
  Cells cells;

  std::span<Cell> cells_of(size_t offset, size_t bytes) {
    if (const int shift = std::min(std::countr_zero(offset | bytes), cell_shift); !cells || shift < cell_shift) {
      Cells finer = new_cells((size >> shift) + 1);
      for (size_t i = 0; cells && i <= size >> shift; ++i) finer[i] = cells[i >> (cell_shift - shift)];
      cells = std::move(finer);
      cell_shift = shift;
    }
    return {cells.get() + (offset >> cell_shift), bytes >> cell_shift};
  }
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

// Such as "thread 3 reads x[12]".
std::string described(Access access, const Buffer& buffer, const void* address) {
  const char* verb = access == Access::kRead ? " reads " : access == Access::kWrite ? " writes " : " updates ";
  const ptrdiff_t index = ((const char*)address - (const char*)buffer.base) / buffer.element_bytes;
  return "thread " + std::to_string(thread_number()) + verb + buffer.name + "[" + std::to_string(index) + "]";
}

bool is_from_another_block(const Memory& memory, const Mark& mark) {
  return !memory.is_shared && clock.grid_barrier <= mark.time && mark.time < clock.block_start;
}

const Mark* before(const Mark& mark) {
  return mark.earlier && mark.time >= clock.settled ? &earlier_marks[mark.earlier - 1] : nullptr;
}

void require_order(const Memory& memory, const Mark& last, const char* verb, Access access, const Buffer& buffer,
                   const void* address) {
  if (last.time < clock.grid_barrier) return;
  for (const Mark* mark = &last; mark; mark = before(*mark)) {
    const bool is_foreign = last.has_lost_blocks || is_from_another_block(memory, *mark);
    if (!is_foreign && is_ordered(mark->actor, mark->time)) continue;
    if (!last.has_lost_blocks && is_handed_over(mark->actor, mark->time)) continue;
    const std::string own = described(access, buffer, address);
    if (is_foreign) fail("conflict", buffer.name, "%s, which another block %s", own.c_str(), verb);
    if (mark->actor < kMostThreads) {
      fail("race", buffer.name, "%s, which thread %d %s in line %d, with no barrier between", own.c_str(), mark->actor,
           verb, mark->line);
    }
    const char* unit = mark->actor < kStores ? "product" : mark->actor < kLoads ? "TMA store" : "copy";
    fail("race", buffer.name, "%s before the wait for the asynchronous %s that %s it in line %d", own.c_str(), unit,
         verb, mark->line);
  }
}

// Whatever is ordered after the new access is also ordered after those that this one is, so they need not be kept.
void add(Mark& last, const Memory& memory, int actor, Access access) {
  const auto is_covered = [&](const Mark& mark) {
    if (is_from_another_block(memory, mark)) return false;
    return (mark.actor == actor && actor != kCopies) || is_ordered(mark.actor, mark.time);
  };
  const bool is_lost = is_from_another_block(memory, last) && (!clock.remembered || last.time < clock.remembered);
  const bool has_lost_blocks = is_lost || (last.has_lost_blocks && last.time >= clock.grid_barrier);
  uint32_t earlier = last.time < clock.settled ? 0 : last.earlier;
  if (!is_lost && !is_covered(last)) {
    earlier_marks.push_back(last);
    earlier = earlier_marks.size();
  } else {
    while (earlier && is_covered(earlier_marks[earlier - 1])) earlier = earlier_marks[earlier - 1].earlier;
  }
  last = {clock.now, earlier, uint32_t(actor), has_lost_blocks, access == Access::kAtomic, uint32_t(source_line)};
}

}  // namespace

void place_memory(const simulator::Request& request) {
  std::vector tensors(request.tensors, request.tensors + request.tensor_count);
  std::ranges::sort(tensors, {}, &simulator::Region::begin);
  for (const simulator::Region& tensor : tensors) {
    uint8_t* begin = (uint8_t*)tensor.begin;
    if (Memory* earlier = holding(begin)) {
      earlier->size = std::max(earlier->size, size_t(begin - earlier->begin) + tensor.size);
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
  earlier_marks = std::vector<Mark>();
}

void forget_earlier_accesses() { earlier_marks.clear(); }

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
  if (memory->cells_of(first - memory->begin, bytes)[0].write.time < clock.block_start &&
      clock.grid_barrier == kLaunchTime) {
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
  if (!memory)
    fail("bounds", buffer.name, "%s, which points into no tensor", described(access, buffer, address).c_str());
  const uint8_t *base = (const uint8_t*)buffer.base, *first = (const uint8_t*)address;
  const uint8_t* end = buffer.bytes ? base + buffer.bytes : memory->begin + memory->size;
  if (first < (buffer.bytes ? base : memory->begin) || first + bytes > end) {
    fail("bounds", buffer.name, "%s (%zu bytes), outside its %td elements", described(access, buffer, address).c_str(),
         bytes, (end - base) / buffer.element_bytes);
  }
  clock.has_asynchronous_actors |= actor >= kMostThreads;

  // TileLang lets all threads that hold a copy of a value write it.
  const bool is_repeated = access == Access::kWrite && !std::memcmp(address, value, bytes);
  size_t first_touched = 0;
  Cell previous;  // before this access; most cells of one access have the same past
  const std::span<Cell> cells = memory->cells_of(first - memory->begin, bytes);
  for (Cell& cell : cells) {
    Mark& own = access == Access::kRead ? cell.read : cell.write;
    first_touched += own.time < clock.block_start;
    if (&cell != cells.data() && !std::memcmp(&cell, &previous, sizeof cell)) {
      cell = (&cell)[-1];
      continue;
    }
    previous = cell;
    const void* piece = (const uint8_t*)address + ((&cell - cells.data()) << memory->cell_shift);
    const bool commutes = is_repeated || (access == Access::kAtomic && cell.write.is_atomic);
    if (!commutes) require_order(*memory, cell.write, "writes", access, buffer, piece);
    if (access != Access::kRead) {
      require_order(*memory, cell.read, "reads", access, buffer, piece);
      cell.read.earlier = 0;
    }
    add(own, *memory, actor, access);
  }
  if (!memory->is_shared) {
    (access == Access::kRead ? outcome->global_read_bytes : outcome->global_written_bytes) += first_touched
                                                                                              << memory->cell_shift;
    ++outcome->global_accesses;
  }
}

void take_over(int actor, const void* address, size_t bytes) {
  Memory& memory = *holding(address);
  for (Cell& cell : memory.cells_of((const uint8_t*)address - memory.begin, bytes)) {
    cell.write = {.time = clock.now, .actor = uint32_t(actor), .line = cell.write.line};
  }
}

void check(Access access, const Buffer& buffer, const void* address, size_t bytes, const void* value) {
  if (std::has_single_bit(bytes)) require_alignment(buffer, address, bytes);
  touch(thread_number(), access, buffer, address, bytes, value);
}

void check(Access access, const void* address, size_t bytes, const void* value) {
  check(access, buffer_of(address), address, bytes, value);
}

}  // namespace cuda_sim
