// The marks behind history.h.
#include "history.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "atomics.h"
#include "memory.h"
#include "ordering.h"

namespace cuda_sim {

namespace {

std::vector<Mark> earlier_marks;

const Mark* before(const Mark& mark) {
  return mark.earlier && mark.time >= clock.settled ? &earlier_marks[mark.earlier - 1] : nullptr;
}

}  // namespace

void forget_earlier_accesses() { earlier_marks.clear(); }

void release_earlier_accesses() { earlier_marks = std::vector<Mark>(); }

std::span<Cell> History::cells_of(const uint8_t* address, size_t bytes) {
  const size_t offset = address - begin_;
  if (const int shift = std::min(std::countr_zero(offset | bytes), cell_shift_); !cells_ || shift < cell_shift_) {
    // Zeroed by the system, so that the cells of bytes that no thread touches cost nothing.
    const size_t count = (size_ >> shift) + 1;
    Cell* finer = (Cell*)std::calloc(count, sizeof(Cell));
    if (!finer) fail("unmodelled", "", "there is no memory to follow %zu pieces of a tensor", count);
    for (size_t i = 0; cells_ && i < count; ++i) finer[i] = cells_[i >> (cell_shift_ - shift)];
    cells_.reset(finer);
    cell_shift_ = shift;
  }
  return {cells_.get() + (offset >> cell_shift_), bytes >> cell_shift_};
}

bool History::is_from_another_block(const Mark& mark) const {
  return !is_shared_ && clock.grid_barrier <= mark.time && mark.time < clock.block_start;
}

void History::require_order(const Mark& last, const char* verb, const Touch& touch, const void* address) const {
  if (last.time < clock.grid_barrier) return;
  for (const Mark* mark = &last; mark; mark = before(*mark)) {
    const bool is_foreign = last.has_lost_blocks || is_from_another_block(*mark);
    if (!is_foreign && is_ordered(mark->actor, mark->time)) continue;
    if (!last.has_lost_blocks && is_handed_over(mark->actor, mark->time)) continue;
    const std::string own = described(touch.access, touch.buffer, address);
    if (last.has_lost_blocks) fail("conflict", touch.buffer.name, "%s, which another block %s", own.c_str(), verb);
    if (is_foreign) {
      fail("conflict", touch.buffer.name, "%s, which another block %s in line %d", own.c_str(), verb, mark->line);
    }
    if (mark->actor < kMostThreads) {
      fail("race", touch.buffer.name, "%s, which thread %d %s in line %d, with no barrier between", own.c_str(),
           mark->actor, verb, mark->line);
    }
    const char* unit = mark->actor < kStores ? "product" : mark->actor < kLoads ? "TMA store" : "copy";
    fail("race", touch.buffer.name, "%s before the wait for the asynchronous %s that %s it in line %d", own.c_str(),
         unit, verb, mark->line);
  }
}

// Whatever is ordered after the new access is also ordered after those that this one is, so they need not be kept.
void History::add(Mark& last, const Touch& touch) const {
  const int actor = touch.actor;
  const auto is_covered = [&](const Mark& mark) {
    if (is_from_another_block(mark)) return false;
    return (mark.actor == actor && actor != kCopies) || is_ordered(mark.actor, mark.time);
  };
  const bool is_lost = is_from_another_block(last) && (!clock.remembered || last.time < clock.remembered);
  const bool has_lost_blocks = is_lost || (last.has_lost_blocks && last.time >= clock.grid_barrier);
  uint32_t earlier = last.time < clock.settled ? 0 : last.earlier;
  if (!is_lost && !is_covered(last)) {
    earlier_marks.push_back(last);
    earlier = earlier_marks.size();
  } else {
    while (earlier && is_covered(earlier_marks[earlier - 1])) earlier = earlier_marks[earlier - 1].earlier;
  }
  last = {clock.now, earlier, uint32_t(actor), has_lost_blocks, touch.access == Access::kAtomic, uint32_t(source_line)};
}

size_t History::record(const Touch& touch) {
  size_t first_touched = 0;
  Cell previous;  // before this access; most cells of one access have the same past
  const std::span<Cell> cells = cells_of(touch.address, touch.bytes);
  for (Cell& cell : cells) {
    Mark& own = touch.access == Access::kRead ? cell.read : cell.write;
    first_touched += own.time < clock.block_start;
    if (&cell != cells.data() && !std::memcmp(&cell, &previous, sizeof cell)) {
      cell = (&cell)[-1];
      continue;
    }
    previous = cell;
    const void* piece = touch.address + ((&cell - cells.data()) << cell_shift_);
    const bool commutes = touch.is_repeated || (touch.access == Access::kAtomic && cell.write.is_atomic);
    if (!commutes) require_order(cell.write, "writes", touch, piece);
    if (touch.access != Access::kRead) {
      require_order(cell.read, "reads", touch, piece);
      cell.read.earlier = 0;
    }
    add(own, touch);
  }
  return first_touched << cell_shift_;
}

void History::take_over(int actor, const uint8_t* address, size_t bytes) {
  for (Cell& cell : cells_of(address, bytes)) {
    cell.write = {.time = clock.now, .actor = uint32_t(actor), .line = cell.write.line};
  }
}

// After a barrier of the grid, the block's own earlier writes look like those of others.
bool History::is_unwritten(const uint8_t* address, size_t bytes) {
  return clock.grid_barrier == kLaunchTime && cells_of(address, bytes)[0].write.time < clock.block_start;
}

}  // namespace cuda_sim
