// Global and shared memory: bounds, alignment, and accesses that no barrier orders.
//
// Each byte remembers its last write and read, and whether others made one too. So a race is found whichever of its
// threads ran first.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "launch.h"

namespace cuda_sim {

namespace {

constexpr uint8_t kPoison = 0xff;  // NaN in every float format that has one
constexpr size_t kSharedBytes = 227 << 10;

// Who made an access, and when. Time 0 is never.
struct Mark {
  uint32_t time;
  uint16_t thread;
  bool has_other_lanes : 1, has_other_warps : 1, has_other_blocks : 1, is_atomic : 1;
};

struct Cell {
  Mark write, read;
};

// Zeroed by the system, so that the cells of bytes that no thread touches cost nothing.
using Cells = std::unique_ptr<Cell[], decltype([](Cell* cells) { std::free(cells); })>;

Cells new_cells(size_t count) {
  Cells cells((Cell*)std::calloc(count, sizeof(Cell)));
  if (!cells) fail("unmodelled", "", "there is no memory to follow %zu pieces of a tensor", count);
  return cells;
}

// A tensor, or a piece of shared memory.
struct Memory {
  uint8_t* begin;
  size_t size;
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

Memory* holding(const void* address) {
  for (Memory& memory : memories) {
    if (size_t((const uint8_t*)address - memory.begin) < memory.size) return &memory;
  }
  return nullptr;
}

bool is_from_another_block(const Memory& memory, const Mark& mark) {
  return !memory.is_shared && mark.time && (mark.time < clock.block_start || mark.has_other_blocks);
}

bool is_from_another_thread(const Mark& mark, int thread) {
  if (mark.time < clock.barrier) return false;
  if (mark.has_other_warps || mark.thread / kWarp != thread / kWarp) return true;
  return (mark.has_other_lanes || mark.thread != thread) && mark.time >= clock.warp_barriers[thread / kWarp];
}

void require_order(const Memory& memory, const Mark& mark, const char* name, size_t offset, const char* verb,
                   const char* other) {
  const int thread = thread_number();
  if (is_from_another_block(memory, mark)) {
    fail("conflict", name, "thread %d %s byte %zu, which another block %s", thread, verb, offset, other);
  }
  if (is_from_another_thread(mark, thread)) {
    fail("race", name, "thread %d %s byte %zu, which another thread %s with no barrier between", thread, verb, offset,
         other);
  }
}

void add(Mark& mark, const Memory& memory, int thread) {
  const bool is_recent = mark.time >= clock.barrier;
  mark = {.time = clock.now,
          .thread = uint16_t(thread),
          .has_other_lanes = is_from_another_thread(mark, thread),
          .has_other_warps = is_recent && (mark.has_other_warps || mark.thread / kWarp != thread / kWarp),
          .has_other_blocks = is_from_another_block(memory, mark)};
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
      memories.push_back({begin, tensor.size, false});
    }
  }
  shared_used = request.memory_bytes;
  memories.push_back({shared, shared_used, true});
}

void poison_shared_memory() { std::memset(shared, kPoison, shared_used); }

void release_memory() { memories.clear(); }

void* dynamic_shared() { return shared; }

void* static_shared(int line, size_t bytes) {
  if (auto known = std::ranges::find(memories, line, &Memory::line); known != memories.end()) return known->begin;
  const size_t start = (shared_used + 15) / 16 * 16;
  shared_used = start + bytes;
  if (shared_used > kSharedBytes) fail("bounds", "", "a block needs %zu bytes of shared memory", shared_used);
  memories.push_back({shared + start, bytes, true, line});
  return std::memset(shared + start, kPoison, bytes);
}

void outside_array(const char* name, ptrdiff_t offset, size_t bytes) {
  fail("bounds", name, "thread %d reaches byte %td of an array of %zu", thread_number(), offset, bytes);
}

void check(Access access, const char* name, const void* base, const void* address, size_t bytes, const void* value) {
  const int thread = thread_number();
  const char* verb = access == Access::kRead ? "reads" : "writes";
  Memory* memory = holding(base);
  if (!memory) fail("bounds", name, "thread %d %s through a pointer into no tensor", thread, verb);
  const ptrdiff_t offset = (const uint8_t*)address - memory->begin;
  if (offset < 0 || offset + bytes > memory->size) {
    fail("bounds", name, "thread %d %s %zu bytes at %td of %zu", thread, verb, bytes, offset, memory->size);
  }
  if (uintptr_t(address) % bytes) {
    fail("alignment", name, "thread %d %s %zu bytes at an address that is %zu past a multiple of that", thread, verb,
         bytes, uintptr_t(address) % bytes);
  }

  // TileLang lets all threads that hold a copy of a value write it.
  const bool is_repeated = access == Access::kWrite && !std::memcmp(address, value, bytes);
  size_t first_touched = 0;
  for (Cell& cell : memory->cells_of(offset, bytes)) {
    Mark& own = access == Access::kRead ? cell.read : cell.write;
    first_touched += own.time < clock.block_start;
    const bool commutes = is_repeated || (access == Access::kAtomic && cell.write.is_atomic);
    if (!commutes) require_order(*memory, cell.write, name, offset, verb, "writes");
    if (access != Access::kRead) require_order(*memory, cell.read, name, offset, verb, "reads");
    add(own, *memory, thread);
    own.is_atomic = access == Access::kAtomic;
  }
  if (!memory->is_shared) {
    (access == Access::kRead ? outcome->global_read_bytes : outcome->global_written_bytes) += first_touched
                                                                                              << memory->cell_shift;
    ++outcome->global_accesses;
  }
}

}  // namespace cuda_sim
