// The past accesses to a memory, which show the races.
//
// Each byte remembers its last write and read, and the earlier ones that those were not ordered after. So a race is
// found whichever of its threads ran first.
#pragma once

#include <cstdlib>

#include "launch.h"

namespace cuda_sim {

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

// An access that `actor` makes for the running thread.
struct Touch {
  int actor;
  Access access;
  const Buffer& buffer;
  const uint8_t* address;
  size_t bytes;
  bool is_repeated;  // a write of the value that is there
};

class History {
 public:
  History(const uint8_t* begin, size_t size, bool is_shared) : begin_(begin), size_(size), is_shared_(is_shared) {}

  // Ends the launch if the access races. Returns how many of its bytes the block had not yet accessed in this way.
  size_t record(const Touch& touch);

  void take_over(int actor, const uint8_t* address, size_t bytes);

  // Whether the running block is known not to have written there.
  bool is_unwritten(const uint8_t* address, size_t bytes);

 private:
  struct Free {
    void operator()(Cell* cells) const { std::free(cells); }
  };

  std::span<Cell> cells_of(const uint8_t* address, size_t bytes);
  bool is_from_another_block(const Mark& mark) const;
  void require_order(const Mark& last, const char* verb, const Touch& touch, const void* address) const;
  void add(Mark& last, const Touch& touch) const;

  const uint8_t* begin_;
  size_t size_;
  bool is_shared_;
  int cell_shift_ = 4;  // bytes share a cell until an access tells them apart
  std::unique_ptr<Cell[], Free> cells_;
};

// Keeps only each byte's last accesses. The second also frees the others' room.
void forget_earlier_accesses();
void release_earlier_accesses();

}  // namespace cuda_sim
