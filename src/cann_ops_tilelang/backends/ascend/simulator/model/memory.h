// A memory on the chip, with checked access.
#pragma once

#include <cstring>
#include <vector>

#include "access_log.h"
#include "launch.h"

namespace ascend_sim {

// program.py lays the buffers of the first six this far apart, in this order.
enum Space { kUb, kL1, kL0A, kL0B, kL0C, kSs, kL0AScales, kL0BScales, kSpaces };
inline constexpr size_t kSpaceSpacing = 512 << 10;

inline constexpr size_t kUbBytes = 256 << 10;
inline constexpr uint8_t kPoison = 0xff;  // NaN in every float format that has one

// One pipe of one of the three cores.
using Agent = int;

inline size_t round_up(size_t count, size_t step) { return (count + step - 1) / step * step; }
inline size_t round_up_to_block(size_t bytes) { return round_up(bytes, kBlockBytes); }

void place_buffers(std::span<const Region> buffers);

class Memory {
 public:
  // What one pipe has done here.
  struct Visitor {
    Agent agent;
    AccessLog reads, writes;
  };

  explicit Memory(Space space);

  uint8_t* data() const { return data_.get(); }
  ptrdiff_t offset_of(const void* address) const { return static_cast<const uint8_t*>(address) - data(); }
  const std::vector<Visitor>& visitors() const { return visitors_; }

  void poison();
  void dump(uint8_t* all_spaces, size_t bytes) const;

  // Returns the names of the buffers at an offset. There are several where TileLang reuses memory.
  std::string buffer_at(ptrdiff_t offset) const;

  // Returns their elements there, and the offset.
  std::string place(ptrdiff_t offset) const;

  // Returns the end of the version of a buffer that holds an offset.
  size_t version_end(size_t offset) const;

  // Tells whether the running block has written any of these bytes.
  bool is_written(size_t begin, size_t end) const;

  void require_alignment(ptrdiff_t offset, size_t alignment) const;
  void require_range(ptrdiff_t offset, const char* what, int64_t value, int64_t limit) const;
  void require_in_buffer(Access access, pipe_t pipe, size_t offset, size_t bytes) const;
  void require_after(Access access, pipe_t pipe, Access earlier, const Visitor& other, size_t begin, size_t end) const;
  void record(Access access, pipe_t pipe, size_t begin, size_t end);

  // Returns the bytes. Faults unless they lie in one buffer and `pipe` is ordered after every conflicting access.
  // A write that `changes_nothing` may overlap those of its own pipe.
  uint8_t* access(Access access, pipe_t pipe, size_t offset, size_t bytes, bool changes_nothing = false);

 private:
  Space space_;
  bool is_poisoned_ = false;
  std::unique_ptr<uint8_t[], void (*)(void*)> data_;
  std::vector<Visitor> visitors_;
};

}  // namespace ascend_sim
