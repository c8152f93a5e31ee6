// Checked access to the running vector core's unified buffer.
#pragma once

#include "core.h"

namespace ascend_sim {

// Faults on the Cube, which has none.
Memory& own_ub();

inline bool is_in_ub(const void* address) {
  return size_t(static_cast<const uint8_t*>(address) - ub_base()) < kUbBytes;
}

std::string ub_buffer_name(const void* address);

void require_ub_alignment(const void* address, size_t alignment);

// Faults unless the bytes lie in one buffer and `pipe` is ordered after every access that they conflict with.
void check_ub(Access access, pipe_t pipe, const void* address, size_t bytes);

// Reads for a vector load. A register is often longer than the data, so the load may run past the end of its buffer,
// or of one version of it. A race there is not a fault, but gives poison.
void load_from_ub(uint8_t* dst, const uint8_t* address, size_t bytes);

}  // namespace ascend_sim
